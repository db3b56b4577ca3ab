"""Measures the vision towers' time and memory at released widths, on one large image."""

import operator
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families import presets
from hla_jax.tools.bench.contenders import import_transformers
from hla_jax.tools.bench.peak_memory import memory_report
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.speed import OURS, skip_reason
from hla_jax.tools.bench.workers import Worker

SIDE = 64  # the image's side, in patches
PEER = "transformers float32"
TOWERS = {"kimi_k31": presets.k31_tower(), "glm5_next": presets.glm_tower()}


def _image(side: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(14 * side, 14 * side, 3), dtype=np.uint8)


def _measured(encode: Callable[[], np.ndarray], weight_bytes: int) -> dict[str, Any]:
    start = time.perf_counter()
    features = encode()
    return {"seconds": time.perf_counter() - start, "features": features, **memory_report(weight_bytes)}


def _ours(folder: Path, backend: str, side: int) -> dict[str, Any]:
    engine = hla_jax.EngineConfig(max_sequences=1, device_tokens=64)
    llm = hla_jax.load(folder, backend=backend, engine=engine, progress=False)
    weight_bytes = sum(x.nbytes for x in jax.tree.leaves(llm.model))
    return _measured(lambda: llm.image_features(_image(side)), weight_bytes)


def _transformers(folder: Path, side: int) -> dict[str, Any]:
    torch, transformers = import_transformers()
    model = transformers.Glm5NextForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).eval()

    def encode() -> np.ndarray:
        processor = transformers.Glm5NextImageProcessorPil()
        pixels = processor([Image.fromarray(_image(side))], return_tensors="pt")
        return model.get_image_features(**pixels).pooler_output[0].numpy()

    return _measured(encode, sum(x.nbytes for x in model.parameters()))


def measure_towers(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    why = skip_reason(PEER, settings)
    report: dict[str, Any] = {"patches": SIDE**2, "towers": {}, "skipped": {PEER: why} if why else {}}
    for family, config in TOWERS.items():
        checkpoint = write_random(folder / family, config)
        programs: dict[str, tuple[Any, ...]] = {OURS: (_ours, checkpoint, settings.backend, SIDE)}
        if family == "glm5_next" and not why:  # `transformers` does not have Kimi's tower
            programs[PEER] = _transformers, checkpoint, SIDE
        results = {}
        for name, program in programs.items():
            say(f"{family}: {name}")
            with Worker(folder / "workers.log", *program) as worker:
                results[name] = worker.call(operator.methodcaller("copy"))
        ours = results[OURS]["features"]
        for result in results.values():
            result["feature_error"] = float(np.abs(result.pop("features") - ours).max())
        report["towers"][family] = results
    return report
