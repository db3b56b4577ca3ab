"""A draft that is right or wrong on purpose, and comparisons of speculation with plain decoding."""

import functools
import itertools

import numpy as np

import hla_jax
from pallas_kernels.backends import is_native

from support.checkpoints import golden, within
from support.family_cases import PEER_FOLDER

SMALL = {"page_size": 16, "step_tokens": 64, "max_sequences": 4, "device_tokens": 512}
REPLY = {"max_new_tokens": 20, "ignore_eos": True, "logprobs": 20}
FOLDERS = {
    "k3.1": lambda: golden()[0],
    "glm": lambda: PEER_FOLDER / "glm",
    "qwen3.5": lambda: PEER_FOLDER / "qwen3.5",
    "llama": lambda: PEER_FOLDER / "llama",
}


class Oracle(hla_jax.Draft):
    """Knows what plain decoding generates. Of each proposal, the first `right()` tokens are that."""

    def __init__(self):
        self.texts, self.right, self.proposals = [], lambda: 64, []

    def knows(self, prompts, completions):
        self.texts = [[*prompt, *each.tokens] for prompt, each in zip(prompts, completions, strict=True)]

    def propose(self, step):
        return [self._after(each.tokens, each.count) if each.count else [] for each in step.sequences]

    def _after(self, tokens, count):
        text = next((each for each in self.texts if each[: len(tokens)] == tokens), [])
        true, right = text[len(tokens) : len(tokens) + count], self.right()
        self.proposals.append((len(tokens), len(true), min(right, len(true))))
        # Later tokens are true again, so that accepting past a rejection would show.
        return [token ^ (nth == right) for nth, token in enumerate(true)]


def load_with(folder, draft, draft_tokens=None, backend="auto", mesh=None, prefill_mesh=None, **engine):
    folder = FOLDERS[folder]() if folder in FOLDERS else folder
    options = {"draft": draft, "draft_tokens": draft_tokens, "prefill_mesh": prefill_mesh}
    dtype, options["stream"] = engine.pop("dtype", "float32"), engine.pop("stream", False)
    return hla_jax.load(folder, dtype, backend, mesh, hla_jax.EngineConfig(**SMALL | engine), **options)


@functools.cache
def plain_and_drafting(folder, draft_tokens):
    """Shared by tests, so they read counters as differences."""
    oracle = Oracle()
    return load_with(folder, None), load_with(folder, oracle, draft_tokens), oracle


def never_backing_off(monkeypatch):
    monkeypatch.setattr("hla_jax.engine.speculation.backoff.LEAST_CHANCE", 0)


def assert_same_outputs(actual, expected, exactly=True):
    """Compares tokens, text and the 20 likeliest log-probabilities at each position."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.tokens, ours.text, ours.finish_reason) == (
            theirs.tokens,
            theirs.text,
            theirs.finish_reason,
        )
        assert theirs.top_logprobs
        tops = ([list(top.values()) for top in each.top_logprobs] for each in (ours, theirs))
        within(*tops, 0 if exactly else 3e-4)


def cache_of(llm, session):
    """The KV cache and recurrent state, as they would be saved."""
    return [(name, np.asarray(x)) for name, x in llm.engine.export_cache(session.state.cache)]


def assert_same_caches(actual, expected, exactly=True):
    assert [name for name, _ in actual] == [name for name, _ in expected]
    for (name, ours), (_, theirs) in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=0 if exactly else 3e-4, err_msg=name, equal_nan=False
        )


def is_exact(llm):
    """Whether a token's bits are the same in any batch."""
    return is_native(llm.model.backend) and not (llm.mesh or llm.engine.config.has_tiers)


def compared(models, prompts, images=(), **options):
    """Compares the outputs, and checks that drafts were both accepted and rejected."""
    plain, llm, oracle = models
    expected, before = plain.generate(prompts, images, **REPLY | options), llm.stats
    oracle.knows([each.ids for each in plain._read(prompts, images)], expected)
    oracle.right = itertools.cycle([3, 1, 0, 2, 3]).__next__
    assert_same_outputs(llm.generate(prompts, images, **REPLY | options), expected, is_exact(llm))
    accepted = llm.stats.accepted_tokens - before.accepted_tokens
    assert 0 < accepted < llm.stats.drafted_tokens - before.drafted_tokens
