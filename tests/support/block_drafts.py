"""Tiny block drafts for the golden targets, and the logits that outside code computed with them."""

import json
from typing import NamedTuple

import numpy as np

from hla_jax.planning.drafts import read_drafting

from support.checkpoints import ROOT

GOLDEN = ROOT / "tests/golden"
DRAFTS = GOLDEN / "block-drafts"
KIMI, SLIDING, FULL = "kimi-k3.1/mxfp4", "sliding_attention", "full_attention"


class Case(NamedTuple):
    target: str
    package: str
    """The reference that saves the draft and runs it: `speculators` or `dflash`."""
    taps: tuple[int, ...]
    """The layers after which the draft reads, from 0."""
    layer: dict
    settings: dict


CASES = {
    # As Kimi K3.1 Pro's published draft, but for the sizes.
    "dspark-window": Case(
        KIMI,
        "speculators",
        (2, 3, 7),
        {"layer_types": [SLIDING, SLIDING], "sliding_window": 6},
        {"aux_hidden_stream": "prefix"},
    ),
    "dspark-attn-res": Case(
        KIMI,
        "speculators",
        (3, 6),
        {"layer_types": [FULL]},
        {"aux_hidden_stream": "attn_res", "sample_from_anchor": False, "confidence_head_with_markov": False},
    ),
    "dspark-streams": Case(
        "transformers/glm", "speculators", (0, 2), {"layer_types": [SLIDING, FULL], "sliding_window": 64}, {}
    ),
    "dflash": Case(
        "transformers/qwen3.5",
        "dflash",
        (1, 0),
        {"layer_types": [SLIDING, FULL], "sliding_window": 5, "attention_bias": True},
        {"block_size": 5},
    ),
    "dflash-two-way-window": Case(
        "transformers/llama",
        "dflash",
        (0, 1),
        {"layer_types": [SLIDING, SLIDING], "sliding_window": 3, "is_causal": False},
        {"block_size": 5},
    ),
    "dflash-causal": Case(
        "transformers/llama",
        "dflash",
        (0,),
        {
            "layer_types": [FULL, FULL],
            "is_causal": True,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 500.0,
                "factor": 4.0,
                "original_max_position_embeddings": 16,
            },
        },
        {"block_size": 4},
    ),
}


def expected(name):
    """The text's `ids` and `taps`, and for each of `positions` an `anchor` and the block's `logits`."""
    return dict(np.load(DRAFTS / name / "expected.npz"))


def config_of(name):
    return json.loads((DRAFTS / name / "config.json").read_text())


def read_draft_release(draft, target):
    """Describes the draft model that `draft` names, for the `Release` of its target."""
    return read_drafting(draft, None, target).release
