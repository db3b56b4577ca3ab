"""Finds reference files, and edits checkpoints with the safetensors library, not with our code."""

import contextlib
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import hla_jax

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
INDEX = "model.safetensors.index.json"
TOLERANCE = 3e-4
_DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}


def golden(family="kimi-k3.1", kind="mxfp4", part="text"):
    """A checkpoint's folder, and its expected outputs."""
    for base in (ROOT / "tests/golden" / family, SHARED / "golden" / family):
        if (base / kind).is_dir():
            return base / kind, dict(np.load(base / f"{part}-{kind}.npz"))
    pytest.skip(f"{SHARED / 'golden'} is absent")


def released(name):
    if not (folder := SHARED / "released" / name).is_dir():
        pytest.skip(f"{folder} is absent")
    return folder


def load_small(folder, backend="auto", dtype="float32", mesh=None, layers=None, stream=False, **engine):
    """Fixed sizes, so that tests share executables."""
    settings = {"page_size": 16, "step_tokens": 64, "max_sequences": 4, "device_tokens": 512} | engine
    further = {"layers": layers, "stream": stream, "prefill_mesh": settings.pop("prefill_mesh", None)}
    return hla_jax.load(folder, dtype, backend, mesh, hla_jax.EngineConfig(**settings), **further)


def within(actual, expected, tolerance=TOLERANCE):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def random_ids(seed, count, vocab_size=256):
    return np.random.default_rng(seed).integers(vocab_size, size=count).tolist()


def copy_of(folder, parent):
    return shutil.copytree(folder, parent / "model", copy_function=shutil.copyfile)


def read_tensors(folder):
    return {
        name: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"]).copy()
        for file in sorted(folder.glob("*.safetensors"))
        for name, entry in safetensors.deserialize(file.read_bytes())
    }


@contextlib.contextmanager
def editing_tensors(folder):
    """Afterwards the folder has one file, and no index."""
    tensors = read_tensors(folder)
    yield tensors
    for file in folder.glob("model*"):
        file.unlink()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


@contextlib.contextmanager
def editing_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def changed(config, changes):
    """A copy of a config with new values at dotted paths."""
    config = json.loads(json.dumps(config))
    for path, value in changes.items():
        *parents, key = path.split(".")
        section = config
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value
    return config
