"""What a plan counts for a draft, against running engines and the traced programs of the whole K3.1 Pro."""

import functools
import json

import jax
import pytest

import hla_jax
from hla_jax import memory
from hla_jax.engine.abstract_step import AbstractStep
from hla_jax.engine.speculation.speculator import Speculator
from hla_jax.families import read_release
from hla_jax.families.presets import k31_cut, k31_dspark
from hla_jax.files import read_json
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.planning.drafts import read_drafting
from hla_jax.planning.inventory import abstract_model
from hla_jax.planning.own_devices import auto_mesh
from sharding.degrees import Degrees

from support.block_drafts import CASES, DRAFTS, GOLDEN, read_draft_release
from support.checkpoints import copy_of, golden, random_ids
from support.meshes import needs_devices
from support.mtp import with_mtp
from support.plans import held_by_devices, widen_as_declared
from support.speculation import never_backing_off

MIB = 2**20


def saved(config, path):
    path.write_text(json.dumps(config))
    return path


@pytest.fixture(scope="module")
def k31(tmp_path_factory):
    """K3.1 Pro's layers and vocabulary. It has fewer experts, on which no figure here depends."""
    return saved(k31_cut(163840, 93), tmp_path_factory.mktemp("k31") / "config.json")


@pytest.fixture
def two_key_heads(tmp_path):
    (config := k31_dspark())["transformer_layer_config"]["num_key_value_heads"] = 2
    return saved(config, tmp_path / "draft.json")


def target_and_draft(name, tmp_path):
    if name in CASES:
        target, draft = GOLDEN / CASES[name].target, copy_of(DRAFTS / name, tmp_path)
    else:
        target, draft = with_mtp(name, tmp_path), "mtp"
    release = read_release(read_json(target / "config.json"))
    widen_as_declared(draft if name in CASES else target, read_draft_release(draft, release))
    if name not in CASES:
        widen_as_declared(target, release)
    return target, draft


@needs_devices
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh", "dtype", "cache_bits"),
    [
        ("dspark-window", "pp=2,sp=3", "float32", None),
        ("dflash", "dp=2,tp=2", "bfloat16", 8),
        ("glm", None, "float32", None),
        ("qwen3.5-moe", "pp=2,sp=2", "float32", None),
    ],
)
def test_a_drafts_memory_is_that_of_a_running_engine(name, mesh, dtype, cache_bits, tmp_path, monkeypatch):
    target, draft = target_and_draft(name, tmp_path)
    options = {"dtype": dtype, "mesh": mesh, "draft": draft, "draft_tokens": 3}
    made = hla_jax.plan(target, "cpu", 100, 1, step_tokens=4, cache_bits=cache_bits, **options)
    llm, kept, finish = hla_jax.load(target, engine=made.engine, **options), [], Speculator.finish

    def spy(self, chunks, output):
        kept.extend([output.records] if output.drafts else ())
        return finish(self, chunks, output)

    monkeypatch.setattr(Speculator, "finish", spy)
    never_backing_off(monkeypatch)
    llm.generate(random_ids(0, 4, 60), max_new_tokens=5, ignore_eos=True)
    core, planned = llm.engine._core, made.draft.memory
    storage, stage = core.runner.storage, core.runner.last_stage
    device = stage.devices.devices.flat[0] if mesh else jax.devices()[0]
    module = core.speculation.module
    shared = [arrays for _, arrays in core.runner.executor.shared_weights()]
    weights = {id(x): x for x in jax.tree.leaves((llm.model, module, shared))}
    plain = llm.model, core.runner.executor.head_weights()
    added = weights.keys() - set(map(id, jax.tree.leaves(plain)))
    assert planned.weights == held_by_devices([weights[key] for key in added])[device]
    assert planned.cache + planned.state == held_by_devices(storage.caches[len(llm.model.layers) :])[device]
    replays = {layer: record.replays for layer, record in kept[0].items()}
    rows = [each for each in jax.tree.leaves(replays) if id(each) not in weights]
    assert planned.replay == held_by_devices(rows)[device] > 0
    states = ([storage.arrays(layer, each.leaves) for each in own] for layer, own in replays.items())
    assert planned.working_copy == max(held_by_devices(each)[device] for each in states)
    held = held_by_devices((weights, storage.caches))
    assert made.memory.total - made.memory.working in held.values()


def shapes_in(jaxpr):
    for equation in jaxpr.eqns:
        yield from (each.aval.shape for each in equation.outvars)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from shapes_in(inner)


