import jax.numpy as jnp
import numpy as np
import pytest

from hla_jax.engine.sampling import SamplingMetadata, sample

from support.checkpoints import editing_json, load_small, within
from support.equations import log_softmax

SHARES = np.array([0.05, 0.4, 0.1, 0.25, 0.2])
DRAWS = 4000
SAMPLED = {"max_new_tokens": 12, "temperature": 1.0, "ignore_eos": True}


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 99}, SHARES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 1e-6}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_p": 0.4}, SHARES * (SHARES >= 0.4 * 0.4)),
        ({"min_p": 0.3, "temperature": 0.5}, SHARES**2 * (SHARES**2 >= 0.3 * 0.4**2)),
        ({"min_p": 1.0}, [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(settings, weights):
    logits = jnp.tile(jnp.log(SHARES) + 1.5, (DRAWS, 1))  # of both signs
    choices = [SamplingMetadata(**{"temperature": 1.0, "draw": draw} | settings) for draw in range(DRAWS)]
    counts = np.bincount([chosen.token for chosen in sample(logits, choices)], minlength=5)
    np.testing.assert_array_equal(counts > 0, np.array(weights) > 0)
    within(counts / DRAWS, weights / np.sum(weights), 0.03)


def test_a_seed_belongs_to_its_request(demo):
    alone = [demo.generate("abc", seed=seed, **SAMPLED).tokens for seed in (1, 2, 1 + 2**32)]
    assert alone[0] != alone[1] != alone[2] != alone[0]
    together = demo.generate(["abc", "another", "abc"], seed=[2, 5, 1], **SAMPLED)
    assert [together[2].tokens, together[0].tokens] == alone[:2]


def test_without_a_seed_draws_differ(demo):
    first, second = demo.generate(["abc", "abc"], **SAMPLED)
    assert first.tokens != second.tokens


def test_log_probabilities_are_those_of_the_model(demo):
    completion = demo.generate([1, 2, 3], logprobs=3, seed=0, top_k=5, **SAMPLED | {"temperature": 2.0})
    expected = log_softmax(demo.logits([1, 2, 3, *completion.tokens[:-1]])[2:])
    within(completion.logprobs, expected[np.arange(12), completion.tokens])
    for top, row in zip(completion.top_logprobs, expected, strict=True):
        assert list(top) == np.argsort(-row)[:3].tolist()
        within(list(top.values()), row[list(top)])
    assert demo.generate("abc", max_new_tokens=1).logprobs is None


def test_a_stop_string_ends_the_text_before_it(demo):
    options = SAMPLED | {"seed": 3, "max_new_tokens": 60}
    whole = demo.generate("abc", **options)
    at = next(i for i in range(5, 50) if whole.text[i : i + 2].isascii())
    stop = whole.text[at : at + 2]
    cut = demo.generate("abc", stop=["never seen", stop], **options)
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert len(cut.tokens) < len(whole.tokens)
    assert "".join(demo.stream("abc", stop=stop, **options)) == cut.text


def test_a_stop_token_ends_generation_unless_ignored(folder, demo):
    tokens = demo.generate("abd", max_new_tokens=6, ignore_eos=True).tokens
    assert demo.tokenizer.stop_ids.isdisjoint(tokens)
    with editing_json(folder / "config.json") as config:
        config["eos_token_id"] = tokens[3]
    llm, end = load_small(folder), tokens.index(tokens[3])
    stopped = llm.generate("abd")
    assert (stopped.tokens, stopped.finish_reason) == (tokens[: end + 1], "stop")
    assert stopped.text == llm.tokenizer.decode(tokens[:end], skip_special=True)
    assert llm.generate("abd", max_new_tokens=6, ignore_eos=True).finish_reason == "length"
