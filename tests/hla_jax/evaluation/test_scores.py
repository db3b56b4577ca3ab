import math

import numpy as np
import pytest

from hla_jax import evaluation
from hla_jax.evaluation.likelihoods import likelihoods
from hla_jax.evaluation.needles import needle_prompt

from support.checkpoints import random_ids
from support.equations import log_softmax


def test_perplexity_by_hand_from_a_file_as_windows_saves_it(demo, tmp_path):
    text = "Some lines\nof text,\nand then some more.\n"
    (path := tmp_path / "text.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    ids = list(text.encode())
    windows = [ids[start : start + 17] for start in range(0, len(ids) - 1, 16)]
    loss = -sum(
        log_softmax(demo.logits(each[:-1]))[np.arange(len(each) - 1), each[1:]].sum() for each in windows
    )
    mean = loss / (len(ids) - 1)
    assert evaluation.perplexity(demo, path, 16).metrics == pytest.approx(
        {"perplexity": math.exp(mean), "bits_per_byte": mean / math.log(2), "tokens": len(ids) - 1}, rel=1e-4
    )


def test_likelihoods_share_a_pass_and_know_what_is_greedy(demo):
    ids = random_ids(0, 20)
    greedy = demo.generate(ids, max_new_tokens=3, ignore_eos=True).tokens
    pairs = [(ids, greedy), (ids, [*greedy[:2], 5]), (ids + greedy[:2], [6]), (ids, [])]
    demo.clear_prefixes()
    before, found = demo.stats.tokens, likelihoods(demo, pairs)
    assert demo.stats.tokens - before == 22
    assert [is_greedy for _, is_greedy in found] == [True, False, False, True]
    assert [total for total, _ in found] == pytest.approx(
        [demo.score(*pair).sum() for pair in pairs], abs=1e-4
    )


@pytest.mark.parametrize("depth", [0, 0.5, 1])
def test_a_needles_prompt_has_its_length_and_depth(demo, depth):
    prompt, needle = needle_prompt(demo.tokenizer, list(b"hay "), "48213", 262, depth, 3)
    assert len(prompt) == 262 and needle.start == depth * 200
    assert bytes(prompt[needle.start : needle.stop]) == b" The pass key is 48213. "
    assert bytes(prompt).endswith(b"What is the pass key? The pass key is")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "choose one of"),
        (["--needle", "--tasks", "a"], "choose one of"),
        (["--needle", "--limit", "1"], "--limit has no effect with --needle"),
        (["--needle", "--lengths", "1k"], "takes numbers"),
        (["--needle", "--lengths", "5000000"], "a length must be"),
        (["--needle", "--depths", "50"], "from 0 to 1"),
        (["--perplexity", "/no/such/file"], "/no/such/file"),
    ],
)
def test_bad_options(hla, demo_folder, arguments, message):
    assert message in hla("eval", demo_folder, *arguments, status=2).err
