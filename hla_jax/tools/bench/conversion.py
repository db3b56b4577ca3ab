"""Measures `hla convert`'s time and memory against a plain file copy."""

import itertools
import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from hla_jax.checkpoint import disk
from hla_jax.checkpoint.description import expected_tensors
from hla_jax.checkpoint.shards import tensor_bytes, write_shards
from hla_jax.errors import CapacityError, HlaError
from hla_jax.families import read_release
from hla_jax.families.layout import Tensor
from hla_jax.families.presets import k31_cut
from hla_jax.memory import format_bytes
from hla_jax.tools.bench.settings import Say, Settings

SIZES = (10**9, 10**10)
_SHARD_BYTES = 5 * 10**9
_NOISE_BYTES = 16_777_259  # prime, so that no two chunks are alike
_POLL_SECONDS = 0.005


def measure_conversion(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    rounds = settings.rounds
    if (needed := 2.05 * max(SIZES)) > (free := shutil.disk_usage(folder).free):
        raise CapacityError(
            f"the benchmark needs {format_bytes(needed)} of disk; --folder has {format_bytes(free)}"
        )
    tensors, results = _k31_tensors(), []
    source, target = folder / "source", folder / "target"
    for size in SIZES:
        say(f"writing {format_bytes(size)}")
        _write(source, sample := _sample(tensors, size))
        copies, conversions, peaks = [], [], []
        for number in range(rounds):
            say(f"round {number + 1} of {rounds}: {format_bytes(size)}")
            copies.append(_time_uncached(_copy, source, target)[0])
            seconds, peak = _time_uncached(_convert, source, target)
            conversions.append(seconds)
            peaks.append(peak)
        copy, conversion = statistics.median(copies), statistics.median(conversions)
        sizes = {"checkpoint_bytes": disk.tree_bytes(source), "tensors": len(sample)}
        times = {"convert_seconds": conversion, "copy_seconds": copy, "ratio": conversion / copy}
        results.append({**sizes, "peak_anonymous_bytes": max(peaks), **times})
        disk.remove(source)
    return {"checkpoints": results}


def _k31_tensors() -> list[Tensor]:
    """Lists the text model's tensors at the released size."""
    config = k31_cut(vocab_size=163_840, layers=93)
    config["text_config"]["num_experts"] = 896
    return list(expected_tensors(read_release(config)).values())


def _sample(tensors: list[Tensor], size: int) -> list[Tensor]:
    """Samples up to `size` bytes uniformly, keeping the mix of sizes."""
    sample = []
    for tensor in random.Random(0).sample(tensors, len(tensors)):
        if tensor_bytes(tensor) <= size:
            sample.append(tensor)
            size -= tensor_bytes(tensor)
    return sorted(sample, key=lambda tensor: tensor.name)


def _write(folder: Path, tensors: list[Tensor]) -> None:
    """The tensors are no whole model, so the config names no family."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "sample"}))
    noise = np.random.default_rng(0).integers(0, 256, _NOISE_BYTES, np.uint8)
    ends = zip(itertools.accumulate(map(tensor_bytes, tensors)), tensors, strict=True)
    groups = itertools.groupby(ends, lambda pair: pair[0] // _SHARD_BYTES)
    write_shards(
        folder,
        [[tensor for _, tensor in group] for _, group in groups],
        lambda tensor: (noise[:rest] for rest in range(tensor_bytes(tensor), 0, -_NOISE_BYTES)),
    )


def _time_uncached(run: Callable[[Path, Path], Any], source: Path, target: Path) -> tuple[float, Any]:
    """Times `run` from a cold page cache until all of the target is flushed to disk."""
    disk.flush_tree(source)
    start = time.perf_counter()
    result = run(source, target)
    disk.flush_tree(target)
    seconds = time.perf_counter() - start
    disk.remove(target)
    disk.flush(target.parent)
    return seconds, result


def _copy(source: Path, target: Path) -> None:
    shutil.copytree(source, target, copy_function=shutil.copyfile)


def _convert(source: Path, target: Path) -> int:
    """Runs `hla convert` in a new process, and returns the peak anonymous memory seen."""
    command, peak = [sys.executable, "-m", "hla_jax.cli", "convert", str(source), str(target)], 0
    with (log := source.with_name("convert.log")).open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
    try:
        while process.poll() is None:
            used = process.memory_info()
            peak = max(peak, used.rss - getattr(used, "shared", 0))  # only Linux has `shared`
            time.sleep(_POLL_SECONDS)
    except psutil.NoSuchProcess:
        process.wait()
    finally:
        if process.poll() is None:
            process.kill()
    if process.returncode:
        raise HlaError(f"hla convert failed: {log.read_text(errors='replace')[-500:]}")
    return peak
