"""Two processes with devices of their own, joined on loopback."""

import numpy as np
import pytest

from hla_jax.training.lora import add_lora

from support.checkpoints import golden, load_small, within
from support.equations import Equations
from support.family_cases import committed
from support.process import HEARTBEAT_SECONDS, report_of, two_processes
from support.stored_schemes import write_pair
from support.weights import same_weights, weights_of

LOAD = """
import numpy as np
import hla_jax
from support.checkpoints import golden, load_small
from support.family_cases import committed
folder, expected = {case}
ids = expected["input_ids"]
llm = load_small(folder, mesh={mesh!r}, step_tokens=20, max_sequences=1)
"""
GENERATE = """
shards = [shard for weight in jax.tree.leaves(llm.model.layers) for shard in weight.addressable_shards]
with llm.hooks(dict.fromkeys(["embedded", "layers.3.head_out"], lambda value, context: value / 2)):
    hooked = llm.logit_lens(ids[:20], positions=-1)[-2, 0]
report(
    own_devices=sorted({shard.device.id for shard in shards}),
    greedy=llm.generate(ids, max_new_tokens=12, ignore_eos=True).tokens,
    sampled=llm.generate(ids[:20], max_new_tokens=12, temperature=5.0, ignore_eos=True).tokens,
    logits=llm.logits(ids[:40]).tolist(),
    load=llm.stats.expert_load,
    hooked=hooked.tolist(),
)
"""
SAVE_TWICE = """
llm.save({path!r})
try:
    llm.save({path!r})
except hla_jax.CheckpointError as error:
    report(refusal=str(error))
"""
FOR_EVER = """
llm.generate(ids[:1], max_new_tokens=2)
report()
while True:
    llm.generate(ids[:1], ignore_eos=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["sp=2,tp=2", "pp=2,ep=2"])
def test_both_load_their_parts_and_generate_the_same_tokens(mesh):
    expected = golden()[1]
    with two_processes(LOAD.format(case="golden()", mesh=mesh) + GENERATE) as processes:
        first, second = map(report_of, processes)
        assert [process.wait(60) for process in processes] == [0, 0]
    assert len({*first.pop("own_devices"), *second.pop("own_devices")}) == 4
    assert first == second
    assert first["greedy"] == expected["greedy_ids"].tolist() != first["sampled"]
    within(np.array(first["logits"]), expected["logits"][:40])
    halved = dict.fromkeys(["embedded", "layers.3.head_out"], lambda value: value / 2)
    lens = [
        x
        for name, x in Equations(golden()[0]).points(expected["input_ids"][:20], halved).items()
        if "lens" in name
    ]
    within(first["hooked"], lens[-2][-1])
    assert len(first["load"]) == 4 and all(first["load"])


@pytest.mark.slow
@pytest.mark.parametrize("killed", [0, 1])
def test_when_one_is_killed_the_other_stops_with_an_error(killed):
    with two_processes(LOAD.format(case="committed('llama')", mesh="sp=2,tp=2") + FOR_EVER) as processes:
        list(map(report_of, processes))
        processes[killed].kill()
        output, _ = (survivor := processes[1 - killed]).communicate(timeout=HEARTBEAT_SECONDS + 15)
    assert survivor.returncode != 0
    # Without process 0, which coordinates, JAX may end the other before Python can raise.
    assert ("another task died" if killed == 0 else "DistributedError: process 0 of 2 cannot go on") in output


@pytest.mark.slow
def test_the_first_saves_the_parts_of_both_and_both_hear_of_a_refusal(tmp_path):
    program = LOAD.format(case="committed('glm-fp8')", mesh="pp=2,tp=2")
    with two_processes(program + SAVE_TWICE.format(path=str(tmp_path / "saved"))) as processes:
        assert all("saved exists" in report_of(process)["refusal"] for process in processes)
    same_weights(weights_of(tmp_path / "saved"), weights_of(committed("glm-fp8")[0]))


@pytest.mark.slow
def test_the_first_packs_again_the_codes_that_both_hold(tmp_path):
    packed, _ = write_pair(tmp_path, "llama", "gptq-v2-desc-act")
    program = LOAD.format(case=f"({str(packed)!r}, committed('llama')[1])", mesh="pp=2,tp=2")
    with two_processes(program + SAVE_TWICE.format(path=str(tmp_path / "saved"))) as processes:
        list(map(report_of, processes))
    same_weights(weights_of(tmp_path / "saved"), weights_of(packed))


SAVE_ADAPTED = """
from hla_jax.training.lora import add_lora
add_lora(llm, 2)
for name in ("safetensors", "peft"):
    llm.save({folder!r} + "/" + name, format=name)
