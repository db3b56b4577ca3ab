"""Speculation on every backend, on meshes, and with each setting of the cache."""

import runpy

import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.engine.compile_count import CompilationCounter
from hla_jax.families import registry

from support.block_drafts import DRAFTS
from support.checkpoints import ROOT, random_ids
from support.interrupts import interrupt_at
from support.mtp import with_mtp
from support.operators import ON_DEVICE
from support.process import report_of, two_processes
from support.speculation import (
    REPLY,
    Oracle,
    assert_same_outputs,
    compared,
    is_exact,
    load_with,
    never_backing_off,
    plain_and_drafting,
)

pytestmark = pytest.mark.slow
PROMPTS = [random_ids(seed, length, 80) for seed, length in enumerate([13, 27, 90])]
BLOCKS = {"top_k_blocks": 2, "block_tokens": 8}
TIERS = {"device_tokens": 48, "host_tokens": 464}


@pytest.fixture(autouse=True)
def _always_drafting(monkeypatch):
    never_backing_off(monkeypatch)


def both(family, **settings):
    oracle = Oracle()
    return load_with(family, None, **settings), load_with(family, oracle, 3, **settings), oracle


def named(value):
    return ",".join(f"{key}={each}" for key, each in value.items()) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    "settings",
    [
        BLOCKS,
        BLOCKS | {"block_outliers": 2},
        BLOCKS | {"block_attention": True},
        {"cache_bits": 8},
        {"dtype": "bfloat16"},
        {"page_size": 3},
        {"step_tokens": 6},
        {"stream": True},
    ],
    ids=named,
)
def test_each_setting_gives_its_own_plain_output(settings):
    compared(both("glm", **settings), PROMPTS[: 1 if "step_tokens" in settings else 3])


@pytest.mark.parametrize("family", ["glm", "qwen3.5"])
def test_rejected_rows_are_replaced_in_the_tiers(family, tmp_path):
    settings = {"device_tokens": 32, "host_tokens": 48, "disk_dir": tmp_path, "disk_tokens": 384}
    llm = load_with(family, oracle := Oracle(), 3, **settings)
    compared((load_with(family, None), llm, oracle), PROMPTS)
    assert llm.stats.tiers["disk"].hits > 0


def test_a_rejected_token_is_never_compressed_into_a_page():
    *_, oracle = models = both("llama", cold_rank=12, **TIERS)
    compared(models, PROMPTS[:1])
    assert max((start - 1) % 16 + count for start, count, _ in oracle.proposals) == 14


@pytest.mark.parametrize(
    "family, settings",
    [
        ("k3.1", {"mesh": "sp=2,tp=2"}),
        ("glm", {"mesh": "dp=2,sp=2", "max_sequences": 2}),
        ("glm", {"mesh": "pp=2,ep=2", **BLOCKS}),
        ("qwen3.5", {"mesh": "dp=2,tp=2", **TIERS, "device_tokens": 64}),
        ("qwen3.5", {"mesh": "tp=2", "prefill_mesh": "sp=2"}),
    ],
    ids=named,
)
def test_a_mesh_gives_the_output_of_one_device(family, settings):
    plain = load_with(family, None, **BLOCKS if "top_k_blocks" in settings else {})
    models = plain, load_with(family, oracle := Oracle(), 3, **settings), oracle
    compared(models, PROMPTS, temperature=0.8, seed=0)
    compared(models, PROMPTS[:2], repetition_penalty=1.3)


@pytest.mark.parametrize(
    "backend", ["reference", "xla", "gpu:interpret", "tpu:interpret", "ascend:interpret", *ON_DEVICE]
)
def test_each_backend_verifies_and_commits(backend):
    llm = load_with("glm", oracle := Oracle(), 3, backend, step_tokens=4, max_sequences=1, device_tokens=64)
    compared((load_with("glm", None), llm, oracle), [PROMPTS[0][:12]], max_new_tokens=14)


