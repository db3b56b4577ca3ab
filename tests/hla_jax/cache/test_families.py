"""Prefixes, sessions, tiers and blocks with other kinds of cache, against what `transformers` computed."""

import jax.numpy as jnp
import numpy as np
import pytest

from hla_jax.config import KeyPoolConfig
from hla_jax.layers.indexer import _tokens_of

from support.checkpoints import load_small, within
from support.family_cases import committed

SMALL_DEVICE = {"page_size": 4, "device_tokens": 8, "host_tokens": 248}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", SMALL_DEVICE),
        ("qwen3.5", SMALL_DEVICE),
        ("glm", SMALL_DEVICE | {"top_k_blocks": 64, "block_tokens": 4}),
        ("glm-fp8", SMALL_DEVICE | {"page_size": 3}),
        ("qwen3.5", {"page_size": 4, "backend": "xla"}),
    ],
)
def test_a_prefix_and_a_resumed_session_give_the_peers_logits(case, settings, tmp_path):
    folder, expected = committed(case)
    llm, ids, greedy = (
        load_small(folder, **settings),
        expected["input_ids"].tolist(),
        expected["greedy_logits"],
    )
    within(llm.logits(ids), expected["logits"])
    llm.session().append(ids[:7]).append(ids[7:-4]).save(tmp_path)
    options = {"max_new_tokens": len(greedy), "ignore_eos": True, "logprobs": True}
    llm.generate(ids, **options)
    for reply in llm.generate(ids, **options), llm.resume(tmp_path).generate(ids[-4:], **options):
        assert reply.cached_tokens >= len(ids) - 5
        assert reply.tokens == greedy.argmax(axis=1).tolist()
        within(reply.logprobs, greedy.max(axis=1) - np.log(np.exp(greedy).sum(axis=1)))
    assert (llm.stats.tiers["device"].misses > 0) == ("host_tokens" in settings)


def test_pooled_keys_in_fewer_blocks_than_top_k_are_padded_at_the_end():
    pool = KeyPoolConfig(tokens=4, selects_tail=True)
    ids = _tokens_of(jnp.array([[1, -1]]), jnp.array([13]), pool, 11)
    assert ids.tolist() == [[4, 5, 6, 7, 12, 13, -1, -1, -1, -1, -1]]
