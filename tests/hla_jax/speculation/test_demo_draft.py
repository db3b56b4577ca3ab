"""The demo's trained draft. It copies from the model's hidden states, so wrong wiring shows."""

import dataclasses
import functools
import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint.drafts import BUNDLED_DRAFT
from hla_jax.engine.speculation import model_draft
from hla_jax.engine.speculation.model_draft import ModelDraft
from hla_jax.evaluation import retrieval
from hla_jax.families import read_release
from hla_jax.layers.block_draft_cache import PagedContext
from hla_jax.layers.draft_model import Target
from hla_jax.tools.demo import draft_examples, draft_learner, drawings, recipe, trainer
from pallas_kernels.cache.rotary import rotate

from support.block_drafts import read_draft_release
from support.checkpoints import ROOT, copy_of, editing_json, read_tensors
from support.speculation import SMALL, assert_same_outputs, load_with, never_backing_off

# It is unlike the generated filler of training.
UNSEEN = " ".join((ROOT / "LICENSE").read_text().split())
ENGINE = {"step_tokens": 256, "device_tokens": 4096, "max_sequences": 1}


def text_with_a_key(rng, before=300):
    """The key is inside the draft's window. After 300 tokens, its ring has wrapped."""
    start, after = rng.randrange(len(UNSEEN) - 2000), rng.randint(0, 80)
    head, tail = UNSEEN[start:][:before], UNSEEN[start + before :][:after]
    return f"{head} {retrieval.NEEDLE.format(retrieval.pass_key(rng))} {tail}\n{retrieval.QUESTION}"


def key(llm, rng, **options):
    return llm.generate(f"{text_with_a_key(rng)} {retrieval.ANSWER_START}", **options)


def key_in_chat(llm, rng, **options):
    return llm.chat([{"role": "user", "content": text_with_a_key(rng)}], **options)


def lookup(llm, rng, **options):
    table = retrieval.pairs(rng, 20)
    text = "".join(f"{name}={value}\n" for name, value in table.items())
    return llm.generate(f"{text}{rng.choice(list(table))}=", **options)


def image(llm, rng, **options):
    return llm.generate("What is this?", [drawings.draw(rng).image], **options)


TASKS = {task.__name__: task for task in (key, key_in_chat, lookup, image)}


@functools.cache
def demo_with(draft, **engine):
    return load_with("demo", draft, **ENGINE | engine)


@pytest.fixture(autouse=True)
def _always_drafting(monkeypatch):
    never_backing_off(monkeypatch)


@pytest.fixture
def proposals(monkeypatch):
    """Records each anchor's position, and the tokens that were drafted after it."""
    seen, propose = [], ModelDraft.propose

    def recording(self, step):
        made = propose(self, step)
        seen.extend(
            (len(each.tokens) - 1, own) for each, own in zip(step.sequences, made, strict=True) if own
        )
        return made

    monkeypatch.setattr(ModelDraft, "propose", recording)
    return seen


def drafted_share(llm, task, prompts=12):
    """The share of the replies' tokens, after each one's first, that were accepted drafts."""
    rng, before = random.Random("fresh"), llm.stats.accepted_tokens
    tokens = sum(len(task(llm, rng).tokens) - 1 for _ in range(prompts))
    return (llm.stats.accepted_tokens - before) / tokens


def test_it_is_a_small_dspark_draft_that_names_its_taps(caplog):
    assert sum(file.stat().st_size for file in BUNDLED_DRAFT.iterdir()) < 300e3
    assert json.loads((BUNDLED_DRAFT / "config.json").read_text()) == recipe.draft_config()
    draft = read_draft_release("demo", read_release(recipe.demo_config())).build()
    assert (draft.hook_points, draft.max_tokens) == (("layers.0.hidden", "layers.1.hidden"), 7)
    assert {"markov_head.markov_w1.weight", "confidence_head.proj.bias"} <= read_tensors(BUNDLED_DRAFT).keys()
    assert not caplog.records


def test_it_drafts_a_whole_key_in_one_block(proposals):
    llm, text = demo_with("demo"), f"{UNSEEN[:150]} The pass key is 48213. {UNSEEN[150:180]}"
    before, made = (
        llm.stats.accepted_tokens,
        llm.generate(f"{text} {retrieval.QUESTION} {retrieval.ANSWER_START}"),
    )
    assert made.text == " 48213." and [own for _, own in proposals] == [made.tokens[1:]]
    assert llm.stats.accepted_tokens - before == 7


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_most_tokens_are_drafted_and_the_output_is_that_of_plain_decoding(task):
    llm, plain = demo_with("demo"), demo_with(None)
    assert drafted_share(llm, TASKS[task]) >= 0.8
    for seed in range(4):
        options = {"logprobs": 20, "temperature": 1.5 * (seed % 2), "seed": seed, "max_new_tokens": 64}
        ours, theirs = (TASKS[task](each, random.Random(seed), **options) for each in (llm, plain))
        assert_same_outputs([ours], [theirs], exactly=llm.model.backend == "native")


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrong",
    [
        pytest.param({"aux_hidden_state_layer_ids": [2, 1]}, id="swapped"),
        pytest.param({"aux_hidden_state_layer_ids": [2, 3]}, id="a layer late"),
        pytest.param({"aux_hidden_stream": "attn_res"}, id="other stream"),
    ],
)
def test_acceptance_falls_with_the_wrong_taps(wrong, tmp_path):
    with editing_json((folder := copy_of(BUNDLED_DRAFT, tmp_path)) / "config.json") as config:
        config |= wrong
    miswired = load_with("demo", folder, **ENGINE)
    assert drafted_share(miswired, key) < drafted_share(demo_with("demo"), key) - 0.25


