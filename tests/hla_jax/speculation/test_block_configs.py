"""Reading the configs of DSpark and DFlash drafts, and the hook point that only they use."""

import functools
import json
import math

import jax
import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint.description import expected_tensors
from hla_jax.families import Fields, block_draft, presets, read_release
from hla_jax.layers.cache_spec import CacheSpec

from support.block_drafts import CASES, DRAFTS, GOLDEN, config_of, expected
from support.checkpoints import changed, copy_of, editing_tensors, load_small, within
from support.speculation import load_with

LAYER = "transformer_layer_config"


@functools.cache
def target_of(name):
    return read_release(json.loads((GOLDEN / CASES[name].target / "config.json").read_text())).config


def read(name, changes=()):
    config = Fields(changed(config_of(name), dict(changes)), "config.json")
    return block_draft.read_config(config, target_of(name))


def test_the_draft_of_k31_pro_has_the_published_size():
    target = read_release(presets.k31_cut(vocab_size=163840, layers=93)).config
    release = block_draft.read(Fields(presets.k31_dspark(), "config.json"), target)
    assert sum(math.prod(each.shape) for each in expected_tensors(release).values()) == 2_479_976_577
    draft = release.build()
    assert draft.hook_points == tuple(f"layers.{number}.hidden" for number in (75, 79, 83, 87, 91))
    assert (draft.max_tokens, draft.lookahead(7)) == (7, 0)
    rings = jax.tree.leaves(draft.describe_cache(CacheSpec(1, 1000, 64, "bfloat16")))
    assert 40 * 2**20 < sum(each.size * each.dtype.itemsize for each in rings) < 40.5 * 2**20


@pytest.mark.parametrize(
    "name, changes, message",
    [
        ("dspark-window", {f"{LAYER}.vocab_size": 500}, "vocab_size is 500, .* vocabulary size is 512"),
        ("dspark-window", {f"{LAYER}.hidden_size": 64}, "hidden_size is 64, .* hidden size is 80"),
        ("dspark-window", {"target_hidden_size": 64}, "target_hidden_size is 64, .* hidden size is 80"),
        ("dspark-window", {"draft_vocab_size": 100}, "draft_vocab_size is 100, .* must have all"),
        ("dspark-window", {"aux_hidden_state_layer_ids": [3, 10]}, "output of layer 9, .* layers 0 to 8"),
        ("dspark-window", {"aux_hidden_state_layer_ids": [0, 3]}, "whole numbers from 1"),
        ("dspark-window", {"aux_hidden_state_layer_ids": []}, "at least one"),
        ("dspark-window", {"mask_token_id": 512}, "mask_token_id is 512, .* from 0 to 511"),
        ("dspark-window", {"markov_head_type": "rnn"}, 'markov_head_type is "rnn", .* only "vanilla"'),
        ("dspark-window", {"speculators_model_type": "eagle3"}, '"eagle3", .* only "dspark" or "dflash"'),
        ("dspark-window", {f"{LAYER}.kv_lora_rank": 512}, "latent attention"),
        ("dspark-window", {f"{LAYER}.sliding_window": None}, "sliding_window is missing"),
        ("dspark-window", {"aux_hidden_stream": "final"}, 'only "prefix" or "attn_res"'),
        ("dspark-attn-res", {"aux_hidden_state_layer_ids": [9]}, "layer 8 is the target's last"),
        ("dflash", {"num_target_layers": 36}, "num_target_layers is 36, .* number of layers is 3"),
        ("dflash", {"dflash_config.selector_rank": 256}, "DFlash 2"),
        ("dflash", {"dflash_config.aux_hidden_stream": "attn_res"}, "has no attention residuals"),
        ("dflash", {"dflash_config.output_multiplier": 0.5}, "output_multiplier is 0.5"),
        ("dflash", {"dflash_config": None}, "A whole model cannot be a draft"),
        ("dflash", {"block_size": 1}, "block_size is 1"),
        ("dflash", {"layer_types": None}, "must say which layers have the window"),
    ],
)
def test_an_unsuitable_draft_is_refused_with_the_difference(name, changes, message):
    with pytest.raises(hla_jax.ConfigError, match=message):
        read(name, changes)


def test_a_warning_says_which_hidden_state_a_kimi_draft_gets(caplog):
    read("dspark-window"), read("dflash")
    inner = read(
        "dspark-window", {"aux_hidden_stream": None, "dflash_config": {"aux_hidden_stream": "attn_res"}}
    )
    assert inner.hook_points[0] == "layers.3.attn_mix" and not caplog.text
    assert read("dspark-window", {"aux_hidden_stream": None}).hook_points[0] == "layers.2.hidden"
    assert 'it gets "prefix"' in caplog.text and '"aux_hidden_stream": "attn_res"' in caplog.text


@pytest.mark.parametrize(
    "name, changes, causal",
    [
        ("dspark-streams", {}, [True, False]),
        ("dspark-streams", {"sliding_window_non_causal": True}, [False, False]),
        ("dflash", {"dflash_config.causal": True}, [True, True]),
        ("dflash", {"dflash_config.causal": True, "is_causal": False}, [False, False]),
    ],
)
def test_each_layout_says_which_layers_are_causal(name, changes, causal):
    assert [layer.mixer.causal for layer in read(name, changes).decoder.layers] == causal


def test_dspark_may_have_a_flat_config_and_dflash_that_of_speculators():
    nested = config_of("dspark-streams")
    own = {
        key: nested[key] for key in nested if key.startswith(("markov", "mask", "block", "enable", "conf"))
    }
    flat = Fields(nested[LAYER] | own | {"target_layer_ids": [0, 2]}, "config.json")
    assert block_draft.read_config(flat, target_of("dspark-streams")) == read("dspark-streams")

    without_heads = {
        "speculators_model_type": "dflash",
        "sample_from_anchor": None,
        "enable_confidence_head": None,
    }
    dflash = read("dspark-streams", without_heads)
    assert (dflash.markov_rank, dflash.confidence_inputs, dflash.sample_from_anchor) == (0, 0, False)


def test_copies_of_the_targets_matrices_are_ignored_and_other_tensors_refused(tmp_path):
    folder, target = copy_of(DRAFTS / "dflash", tmp_path), GOLDEN / CASES["dflash"].target
    with editing_tensors(folder) as tensors:
        tensors["embed_tokens.weight"], tensors["lm_head.weight"] = np.full((2, 96, 32), np.nan, np.float32)
    assert all(
        np.isfinite(x).all()
        for x in jax.tree.leaves(load_with(target, folder).engine._core.speculation.module)
    )
    with editing_tensors(folder) as tensors:
        tensors["d2t"] = np.zeros(96, np.int64)
    with pytest.raises(hla_jax.CheckpointError, match="d2t"):
        load_with(target, folder)


@pytest.mark.slow
def test_the_mix_of_attention_residuals_can_be_read_and_replaced():
    llm, stored = load_small(GOLDEN / CASES["dspark-attn-res"].target), expected("dspark-attn-res")
    ids, point = stored["ids"].tolist(), "layers.4.attn_mix"
    within(llm.capture(ids, [point])[point], stored["taps"][0])
    with llm.hooks({point: lambda value, context: 0 * value}):
        assert not llm.capture(ids, ["layers.4.attn_in"])["layers.4.attn_in"].any()
