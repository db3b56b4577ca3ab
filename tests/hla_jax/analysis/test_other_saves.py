"""The tools see a checkpoint as `load` does, with an adapter or with files from an earlier save."""

import json
import sys

import numpy as np
import pytest
import safetensors.numpy

import hla_jax

from support.checkpoints import INDEX, copy_of, editing_json, editing_tensors, load_small
from support.conversions import write_tiny

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def base(tmp_path):
    return write_tiny(tmp_path / "base")


def with_adapter(base, module=UP, **settings):
    folder, (a, b) = copy_of(base, base.parent), np.random.default_rng(0).normal(size=(2, 2, 16))
    factors = {"A": np.float32(a), "B": np.float32(b.T).copy()}
    tensors = {f"base_model.model.{module}.lora_{name}.weight": each for name, each in factors.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 1, "target_modules": [module]} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_a_stale_index_gives_way_to_the_single_file(base):
    stale = (base / INDEX).read_text()
    with editing_tensors(base) as tensors:
        tensors["model.extra"] = np.zeros(3, np.float32)
    (base / INDEX).write_text(stale)
    assert [each["name"] for each in hla_jax.inspect(base).unsupported] == ["model.extra"]
    (base / "model.safetensors").rename(base / "model-00001-of-00001.safetensors")
    with pytest.raises(hla_jax.CheckpointError, match="left from an earlier save"):
        hla_jax.inspect(base)


def test_an_index_may_list_a_tied_head_that_was_not_saved(base):
    with editing_json(base / INDEX) as index:
        index["weight_map"]["lm_head.weight"] = min(index["weight_map"].values())
    assert hla_jax.inspect(base).supported


@pytest.mark.parametrize("module", [UP, "lm_head"])
def test_an_adapter_is_merged_or_said_to_be_unchecked(base, module):
    folder = with_adapter(base, module)
    if module == "lm_head":  # which it unties
        factors = safetensors.numpy.load_file(file := folder / "adapter_model.safetensors")
        factors["base_model.model.lm_head.lora_B.weight"] = np.ones((96, 2), np.float32)
        safetensors.numpy.save_file(factors, file)
    made = hla_jax.inspect(folder)
    assert (made.adapter, made.unsupported, hla_jax.inspect(base).adapter) == ("merged", [], None)
    assert [each["pattern"] for each in hla_jax.diff(base, folder, values=True).tensors] == [
        f"{module.replace('0', '*')}.weight"
    ]
    next(folder.glob("model-*")).unlink()
    assert "adapter, whose tensors were not checked" in str(hla_jax.inspect(folder))


@pytest.mark.parametrize(
    ("options", "file", "phrase"),
    [
        ({"use_dora": True}, "adapter_config.json", "use_dora"),
        ({"r": 3}, "adapter_model.safetensors", "has shape [2, 16], not [3, 16]"),
        ({"module": "model.layers.7.mlp.up_proj"}, "adapter_model.safetensors", "matches no tensor"),
    ],
)
def test_an_adapter_that_load_refuses_is_a_finding(base, options, file, phrase):
    made = hla_jax.inspect(with_adapter(base, **options))
    (finding,) = made.unsupported
    assert (made.supported, made.adapter, finding["name"]) == (False, "refused", file)
    assert phrase in finding["reason"]


def test_transformers_is_no_reference_for_an_adapter_without_peft(base, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(hla_jax.ConfigError, match="install `peft`"):
        hla_jax.verify(load_small(with_adapter(base)), "transformers", stages="layers")


@pytest.mark.slow
def test_transformers_applies_an_adapter_with_peft(base):
    pytest.importorskip("peft")
    llm = load_small(with_adapter(base))
    result = hla_jax.verify(llm, "transformers", tokens=20, stages="layers,end-to-end")
    assert result.passed, result
