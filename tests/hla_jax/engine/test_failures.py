"""Ctrl-C, cancellation and non-finite values."""

import numpy as np
import pytest

import hla_jax

from support.checkpoints import editing_tensors, load_small, random_ids
from support.interrupts import interrupt_at
from support.operators import fast_engine_backends

OPTIONS = {"max_new_tokens": 3, "ignore_eos": True, "logprobs": True}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_ctrl_c_anywhere_leaves_the_model_and_other_requests_sound(demo_folder):
    llm, prompts = load_small(demo_folder), [random_ids(0, 5), random_ids(1, 9)]
    expected, other = llm.generate(prompts, **OPTIONS), llm.generate("other", **OPTIONS)
    interrupts = 0
    for line in range(0, 1500, 3):
        bystander = llm.stream("other", **OPTIONS)
        next(bystander)
        try:
            with interrupt_at(line):
                llm.generate(prompts, **OPTIONS)
        except KeyboardInterrupt:
            interrupts += 1
        assert llm.generate(prompts, **OPTIONS) == expected, line
        list(bystander)
        assert bystander.completion == other, line
        assert llm.stats.free_pages == llm.stats.total_pages, line
    assert interrupts > 200


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_leaves_a_session_before_or_after_its_call(demo_folder):
    llm, ids = load_small(demo_folder), random_ids(0, 20)
    expected, options = llm.generate(ids, **OPTIONS).tokens, OPTIONS | {"max_new_tokens": 2}
    interrupts = 0
    for line in range(0, 900, 7):
        with llm.session().append(ids) as session:
            try:
                with interrupt_at(line):
                    session.generate(**options)
            except KeyboardInterrupt:
                interrupts += 1
            session.generate(**options)
            assert session.tokens[20:] in (expected[:2], expected[:4]), line
        assert llm.stats.free_pages == llm.stats.total_pages, line
    assert interrupts > 50


def test_closing_or_dropping_a_stream_gives_back_its_pages(demo):
    closed, dropped = (demo.stream("abc", ignore_eos=True) for _ in range(2))
    next(closed), next(dropped)
    assert demo.stats.free_pages < demo.stats.total_pages
    closed.close()
    del dropped
    assert demo.stats.free_pages == demo.stats.total_pages


@fast_engine_backends
@pytest.mark.parametrize(
    ("tensor", "place"),
    [
        ("model.layers.0.mlp.up_proj.weight", "layer 0"),
        ("model.layers.1.block_sparse_moe.gate.weight", "layer 1"),
        ("model.layers.2.self_attn.dt_bias", "layer 2"),
        ("model.layers.3.self_attn.indexer.wk.weight", "layer 3"),
        ("model.layers.4.self_attn.kv_b_proj.weight", "layer 4"),
        ("lm_head.weight", "the output head"),
    ],
)
def test_nan_is_an_error_that_names_the_first_bad_layer(folder, backend, tensor, place):
    with editing_tensors(folder) as tensors:
        tensors[f"language_model.{tensor}"].flat[0] = np.nan
    llm = load_small(folder, backend, step_tokens=16)
    for call in (llm.logits, llm.generate, lambda text: list(llm.stream(text)), lambda t: llm.score(t, "!")):
        with pytest.raises(hla_jax.NonFiniteError, match=place):
            call("some text")


def test_one_bad_request_does_not_spoil_its_batch_or_its_successors(folder, demo):
    with editing_tensors(folder) as tensors:
        tensors["language_model.model.embed_tokens.weight"][ord("!")] = np.inf
    llm, expected = load_small(folder), demo.generate("sound", **OPTIONS)
    sound = llm.stream("sound", **OPTIONS)
    next(sound)
    with pytest.raises(hla_jax.NonFiniteError, match="the embedding"):
        llm.generate("bad!")
    list(sound)
    assert sound.completion == llm.generate("sound", **OPTIONS) == expected