TWO_PROCESSES = """
from support.speculation import load_with
llm = load_with("demo", "ngram", mesh="pp=2,tp=2", max_sequences=1)
reply = llm.generate("The pass key is 48213. What is the pass key? The pass key is", max_new_tokens=7)
report(text=reply.text, accepted=llm.stats.accepted_tokens)
"""


def test_two_processes_accept_the_same_tokens():
    with two_processes(TWO_PROCESSES) as processes:
        assert list(map(report_of, processes)) == [{"text": " 48213.", "accepted": 5}] * 2


@pytest.mark.parametrize("draft, mesh", [("mtp", None), ("dflash", None), ("dflash", "pp=2")])
def test_nothing_compiles_after_warm_up(draft, mesh, tmp_path):
    counter, rng = CompilationCounter(), np.random.default_rng(0)
    folder, draft = with_mtp("qwen3.5", tmp_path), draft if draft == "mtp" else DRAFTS / draft
    llm = load_with(folder, draft, 2, mesh=mesh, step_tokens=16, max_sequences=2)
    llm.warm_up()
    warmed = counter.count
    for seed in range(8):
        prompts = [random_ids(seed, length, 80) for length in rng.integers(1, 40, 1 + seed % 3)]
        options = {"temperature": seed % 2, "seed": seed, "presence_penalty": seed % 4 // 3}
        llm.generate(prompts, max_new_tokens=3 + seed, ignore_eos=True, **options)
    session = llm.session().append(prompts[0] * 3)
    [session.fork().generate(max_new_tokens=4) for _ in range(2)]
    assert min(llm.stats.drafted_tokens, llm.stats.prefix_hits) > 0
    assert counter.count == warmed


def test_an_interrupt_anywhere_in_a_round_changes_no_other_request():
    plain, llm, oracle = plain_and_drafting("glm", 3)
    expected, interrupted = plain.generate(PROMPTS[0], **REPLY), 0
    oracle.knows(PROMPTS[:1], [expected])
    oracle.right = lambda: 2
    for line in range(0, 400, 9):
        llm.engine.submit(PROMPTS[0], **REPLY)
        events = llm.engine.step()
        try:
            with interrupt_at(line, ("hla_jax.engine.speculation", "hla_jax.engine.step_loop")):
                events += llm.engine.step() + llm.engine.step()
        except KeyboardInterrupt:
            interrupted += 1
        while llm.engine.busy:
            events += llm.engine.step()
        assert_same_outputs([events[-1].completion], [expected], is_exact(llm))
    assert interrupted > 20


def test_a_token_that_is_not_finite_matters_only_if_it_is_accepted():
    plain, llm, oracle = both("glm")
    expected = plain.generate(PROMPTS[0], **REPLY)
    unused = min({*range(80)} - {*PROMPTS[0], *expected.tokens})
    table = llm.model.embedding
    table.set_value(table.get_value().at[unused].set(np.nan))
    oracle._after = lambda tokens, count: [unused] * count
    assert_same_outputs([llm.generate(PROMPTS[0], **REPLY)], [expected], is_exact(llm))
    assert llm.stats.drafted_tokens > 0
    with pytest.raises(hla_jax.NonFiniteError, match="the embedding"):
        llm.generate(PROMPTS[0], logit_bias={unused: 100}, **REPLY)


@pytest.fixture
def shifted(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    example = runpy.run_path(str(ROOT / "examples/shifted_attention.py"))
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
    return example, write_random(tmp_path / "shifted", {"model_type": "shifted", "vocab_size": 256, **sizes})


def test_a_users_mixer_is_rolled_back_too(shifted):
    compared(both(shifted[1]), PROMPTS)


def test_a_mixer_that_writes_its_state_itself_is_refused(shifted, monkeypatch):
    (example, folder), call = shifted, shifted[0]["ShiftedAttention"].__call__

    def with_decay(*arguments):
        out, cache = call(*arguments)
        return out, cache._replace(last_input=cache.last_input / 2)

    monkeypatch.setattr(example["ShiftedAttention"], "__call__", with_decay)
    with pytest.raises(hla_jax.ConfigError, match="shifted layers, since a rejected token"):
        load_with(folder, "ngram")
