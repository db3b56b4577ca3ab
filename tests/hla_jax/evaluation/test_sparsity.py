import json

import numpy as np
import pytest

import hla_jax
from hla_jax import evaluation
from hla_jax.evaluation.needles import haystack_text
from hla_jax.evaluation.sparsity import _prompts

from support.family_cases import committed
from support.meshes import needs_devices


@pytest.mark.slow
def test_recall_is_that_of_whole_traces_and_a_second_run_resumes(hla, tmp_path):
    choices = "--block-tokens", 64, "--top-k-blocks", "2;16", "--cold-ranks", 1, "--output", tmp_path
    command = "eval", "sparsity", "--length", 1024, "--trials", 2, *choices
    rows = {row["setting"]: row for row in json.loads(hla(*command, "--json").out)["rows"]}
    assert (
        rows["block-first, 16 of 64"]["recall"] == rows["exact"]["recall"] == rows["exact"]["accuracy"] == 1
    )
    assert 0.5 < rows["8-bit cache"]["recall"] < 1 and rows["cold pages of rank 1"]["accuracy"] == 0

    exact, few = (
        hla_jax.load(
            "demo", engine=hla_jax.EngineConfig(max_sequences=1, device_tokens=1280, top_k_blocks=kept)
        )
        for kept in (None, 2)
    )
    prompts = [ids for ids, _ in _prompts(exact, haystack_text(None, 0), 1024, 2, 0)]
    due, picked = (
        np.concatenate([t.layers[2].index_ids[-32:] for t in llm.trace(prompts)]) for llm in (exact, few)
    )
    recall = (due[:, :, None] == picked[:, None]).any(axis=2).mean()
    assert rows["block-first, 2 of 64"]["recall"] == pytest.approx(recall) and recall < 0.9

    shown = hla(*command).out
    assert "7 results came from an earlier run" in shown and "block attention, 2 of 64" in shown


@pytest.mark.parametrize(
    ("source", "options", "phrase"),
    [
        (committed("llama")[0], {}, "has no sparse attention"),
        ("demo", {"length": 5}, "a length must be"),
        ("demo", {"top_k_blocks": 4}, "must be a list"),
        ("demo", {"block_tokens": ["a"]}, "block_tokens must be"),
        ("demo", {"cache_bits": [4]}, "must be 8 or None"),
        ("demo", {"cache_dtype": "int4"}, "cache_dtype must be"),
        pytest.param("demo", {"mesh": "dp=2"}, "leave out dp", marks=[needs_devices, pytest.mark.slow]),
    ],
)
def test_bad_settings_are_named(source, options, phrase):
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        evaluation.sparsity(source, **options)