report()
"""


@pytest.mark.slow
def test_the_first_saves_an_adapter_and_safetensors_from_the_parts_of_both(tmp_path):
    program = LOAD.format(case="committed('qwen3.5')", mesh="pp=2,tp=2")
    with two_processes(program + SAVE_ADAPTED.format(folder=str(tmp_path))) as processes:
        list(map(report_of, processes))
    add_lora(llm := load_small(committed("qwen3.5")[0]), 2)
    for name, file in (("safetensors", "model.safetensors"), ("peft", "adapter_model.safetensors")):
        llm.save(tmp_path / "alone", force=True, format=name)
        assert (tmp_path / name / file).read_bytes() == (tmp_path / "alone" / file).read_bytes()


LONG_CONTEXT = """
import os, shutil
from pathlib import Path
from unittest import mock
import numpy as np, pytest
import hla_jax
from sharding.mesh import plain_mesh
from support.long_context import *

def across(first, **sizes):
    "A mesh whose axis `first` goes from one process to the other."
    names = first, *(name for name in sizes if name != first)
    return plain_mesh(np.reshape(jax.devices(), [sizes[name] for name in names]), names)

family, ranks, folder = {family!r}, {ranks}, Path({folder!r})
llm = load_tiered(family, mesh := {mesh}, ranks, folder)
check_long_context(llm, family, ranks, folder)
check_share(llm, family, ranks, folder)
"""
ONE_DISK_FAILS = """
text = examples_of(family)[1][0]
llm.clear_prefixes()
session = llm.session().append(text.ids[:-1])
for file in disk_files() * number:
    os.truncate(file, 0)
continuation(session.generate, text, text.ids[-1:])
assert llm.stats.cache_losses == 1 and (llm.stats.tiers["disk"].misses > 0) == number

(folder / "file").touch()
with pytest.raises(hla_jax.ConfigError, match=["another process cannot", "cannot be written"][number]):
    load_tiered(family, mesh, ranks, folder / ["fine", "file"][number])
room = shutil.disk_usage(folder)._replace(free=host_bytes(llm) * RANK_TOKENS // 32)
with mock.patch("shutil.disk_usage", lambda _: room):  # enough for one share
    load_tiered(family, mesh, ranks, folder / str(number))
    with pytest.raises(hla_jax.CapacityError, match="not enough disk space"):
        load_tiered(family, mesh, ranks, folder)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh", "ranks", "devices"),
    [
        ("k3.1", '"dp=4,tp=2"', 4, 4),
        ("glm", 'across("sp", dp=2, sp=2, tp=2)', 2, 4),
        ("llama", 'across("tp", dp=2, tp=2)', 2, 2),
        ("llama", '"pp=2,tp=2"', 1, 2),
    ],
    ids=["ranks", "rows", "heads", "layers"],
)
def test_each_keeps_half_of_the_tiers_under_images_prefixes_and_sessions(
    tmp_path, family, mesh, ranks, devices
):
    program = LONG_CONTEXT.format(family=family, mesh=mesh, ranks=ranks, folder=str(tmp_path))
    with two_processes(
        program + ONE_DISK_FAILS * (family == "llama") + "report()", devices=devices
    ) as processes:
        assert list(map(report_of, processes)) == [{}, {}]
