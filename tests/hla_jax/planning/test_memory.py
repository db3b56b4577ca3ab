"""The planner's bytes, against models that were loaded and the releases' own lists."""

import pytest

import hla_jax
from hla_jax.families import read_release
from hla_jax.files import read_json
from hla_jax.planning.working import penalty_table_bytes
from sharding.degrees import Degrees

from support.checkpoints import copy_of, golden, released
from support.family_cases import committed
from support.meshes import needs_devices
from support.plans import held_by_devices, widen_as_declared


def assert_reserved_as_planned(memory, core):
    runner = core.runner
    copies = [runner.experts.copies(stage) for stage in runner.model.stage_contexts(split=False)]
    spares = {id(each): each.stacks for layers in copies for each in layers or () if each}
    weights, caches = held_by_devices((runner.model, spares)), held_by_devices(runner.storage.caches)
    fullest = max(weights, key=lambda device: weights[device] + caches[device])
    assert memory.weights == weights[fullest]
    assert memory.cache + memory.state == caches[fullest]


@needs_devices
@pytest.mark.parametrize(
    ("name", "mesh", "dtype", "cache_bits"),
    [
        ("demo", None, "float32", 8),
        ("demo", "pp=2,dp=2,tp=2", "bfloat16", None),
        ("demo", "tp=6,attn_tp=2", "float32", None),
        ("golden", "pp=3,ep=2", "float32", None),
        ("glm-fp8", "sp=3,tp=2", "float32", 8),
        ("qwen3.5-moe", "dp=2,sp=2,tp=2", "bfloat16", None),
    ],
)
def test_weights_cache_and_state_are_those_of_a_loaded_model(
    demo_folder, name, mesh, dtype, cache_bits, tmp_path
):
    folder = demo_folder if name == "demo" else golden()[0] if name == "golden" else committed(name)[0]
    if name == "glm-fp8":
        widen_as_declared(
            folder := copy_of(folder, tmp_path), read_release(read_json(folder / "config.json"))
        )
    made = hla_jax.plan(folder, "cpu", 300, 3, mesh=mesh, dtype=dtype, cache_bits=cache_bits)
    core = hla_jax.load(folder, dtype, mesh=made.mesh, engine=made.engine).engine._core
    assert_reserved_as_planned(made.memory, core)
    size, sequences = core.runner.storage.size, -(-3 // Degrees.parse(mesh or "tp=1").dp)
    assert (size.slots, size.pages) == (sequences, sequences * -(-300 // size.page_size))


@needs_devices
@pytest.mark.slow
def test_both_pools_and_redundant_experts_are_those_of_a_loaded_model(demo_folder):
    meshes = {"mesh": "dp=2,tp=2", "prefill_mesh": "pp=2,sp=2"}
    made = hla_jax.plan(demo_folder, "cpu", 300, 3, redundant_experts=2, **meshes)
    core = hla_jax.load(demo_folder, engine=made.engine, **meshes).engine._core
    assert_reserved_as_planned(made.memory, core.decode)
    assert_reserved_as_planned(made.prefill.memory, core.prefill)
    tables, _ = core.runner.processors.lend(1, {})
    planned = penalty_table_bytes(core.runner.model.config, made.meshes[0].degrees, "native", slots=2)
    assert set(held_by_devices(tables).values()) == {planned}


@pytest.mark.parametrize("name", ["kimi-k3.1-pro", "kimi-linear-48b-a3b-instruct"])
def test_one_device_would_hold_the_whole_release(name):
    """But for the zeros that K3.1 stores after each layer's 96 rates of decay."""
    padding = 69 * (128 - 96) * 4 * (name == "kimi-k3.1-pro")
    listed = read_json(released(name) / "tensors.json")["total_size"]
    assert hla_jax.plan(released(name), "h100:1").memory.weights == listed - padding


def test_k31s_cache_and_state_and_the_padding_that_a_tpu_needs():
    gpu, tpu = (hla_jax.plan(released("kimi-k3.1-pro"), f"{chip}:1").memory for chip in ("h100", "v5p"))
    assert (gpu.cache, tpu.cache) == tuple(24 * 2**20 * (row + 128) * 2 for row in (576, 640))
    assert gpu.state == 69 * 96 * 4 * (128 * 128 + 3 * 3 * 128)