@pytest.mark.slow
def test_acceptance_falls_if_each_position_gets_the_state_of_the_one_before(monkeypatch):
    llm, propose = demo_with("demo", prefix_cache=False), ModelDraft.propose
    right = drafted_share(llm, key)

    def shifted(self, step):
        values = {name: jnp.roll(value, 1, axis=0) for name, value in step.values.items()}
        return propose(self, dataclasses.replace(step, values=values))

    monkeypatch.setattr(ModelDraft, "propose", shifted)
    assert drafted_share(llm, key) < right - 0.25


@pytest.mark.slow
def test_acceptance_falls_if_the_contexts_rope_is_off_by_one_position(monkeypatch):
    right, extended = drafted_share(demo_with("demo"), key), PagedContext.extended

    def one_later(self, k, v, config, batch):
        return extended(self, rotate(k, jnp.array([config.rotary.frequencies])), v, config, batch)

    monkeypatch.setattr(PagedContext, "extended", one_later)
    # A new function is traced again, and the shared programs stay right.
    monkeypatch.setattr(model_draft, "_observe", functools.partial(model_draft._observe))
    assert drafted_share(demo_with("demo", prefix_cache=False), key) < right - 0.25


def in_chunks(text, question):
    llm = demo_with("demo", step_tokens=16)
    steps, made = llm.stats.steps, llm.generate(text + question)
    assert llm.stats.steps - steps > len(text) // 16
    return llm.tokenizer.encode(text + question), made


def after_a_prefix_hit(text, question):
    (llm := demo_with("demo")).generate(text + question, max_new_tokens=1)
    key(llm, random.Random(0))  # it takes the same slot, and overwrites the whole ring
    made = llm.generate(text + question)
    assert made.cached_tokens >= len(text)
    return llm.tokenizer.encode(text + question), made


def in_a_second_turn(text, question):
    with (llm := demo_with("demo")).session() as session:
        assert session.generate(f"{text}\ncat=417\ndog=902\ndog=", max_new_tokens=3).text == "902"
        key(llm, random.Random(0))
        context, made = session.tokens + llm.tokenizer.encode(question), session.generate(question)
    assert made.cached_tokens >= len(text)
    return context, made


@pytest.mark.slow
@pytest.mark.parametrize("ask", [in_chunks, after_a_prefix_hit, in_a_second_turn])
def test_the_drafts_cache_follows_the_models(ask, proposals):
    """The key's digits are read before the last step, so they can come only from the draft's cache."""
    text = f"{UNSEEN[900:1200]} The pass key is 70956. {UNSEEN[1200:1230]}"
    context, made = ask(text, f"\n{retrieval.QUESTION} {retrieval.ANSWER_START}")
    assert made.text == " 70956." and proposals[-1] == (len(context), made.tokens[1:])


@pytest.mark.slow
def test_the_engine_drafts_what_the_training_pass_does(proposals, monkeypatch):
    """On prose the demo is erratic, so most drafts are rejected, and close calls show small differences."""
    drafts, propose = [], ModelDraft.propose
    monkeypatch.setattr(ModelDraft, "propose", lambda self, step: drafts.append(self) or propose(self, step))
    llm, prompt = demo_with("demo"), list(UNSEEN[:300].encode())
    ids = prompt + llm.generate(prompt, max_new_tokens=60, temperature=0, ignore_eos=True).tokens
    draft, whole = drafts[0].module, [(anchor, own) for anchor, own in proposals if len(own) == 7]
    anchors, drafted = map(np.array, zip(*whole, strict=True))
    assert len(anchors) > 8 and (np.diff(anchors) < 8).any()

    values = llm.capture(ids, [*draft.hook_points, "final_hidden"])
    text = draft_examples.Reply(np.array(ids), np.stack(list(values.values())), *np.ones((2, len(ids)), int))
    blocks = jax.tree.map(lambda x: x[0], draft_examples.blocks_at(text, anchors, 7))
    blocks = blocks._replace(ids=np.hstack([blocks.ids[:, :1], drafted[:, :-1]]))
    target = Target(llm.model.embedding, llm.model.output_matrix)
    logits = jax.jit(draft_learner.block_outputs)(draft, target, blocks).logits
    np.testing.assert_array_equal(logits.argmax(axis=-1).reshape(drafted.shape), drafted)


@pytest.mark.slow
def test_a_few_steps_of_the_recipe_lower_the_loss_and_write_a_draft(hla, tmp_path, monkeypatch):
    monkeypatch.setattr(
        recipe, "DRAFT_STAGE", recipe.DRAFT_STAGE._replace(steps=12, tasks=("lookup", "image"))
    )
    monkeypatch.setattr(trainer, "_SAVED_EVERY", 4)
    monkeypatch.setattr(trainer, "_TEACHER", hla_jax.EngineConfig(**SMALL | ENGINE))
    first, _, last = json.loads(hla("train", "--draft", tmp_path / "draft", "--json").out)["reports"]
    assert last["loss"] < first["loss"] - 1 and last["accuracy"].keys() == {"lookup", "image"}
    assert (tmp_path / "draft/config.json").read_text() == (BUNDLED_DRAFT / "config.json").read_text()
    ours, bundled = (
        {name: (x.shape, x.dtype) for name, x in read_tensors(each).items()}
        for each in (tmp_path / "draft", BUNDLED_DRAFT)
    )
    assert ours == bundled
