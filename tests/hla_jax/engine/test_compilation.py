"""What is compiled, when, and with how much working memory."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import pallas_kernels as pk
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.engine.compile_count import CompilationCounter
from hla_jax.families.presets import glm_cut, k31_cut, kimi_linear_cut, qwen35_cut, tiny_config

from support.checkpoints import changed, load_small, random_ids
from support.family_cases import LLAMA
from support.operators import fast_engine_backends, needs_native
from support.programs import described, step_of

MIB = 1 << 20
NO_ARITHMETIC = {
    "parameter",
    "constant",
    "broadcast",
    "bitcast",
    "get-tuple-element",
    "dynamic-slice",
    "fusion",
}


@pytest.mark.slow
@fast_engine_backends
def test_nothing_compiles_after_warm_up(demo_folder, backend):
    counter, rng = CompilationCounter(), np.random.default_rng(0)
    llm = load_small(demo_folder, backend, device_tokens=80)
    llm.warm_up()
    warmed = counter.count
    assert warmed > 0
    for seed in range(25):
        prompts = [random_ids(seed, length) for length in rng.integers(1, 70, 2)]
        options = {"temperature": seed % 3 / 2, "top_k": seed % 4, "top_p": 1 / (1 + seed % 2), "seed": seed}
        llm.generate(prompts, max_new_tokens=seed % 17, logprobs=seed % 5, ignore_eos=True, **options)
        llm.logits(prompts)
        llm.score(prompts[0], prompts[1][:9])
    llm.generate([[1] * 30, [2] * 30], max_new_tokens=20, ignore_eos=True)
    assert llm.stats.preemptions > 0
    assert counter.count == warmed


@pytest.mark.slow
def test_93_layers_compile_as_few_programs_as_13(tmp_path):
    counter, counts = CompilationCounter(), []
    for layers in (5, 13, 93):  # the first compiles what has no width, and the rest share nothing more
        config = changed(tiny_config(layers), {"text_config.hidden_size": 100 + layers})
        before = counter.count
        load_small(write_random(tmp_path / str(layers), config)).logits([1, 2, 3])
        counts.append(counter.count - before)
    assert 0 < counts[2] == counts[1]


@pytest.mark.slow
def test_a_second_start_takes_everything_from_the_disk_cache(demo_folder, tmp_path):
    program = f"""
import collections, jax, hla_jax
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))
engine = hla_jax.EngineConfig(device_tokens=64)
hla_jax.load({str(demo_folder)!r}, engine=engine).generate("a", max_new_tokens=1)
print(events["cache_hits"], events["cache_misses"])
"""
    run = {"env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, "text": True}
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], **run).split() for _ in range(2)
    )
    assert int(second[0]) >= int(first[1]) > 0
    assert second[1] == "0"


@needs_native
def test_at_glms_widths_decoding_copies_no_weight_or_cache():
    step = step_of(described(glm_cut(), "native"), 1)
    for index in (0, 3):
        assert step.layer(index).lower().compile().memory_analysis().temp_size_in_bytes < 4 * MIB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "dtype", "tokens", "most_mib"),
    [
        ("native", "float32", 1, 4),
        ("native", "bfloat16", 1, 4),
        ("native", "float32", 2048, 1500),
        ("xla", "float32", 1, 400),
    ],
)
def test_at_released_widths_no_weight_or_cache_is_copied(backend, dtype, tokens, most_mib):
    """The latents of a million tokens take 1.2 GB or more, a dense layer 484 MB, and the head 2.3 GB."""
    if problem := pk.backend_problem(backend):
        pytest.skip(problem)
    step = step_of(described(k31_cut(163840), backend, dtype), tokens, min(tokens, 16))
    steps = {
        "embedding": step.embedding(),
        "head": step.head(),
        "KDA": step.layer(0),
        "sparse": step.layer(3),
    }
    used = {
        name: step.lower().compile().memory_analysis().temp_size_in_bytes / MIB
        for name, step in steps.items()
    }
    assert max(used.values()) < most_mib, used


@needs_native
@pytest.mark.parametrize(
    ("config", "dtype", "kernels_by_layer"),
    [
        (LLAMA | {"model_type": "llama"}, "bfloat16", {0: 10}),
        (LLAMA | {"model_type": "llama", "attention_bias": True}, "float32", {0: 14}),
        (qwen35_cut(), "bfloat16", {1: 15, 3: 20}),
        (kimi_linear_cut(), "bfloat16", {1: 16, 3: 22}),
        (k31_cut(), "bfloat16", {1: 18, 3: 36}),
        (glm_cut(), "bfloat16", {1: 22}),  # its attention layer pools index keys in XLA
    ],
    ids=["llama", "llama with biases", "qwen3.5", "kimi-linear", "k3.1", "glm"],
)
def test_a_layer_decodes_with_no_arithmetic_between_kernels(config, dtype, kernels_by_layer):
    """XLA only counts rows and layers, fills a constant, and picks out a running sum to check it."""
    step = step_of(described(config, "native", dtype), 1, context=64)
    for layer, kernels in kernels_by_layer.items():
        program = step.layer(layer).lower().compile().as_text()
        on_floats = set(re.findall(r"= (?:f32|bf16)\[\S* ([\w-]+)\(", program))
        assert on_floats - NO_ARITHMETIC == {"custom-call"}
        assert program.count('custom_call_target="hla_') == kernels  # unfused projections would add some