@pytest.mark.slow
def test_k31_undoes_7_drafts_in_under_100_mib_a_sequence(k31):
    plan = functools.partial(hla_jax.plan, k31, "h100:1", 4096, dtype="bfloat16")
    one, two = (plan(batch, draft="k31-dspark").draft for batch in (1, 2))
    assert (one.kind, one.tokens) == ("dspark", 7)
    assert one.memory.weights == 2 * 2_479_976_577
    rows, copy, ring = (
        getattr(two.memory, part) - getattr(one.memory, part) for part in ("replay", "working_copy", "state")
    )
    assert rows == 7 * 69 * 96 * (3 * 128 * 2 + 128 * 4 + 4)  # q, k and v; the decay and beta in float32
    assert [round(size / MIB, 1) for size in (rows, copy, ring)] == [56.8, 6.4, 40.3]
    # The ring is the draft's own cache, and no part of the rollback.
    assert one.memory.replay + one.memory.working_copy == rows + copy < 100 * MIB
    assert 7 * plan(1).memory.state > 2.8 * 2**30  # what a state for each position would take

    # With 5 slots and one sequence that drafts, the step makes states only for that one and for the slots.
    model = abstract_model(read_release(read_json(k31)), "native", "bfloat16")
    traced = AbstractStep(model, CacheSpec(5, 1, 64, "bfloat16"), 16, 5, 64, False).verifying_layer(1, 1, 7)
    assert {shape[:-3] for shape in shapes_in(traced.jaxpr) if shape[-3:] == (96, 128, 128)} == {(1,), (5,)}


def test_a_draft_adds_only_memory_and_the_plan_says_so(hla):
    target, draft = GOLDEN / CASES["dflash"].target, DRAFTS / "dflash" / "config.json"
    plan = functools.partial(hla_jax.plan, target, "h100:1", 100, 20)
    plain, made = plan(), plan(draft=draft, draft_step_tokens=64)
    own = made.draft.memory
    assert min(vars(own).values()) > 0 and plain.draft is None
    for part in ("weights", "cache", "state"):
        assert getattr(made.memory, part) == getattr(plain.memory, part) + getattr(own, part)
    assert made.memory.working >= plain.memory.working + own.working
    assert made.meshes[0].token_seconds == plain.meshes[0].token_seconds
    assert "those of plain decoding" in str(made) and "each gets 2 of its 4 drafted tokens" in str(made)

    flags = "--draft", draft, "--draft-tokens", 2, "--draft-step-tokens", 80, "--headroom", 0
    shown = json.loads(hla("plan", target, "--chips", "h100:1", "--batch", 20, *flags, "--json").out)
    assert (shown["draft"]["kind"], shown["draft"]["tokens"], shown["cautions"]) == ("dflash", 2, [])
    assert shown["engine"]["draft_step_tokens"] == 80


@pytest.mark.slow
def test_meshes_that_cannot_hold_the_draft_are_not_chosen(k31, two_key_heads):
    plan, draft = functools.partial(hla_jax.plan, k31, "h100:8", 4096), two_key_heads
    assert plan().meshes[0].degrees.attn_tp > 2
    assert {each.degrees.attn_tp for each in plan(draft=draft).meshes} <= {1, 2}
    with pytest.raises(hla_jax.ConfigError, match=r"2 key heads of the draft's.*Meshes that fit 8 chips"):
        plan(mesh="tp=8", draft=draft)

    full = plan(mesh="tp=8").memory.total
    tight = functools.partial(plan, mesh="tp=8", headroom=1 - 1.001 * full / plan().chip.memory)
    assert tight().fits and not tight(draft="k31-dspark").fits


@needs_devices
@pytest.mark.slow
def test_an_automatic_mesh_suits_the_draft(k31, two_key_heads, monkeypatch):
    release = read_release(read_json(k31))
    choose = functools.partial(
        auto_mesh, release, "xla", "bfloat16", hla_jax.EngineConfig(max_sequences=1), 10**11
    )
    assert Degrees.parse(choose()).attn_tp > 2
    assert Degrees.parse(choose(read_drafting(two_key_heads, None, release))).attn_tp <= 2
    monkeypatch.setattr(memory, "device_bytes", lambda *devices: 1000)
    with pytest.raises(hla_jax.CapacityError, match="holds kimi_k31 and its draft"):
        hla_jax.load(golden()[0], mesh="auto", draft=DRAFTS / "dspark-window")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"draft": "k31-dspark"}, "vocabulary size is .*, so the draft is for another model"),
        ({"draft": "mtp"}, "has no MTP layer"),
        ({"draft": "eagle"}, "draft must be"),
        ({"draft": DRAFTS / "dspark-window", "draft_tokens": 5}, "draft_tokens must be .* 4"),
        ({"draft_tokens": 3}, "needs a draft"),
        ({"draft_step_tokens": 8}, "no effect without a draft"),
        ({"draft": "ngram", "compile": True}, "only the steps of plain decoding"),
        ({"source": DRAFTS / "dflash"}, "TARGET --draft"),
        ({"draft": "k3.1-dspark"}, 'did you mean "k31-dspark"'),
    ],
)
def test_a_bad_draft_is_refused_with_the_cause(options, phrase):
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        hla_jax.plan(**{"source": golden()[0], "chips": "cpu:1"} | options)
