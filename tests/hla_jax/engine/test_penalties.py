"""Penalties, `logit_bias` and `n`, against their definitions in NumPy, and the publisher's settings."""

import json

import numpy as np
import pytest

import hla_jax
from hla_jax.engine.sampling_params import publisher_defaults

from support.caching import assert_same_completions
from support.checkpoints import load_small, random_ids, within
from support.equations import log_softmax
from support.family_cases import committed

PROMPT, LONG = random_ids(0, 20, 8), {"max_new_tokens": 40, "ignore_eos": True, "logprobs": 20}
FEW_TOKENS = dict.fromkeys(range(16), 4.0)  # so that tokens repeat, and every penalty has work to do


def scores_by_definition(logits, earlier, options):
    scores, counts = logits.astype(np.float64), np.bincount(earlier, minlength=len(logits))
    for token, bias in options.get("logit_bias", {}).items():
        scores[int(token)] += bias
    seen, penalty = list({*PROMPT, *earlier}), options.get("repetition_penalty", 1)
    scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    return (
        scores
        - options.get("frequency_penalty", 0) * counts
        - options.get("presence_penalty", 0) * (counts > 0)
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.3},
        {"presence_penalty": 1.5},
        {"frequency_penalty": 0.4},
        {"frequency_penalty": -0.5, "presence_penalty": 2.0, "repetition_penalty": 0.8},
        {"logit_bias": FEW_TOKENS | {3: -np.inf, "200": 9.0}, "repetition_penalty": 2},
    ],
    ids=lambda options: ",".join(options),
)
def test_greedy_tokens_follow_the_definitions(demo, options):
    options = {"logit_bias": FEW_TOKENS} | options
    made = demo.generate(PROMPT, **options, **LONG)
    logits = demo.logits(PROMPT + made.tokens[:-1])[len(PROMPT) - 1 :]
    scores = [scores_by_definition(row, made.tokens[:at], options) for at, row in enumerate(logits)]
    assert made.tokens == np.argmax(scores, axis=1).tolist()
    within(made.logprobs, log_softmax(logits)[np.arange(40), made.tokens])
    for name in options:
        assert (
            demo.generate(PROMPT, **{k: v for k, v in options.items() if k != name}, **LONG).tokens
            != made.tokens
        )


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "qwen3.5"])
def test_the_repetition_penalty_gives_the_tokens_of_transformers(case):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    llm = load_small(folder := committed(case)[0])
    model, seen = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for penalty in (1.0, 1.1, 1.8, 0.7):
        options = {"max_new_tokens": 40, "repetition_penalty": penalty}
        expected = model.generate(torch.tensor([PROMPT]), do_sample=False, **options)[
            0, len(PROMPT) :
        ].tolist()
        assert llm.generate(PROMPT, **options).tokens == expected not in seen
        seen.append(expected)


def test_samples_share_the_prompts_cache_and_differ(demo):
    prompt, options = random_ids(5, 100), LONG | {"max_new_tokens": 8, "temperature": 1.0}
    demo.clear_prefixes()
    before = demo.stats.tokens
    samples = demo.generate(prompt, n=4, seed=10, **options)
    assert [each.cached_tokens for each in samples] == [0, 96, 96, 96]
    assert demo.stats.tokens - before < 2 * len(prompt)
    assert len({tuple(each.tokens) for each in samples}) == 4
    for nth, sample in enumerate(samples):
        demo.clear_prefixes()
        assert_same_completions([sample], [demo.generate(prompt, seed=10 + nth, **options)])
    assert [len(each) for each in demo.generate(["a", "b", "c"], n=2, max_new_tokens=1)] == [2, 2, 2]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"n": 0}, "n must"),
        ({"min_p": 1.5}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"presence_penalty": float("nan")}, "presence_penalty"),
        ({"frequency_penalty": "1"}, "frequency_penalty"),
        ({"logit_bias": {"the": 1}}, "token ids"),
        ({"logit_bias": {1: float("nan")}}, "token ids"),
        ({"logit_bias": {10**6: 1}}, "outside the vocabulary"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(demo, options, phrase):
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        demo.generate("a", **options)


@pytest.mark.parametrize(
    ("config", "defaults"),
    [
        ({"eos_token_id": 1}, {}),
        ({"do_sample": True, "top_k": -1}, {"temperature": 1.0}),
        (
            {"do_sample": False, "top_p": 0.9, "repetition_penalty": 1.1},
            {"temperature": 0, "repetition_penalty": 1.1},
        ),
        ({"temperature": 0.6, "top_p": 7, "min_p": None}, {"temperature": 0.6}),
    ],
)
def test_the_publishers_settings_become_options(config, defaults):
    assert publisher_defaults(config) == defaults


def test_the_library_offers_the_publishers_settings_and_keeps_its_own(folder, demo):
    settings = {"temperature": 5.0, "top_k": 20, "presence_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"do_sample": True}))
    llm = load_small(folder)
    assert (llm.sampling_defaults, demo.sampling_defaults) == (settings, {})
    assert llm.generate(PROMPT, **LONG).tokens == demo.generate(PROMPT, **LONG).tokens
    assert (
        llm.generate(PROMPT, **LONG, **llm.sampling_defaults).tokens != demo.generate(PROMPT, **LONG).tokens
    )
