"""Some of the layers, and layers that stay on the disk."""

import subprocess
import sys

import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint.shards import StoredTensor
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families.presets import kimi_linear_cut
from hla_jax.files import read_json

from support.checkpoints import INDEX, changed, golden, load_small, random_ids, within
from support.equations import log_softmax
from support.family_cases import committed
from support.operators import needs_native
from support.traces import assert_trace_matches

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[2]),) * 2)
import numpy, hla_jax
engine = hla_jax.EngineConfig(max_sequences=1, device_tokens=64)
try:
    hla_jax.load(sys.argv[1], engine=engine)
except hla_jax.CapacityError as error:
    print(error)
llm = hla_jax.load(sys.argv[1], engine=engine, stream=True, progress=False)
numpy.save(sys.argv[3], llm.logits(range(16)))
"""


@pytest.mark.slow
def test_streamed_traces_scores_and_continuations_are_the_golden_ones():
    folder, expected = golden()
    llm, ids = load_small(folder, stream=True), expected["input_ids"]
    assert_trace_matches(llm.trace(ids), expected)
    within(llm.score(ids[:90], ids[90:]), log_softmax(expected["logits"])[np.arange(89, 99), ids[90:]])
    made = llm.generate([ids, ids[:5]], max_new_tokens=12, ignore_eos=True)
    assert made[0].tokens == expected["greedy_ids"].tolist()


def test_only_the_routed_experts_are_read(demo, demo_folder, monkeypatch):
    llm, read, read_into = load_small(demo_folder, stream=True), [], StoredTensor.read_into
    monkeypatch.setattr(
        StoredTensor, "read_into", lambda self, *rest: (read.append(self.name), read_into(self, *rest))
    )
    within(llm.logits([7, 9]), (trace := demo.trace([7, 9])).logits, 1e-5)
    routed = {(at, n) for at, layer in enumerate(trace.layers[1:], 1) for n in np.unique(layer.expert_ids)}
    names = [name.split(".") for name in read if ".experts." in name]
    assert {(int(name[3]), int(name[6])) for name in names} == routed
    assert llm.stats.experts_streamed == len(routed) == len(names) / 6 <= 4 * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm-fp8", "qwen3.5-moe", "llama"])
def test_other_families_stream(name):
    folder, expected = committed(name)
    within(load_small(folder, stream=True).logits(expected["input_ids"]), expected["logits"])


def test_orbax_streams(demo, demo_orbax):
    within(load_small(demo_orbax, stream=True).logits([7, 9]), demo.logits([7, 9]), 1e-5)


@pytest.mark.slow
@needs_native
@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_a_checkpoint_of_four_times_the_memory_cap(tmp_path):
    cap, config = 1_200_000_000, changed(kimi_linear_cut(), {"num_experts": 108})
    folder = write_random(tmp_path / "model", config)
    try:
        assert hla_jax.inspect(folder).checkpoint_bytes >= 4 * cap
        command = sys.executable, "-c", CAPPED, folder, str(cap), tmp_path / "logits.npy"
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0 and "not enough memory for the weights" in done.stdout, done.stderr
        within(np.load(tmp_path / "logits.npy"), load_small(folder).logits(range(16)), 1e-5)
    finally:
        for file in folder.iterdir():
            file.unlink()


def test_the_first_layers_need_only_their_own_shards(demo, folder):
    places = read_json(folder / INDEX)["weight_map"]
    (folder / places["language_model.model.layers.4.input_layernorm.weight"]).unlink()
    ours, whole = load_small(folder, layers="0:4").trace(ids := random_ids(0, 40)), demo.trace(ids)
    assert len(ours.layers) == 4
    np.testing.assert_array_equal(ours.layers[3].hidden, whole.layers[3].hidden)
    with pytest.raises(hla_jax.CheckpointError, match="is absent"):
        load_small(folder, layers="3:5")


@pytest.mark.parametrize("layers", ["4", "0:6", "3:3", "a:b", "-1:", 4, range(0, 4, 2)])
def test_layers_that_the_model_does_not_have(demo_folder, layers):
    with pytest.raises(hla_jax.ConfigError, match='such as "0:4" within 0:5'):
        load_small(demo_folder, layers=layers)


def test_what_a_streamed_model_cannot_do(demo_folder, tmp_path):
    llm = load_small(demo_folder, stream=True)
    for call, message in (
        (lambda: llm.save(tmp_path / "saved"), "cannot be saved"),
        (lambda: llm.model(np.ones((1, 2), int)), "not in memory"),
        (lambda: load_small(demo_folder, mesh="tp=2", stream=True), "one device"),
    ):
        with pytest.raises(hla_jax.ConfigError, match=message):
            call()
