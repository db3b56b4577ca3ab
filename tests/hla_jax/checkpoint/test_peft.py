"""Adapters and merged checkpoints pass between this library and PEFT, and give the same logits in both."""

import warnings

import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families.presets import kimi_linear_cut, tiny_config
from hla_jax.training.lora import add_lora

from support.adapters import load_with, scramble
from support.checkpoints import random_ids, within
from support.family_cases import CASES, committed

pytestmark = pytest.mark.slow
torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
IDS = random_ids(0, 14, 90)


@pytest.fixture(params=["llama", "qwen3.5", "qwen3.5-moe", "glm", "glm-fp8", "kimi-linear"])
def case(request, tmp_path):
    """A checkpoint, and the class of `transformers` that opens it."""
    if request.param != "kimi-linear":
        return committed(request.param)[0], getattr(transformers, CASES[request.param].model_class)
    config, tiny = kimi_linear_cut(), tiny_config(2)["text_config"]
    config |= {key: tiny[key] for key in config} | {"hidden_act": "silu", "num_key_value_heads": 4}
    config["linear_attn_config"] |= {"gate_lower_bound": None, "use_full_rank_gate": False}
    return write_random(tmp_path / "kimi", config), transformers.KimiLinearForCausalLM


def opened(folder, model_class):
    return model_class.from_pretrained(folder, dtype=torch.float32).float()


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=torch.tensor([IDS])).logits[0].numpy()


def test_what_we_save_gives_our_logits_in_peft_and_merged_in_transformers(case, tmp_path):
    folder, model_class = case
    add_lora(llm := load_with(folder), rank=2, alpha=3)
    plain, ours = llm.logits(IDS), scramble(llm).logits(IDS)
    assert np.abs(ours - plain).max() > 0.1
    for name in ("peft", "safetensors"):
        llm.save(tmp_path / name, format=name)
    base = opened(folder, model_class)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        within(logits_of(peft.PeftModel.from_pretrained(base, tmp_path / "peft")), ours)
    merged, report = model_class.from_pretrained(tmp_path / "safetensors", output_loading_info=True)
    assert not any(report.values())
    within(logits_of(merged), ours)


def test_what_peft_saves_gives_its_logits_here(case, tmp_path):
    folder, model_class = case
    targets = ["o_proj", "q_proj", "kv_b_proj", "in_proj_qkv", "f_a_proj", "wq_b", "lm_head"]
    settings = peft.LoraConfig(
        r=2, lora_alpha=1, use_rslora=True, rank_pattern={"o_proj": 3}, init_lora_weights=False
    )
    base = opened(folder, model_class)
    settings.target_modules, plain = set(targets), logits_of(base)
    torch.manual_seed(0)
    (model := peft.get_peft_model(base, settings)).save_pretrained(tmp_path / "adapter")
    assert np.abs(logits_of(model) - plain).max() > 0.1
    within(load_with(folder, adapter=tmp_path / "adapter").logits(IDS), logits_of(model))


@pytest.mark.parametrize(("case", "stacked"), [("qwen3.5-moe", True), ("glm-fp8", False)], indirect=["case"])
def test_adapted_experts_are_merged_for_transformers(case, stacked, tmp_path, caplog):
    folder, model_class = case
    if stacked:
        opened(folder, model_class).save_pretrained(folder := tmp_path / "base", save_original_format=False)
    add_lora(llm := load_with(folder), 2, 3, "experts")
    plain, ours = llm.logits(IDS), scramble(llm).logits(IDS)
    assert np.abs(ours - plain).max() > 0.1
    for name in ("peft", "safetensors"):
        llm.save(tmp_path / name, format=name)
    assert "PEFT will leave out" in caplog.text
    within(logits_of(opened(tmp_path / "safetensors", model_class)), ours)
    with pytest.raises(hla_jax.CheckpointError, match=r"experts\.0\..* is (stored in a stack|quantised)"):
        load_with(folder, adapter=tmp_path / "peft", stream=True)
