"""Kimi Linear against `transformers`, run side by side."""

import numpy as np
import pytest

from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families import read_release
from hla_jax.families.presets import kimi_linear_cut
from hla_jax.files import read_json

from support.checkpoints import changed, load_small, random_ids, released, within
from support.family_cases import TINY_KIMI_LINEAR
from support.operators import every_engine_backend

pytestmark = pytest.mark.slow

PROMPT = random_ids(0, 70)


@pytest.fixture(scope="module", params=[{}, {"num_expert_group": 4, "topk_group": 2}], ids=["", "groups"])
def peer(request, tmp_path_factory):
    """A checkpoint, the same as `transformers` saves it again, and the results of `transformers`."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = changed(kimi_linear_cut(), TINY_KIMI_LINEAR | request.param)
    folder = write_random(tmp_path_factory.mktemp("linear"), config)
    model = transformers.KimiLinearForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    model.save_pretrained(resaved := tmp_path_factory.mktemp("resaved"))
    experts = []
    for layer in model.model.layers[1:]:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: experts.append(inputs[1].numpy()))
    with torch.no_grad():
        ids = torch.tensor([PROMPT])
        results = {"logits": model(ids).logits[0].numpy(), "experts": np.sort(experts, axis=-1)}
        greedy = model.generate(ids, max_new_tokens=12, do_sample=False, eos_token_id=None)
    return folder, resaved, results | {"greedy": greedy[0, len(PROMPT) :].tolist()}


@every_engine_backend
def test_logits_experts_and_the_greedy_continuation(peer, backend):
    folder, _, expected = peer
    llm = load_small(folder, backend, step_tokens=16)
    trace = llm.trace(PROMPT)
    within(trace.logits, expected["logits"])
    np.testing.assert_array_equal([layer.expert_ids for layer in trace.layers[1:]], expected["experts"])
    assert llm.generate(PROMPT, max_new_tokens=12, ignore_eos=True).tokens == expected["greedy"]


def test_a_checkpoint_that_transformers_saved_again(peer):
    _, resaved, expected = peer
    within(load_small(resaved).logits(PROMPT), expected["logits"])


def test_the_real_config_as_transformers_saves_it_again(tmp_path):
    original = released("kimi-linear-48b-a3b-instruct")
    pytest.importorskip("transformers").KimiLinearConfig.from_pretrained(original).save_pretrained(tmp_path)
    first, second = (read_release(read_json(folder / "config.json")) for folder in (original, tmp_path))
    assert first.config == second.config
