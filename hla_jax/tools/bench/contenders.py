"""The programs that are timed. Each loads a checkpoint, then continues a prompt greedily."""

import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
import psutil

import hla_jax
from hla_jax.engine.compile_count import CompilationCounter
from hla_jax.errors import ConfigError
from hla_jax.layers.quantised import activation_settings
from hla_jax.tools.bench import work
from hla_jax.tools.bench.peak_memory import memory_report, peak_memory, reset_peak_memory
from hla_jax.tools.bench.settings import Settings

GGUF_FILE = "model.gguf"


class Contender(Protocol):
    def tokens(self, prompt: list[int], count: int) -> Iterator[Any]:
        """Yields as each of `count` new tokens is known."""

    def last_logits(self, prompt: list[int]) -> np.ndarray: ...

    def metadata(self) -> dict[str, Any]: ...


def speed(contender: Contender, prompt: list[int], steps: int) -> dict[str, float]:
    """Returns tokens per second. Prefill ends with the first new token; `steps` decode steps follow."""
    start = time.perf_counter()
    times = [time.perf_counter() for _ in contender.tokens(prompt, steps + 1)]
    return {"prefill": len(prompt) / (times[0] - start), "decode": steps / (times[steps] - times[0])}


def threads() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


class Ours:
    def __init__(self, folder: Path, settings: Settings, step_tokens: int) -> None:
        start, engine = time.perf_counter(), hla_jax.EngineConfig(step_tokens=step_tokens)
        options: dict[str, Any] = {"engine": engine, "activations": settings.activations, "progress": False}
        self._llm = hla_jax.load(folder, settings.dtype, settings.backend, **options)
        if settings.activations and not activation_settings(self._llm.model):
            raise ConfigError("--activations has no effect on this shape's weights; add --quantize")
        self._load_stats = {"load_seconds": time.perf_counter() - start, "load_peak_bytes": peak_memory()}
        self._llm.warm_up()
        self._compilations = CompilationCounter()

    def tokens(self, prompt: list[int], count: int) -> Iterator[None]:
        self._llm.clear_prefixes()
        self._llm.engine.submit(prompt, max_new_tokens=count, ignore_eos=True)
        while self._llm.engine.busy:
            yield from (None for event in self._llm.engine.step() for _ in event.tokens)

    def last_logits(self, prompt: list[int]) -> np.ndarray:
        return self._llm.logits(prompt)[-1]

    def work(self, prompt_tokens: int, context: int) -> tuple[dict[str, float], float]:
        """Returns the prompt's operations by their type, and the bytes that a decode step reads."""
        model = self._llm.model
        return work.prefill_operations(model, prompt_tokens), work.decode_bytes(model, context)

    def metadata(self) -> dict[str, Any]:
        ran = {"backend": self._llm.model.backend, "compilations_after_warm_up": self._compilations.count}
        held = memory_report(sum(x.nbytes for x in jax.tree.leaves(self._llm.model)))
        return {"version": hla_jax.__version__, **self._load_stats, **held, **ran}


def import_transformers() -> tuple[Any, Any]:
    import torch
    import transformers

    torch.set_num_threads(threads())
    torch.set_grad_enabled(False)
    return torch, transformers


class Transformers:
    """Runs `transformers`, with chunked prefill of `step_tokens` at a time."""

    def __init__(self, folder: Path, model_class: str, dtype: str, step_tokens: int, device: str) -> None:
        torch, transformers = import_transformers()
        self._torch, self._step_tokens, self._device = torch, step_tokens, device
        load = getattr(transformers, model_class).from_pretrained
        options: dict[str, Any] = {"dtype": getattr(torch, dtype), "device_map": device}
        if '"fp8"' in (folder / "config.json").read_text():
            # Dequantise, as on a CPU: its FP8 kernels need a download, and also round the activations.
            options["quantization_config"] = transformers.FineGrainedFP8Config(dequantize=True)
        self._model = load(folder, **options).eval()
        reset_peak_memory()  # so that weight conversion does not count

    def tokens(self, prompt: list[int], count: int) -> Iterator[np.ndarray]:
        ids, cache = self._torch.tensor([prompt], device=self._device), None
        for _ in range(count):
            for chunk in ids.split(self._step_tokens, dim=1):
                out = self._model(chunk, use_cache=True, logits_to_keep=1, cache=cache)
                cache = out.cache
            ids = out.logits.argmax(-1)
            yield out.logits[0, -1].float().cpu().numpy()  # the copy waits for the device

    def last_logits(self, prompt: list[int]) -> np.ndarray:
        return next(self.tokens(prompt, 1))

    def metadata(self) -> dict[str, Any]:
        uses_fla = "fla.ops.kda" in sys.modules  # on a GPU it uses flash-linear-attention, if that imports
        ran = {"step_tokens": self._step_tokens, "device": self._device, "fla_kernels": uses_fla}
        held = memory_report(sum(x.nbytes for x in self._model.parameters())) if self._device == "cpu" else {}
        return {"version": version("transformers"), **held, **ran}


class LlamaCpp:
    def __init__(self, file: Path, context: int) -> None:
        import llama_cpp as api

        api.llama_backend_init()
        self._api = api
        model = api.llama_model_load_from_file(bytes(file), api.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp could not load {file}")
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = threads()
        self._context = api.llama_init_from_model(model, settings)
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def tokens(self, prompt: list[int], count: int) -> Iterator[np.ndarray]:
        api = self._api
        api.llama_memory_clear(api.llama_get_memory(self._context), True)
        for _ in range(count):
            ids = (api.llama_token * len(prompt))(*prompt)
            if status := api.llama_decode(self._context, api.llama_batch_get_one(ids, len(ids))):
                raise RuntimeError(f"llama_decode failed with status {status}")
            logits = np.ctypeslib.as_array(api.llama_get_logits_ith(self._context, -1), (self._vocab_size,))
            prompt = [int(logits.argmax())]
            yield logits

    def last_logits(self, prompt: list[int]) -> np.ndarray:
        return next(self.tokens(prompt, 1))

    def metadata(self) -> dict[str, Any]:
        return {"version": version("llama-cpp-python")}
