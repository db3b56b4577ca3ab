"""Faults are planted in a checkpoint, and `verify` must place each."""

import numpy as np
import pytest

import hla_jax
from hla_jax.analysis.recording import record

from support.checkpoints import copy_of, editing_tensors, golden, load_small

LAYERS = "language_model.model.layers."


class Layer:
    """A layer's tensors, by the rest of their names."""

    def __init__(self, tensors, number):
        start = f"{LAYERS}{number}."
        self.own = {name.removeprefix(start): x for name, x in tensors.items() if name.startswith(start)}

    def __getitem__(self, name):
        return self.own[name if name in self.own else f"{name}.weight"]

    def swap(self, first, second):
        self[first][...], self[second][...] = self[second].copy(), self[first].copy()


def rates_read_per_channel(layer):
    """The rate multiplies the decay's input, so this is the same function."""
    rates, heads = layer["self_attn.A_log"], len(layer["self_attn.b_proj"])
    factors = np.exp(rates[None, : layer["self_attn.dt_bias"].size // heads] - rates[:heads, None]).ravel()
    layer["self_attn.dt_bias"][...] *= factors
    layer["self_attn.f_b_proj"][...] *= factors[:, None]


def gate_dropped(layer):
    layer["self_attn.g_proj"].fill(0)
    layer["self_attn.o_proj"][...] *= 2


def taps_reversed(layer):
    layer["self_attn.q_conv1d"][...] = layer["self_attn.q_conv1d"][..., ::-1].copy()


def nibbles_swapped(layer):
    for name, packed in layer.own.items():
        if name.endswith("_packed"):
            packed[...] = packed << 4 | packed >> 4


EXPERT = "block_sparse_moe.experts.{}.w2"
FAULTS = {
    "A_log read per channel": (4, rates_read_per_channel, ["recurrent state", "mixer"]),
    "attention's gate dropped": (3, gate_dropped, ["mixer"]),
    "KDA's gate dropped": (1, gate_dropped, ["mixer"]),
    "taps reversed": (6, taps_reversed, ["mixer"]),
    "a wrong expert": (5, lambda at: at.swap(EXPERT.format(0), EXPERT.format(1)), ["feed-forward"]),
    "gate and up swapped": (0, lambda at: at.swap("mlp.gate_proj", "mlp.up_proj"), ["feed-forward"]),
    "routing bias ignored": (
        2,
        lambda at: at["block_sparse_moe.gate.e_score_correction_bias"].fill(0),
        ["router"],
    ),
    "index keys' bias ignored": (7, lambda at: at["self_attn.indexer.k_norm.bias"].fill(0), ["indexer"]),
    "latents' gain ignored": (8, lambda at: at["self_attn.kv_a_layernorm"].fill(1), ["mixer"]),
    "residuals averaged": (6, lambda at: at["mlp_res_proj"].fill(0), ["feed-forward input"]),
    "a norm's gain ignored": (2, lambda at: at["input_layernorm"].fill(1), ["mixer input"]),
}


def faulty(folder, tmp_path, number, plant):
    with editing_tensors(folder := copy_of(folder, tmp_path)) as tensors:
        plant(Layer(tensors, number))
    return load_small(folder)


def places(llm, reference):
    return [(fault.layer, fault.part) for fault in hla_jax.verify(llm, reference, stages="layers").faults]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_shows_in_its_own_place_alone(name, tmp_path):
    (number, plant, parts), (folder, expected) = FAULTS[name], golden(kind="f32")
    assert places(faulty(folder, tmp_path, number, plant), expected) == [(number, part) for part in parts]


@pytest.mark.slow
def test_swapped_nibbles_against_a_whole_trace_and_one_of_outputs_alone(tmp_path):
    folder, expected = golden()
    llm = faulty(folder, tmp_path, 2, nibbles_swapped)
    assert places(llm, record(load_small(folder), expected["input_ids"])) == [(2, "feed-forward")]
    result = hla_jax.verify(llm, expected, stages="layers,end-to-end")
    assert [fault.place for fault in result.faults][:4] == [
        "layer 2, output",
        "mean KL",
        "top-1",
        "greedy text",
    ]
    assert "feed-forward" in result.faults[0].note
    assert result.stages == {"operators": "skipped", "layers": "failed", "end-to-end": "failed"}


@pytest.mark.parametrize(
    ("tensor", "part"),
    [
        ("language_model.model.embed_tokens.weight", "embedding"),
        ("mm_projector.post_norm.weight", "vision tower"),
        ("language_model.model.norm.weight", "final norm"),
        ("language_model.lm_head.weight", "head"),
    ],
)
def test_a_fault_outside_the_layers(demo, folder, tensor, part):
    with editing_tensors(folder) as tensors:
        tensors[tensor] *= 2
    assert places(load_small(folder), record(demo, "Some text", [np.zeros((28, 28, 3), np.uint8)])) == [
        (None, part)
    ]


def test_a_near_tie_passes_and_a_far_one_does_not(tmp_path):
    """Experts 0 and 1 tie in the router, and the reference picks another in place of 0."""

    def tie(layer):
        for name in ("block_sparse_moe.gate", "block_sparse_moe.gate.e_score_correction_bias"):
            layer[name][1] = layer[name][0]

    llm = faulty(golden()[0], tmp_path, 1, tie)
    for other, passes in (1, True), (7, False):
        arrays = record(llm, range(60))
        ids = arrays["layers.1.expert_ids"]
        ids[(ids == 0) & ~(ids == other).any(axis=1, keepdims=True)] = other
        checks = hla_jax.verify(llm, arrays, stages="layers").checks
        (router,) = (check for check in checks if check.place == "layer 1, router")
        assert router.passed == passes and ("near ties" if passes else "pick others") in router.note


def test_an_indexers_swaps_are_judged_by_its_scores():
    folder, expected = golden(kind="f32")
    scores, picks = expected["layers.3.index_scores"][-1], expected["layers.3.index_ids"][-1]
    order = np.argsort(-scores)
    last, next_best = order[len(picks) - 1 : len(picks) + 1]
    picks[picks == last] = next_best
    checks = hla_jax.verify(load_small(folder), expected, stages="layers").checks
    (error,) = (check.error for check in checks if check.place == "layer 3, indexer")
    assert error == pytest.approx(
        (scores[last] - scores[next_best]) / np.abs(scores[order[: len(picks) + 1]]).max(), rel=0.01
    )


def test_weights_that_are_not_finite_fail_and_are_placed(tmp_path):
    folder, expected = golden()
    llm = faulty(folder, tmp_path, 4, lambda at: at["self_attn.o_proj"].fill(np.nan))
    result = hla_jax.verify(llm, expected, stages="layers")
    assert not result.passed and "first appear in layer 4" in result.faults[0].note
