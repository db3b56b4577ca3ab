"""Every weight's gradient, against that of `transformers`."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from PIL import Image

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.families.presets import kimi_linear_cut

from support.checkpoints import changed
from support.family_cases import CASES, IMAGE_ID, TINY_KIMI_LINEAR, case_images, committed

pytestmark = pytest.mark.slow
TOKENS = 70


def by_path(state):
    return {jax.tree_util.keystr(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(state)}


def their_gradients(model_class, folder, prompt, images, scratch):
    """Saves the gradients as if they were weights, so that `load` arranges them as it does the weights."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = getattr(transformers, model_class).from_pretrained(folder, dtype=torch.float32).float().eval()
    pixels = {}
    if images:
        processor = transformers.Glm5NextImageProcessorPil.from_pretrained(folder)
        pixels = processor([Image.fromarray(image) for image in images], return_tensors="pt")
    ids = torch.tensor(np.array(prompt))
    with torch.enable_grad():
        logits = model(ids, use_cache=False, **pixels).logits
        torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:].long()).backward()
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
    model.save_pretrained(scratch)
    if images:
        processor.save_pretrained(scratch)
    return by_path(nnx.state(hla_jax.load(scratch, param_dtype="float32").model, nnx.Param))


@pytest.mark.parametrize(("name", "remat"), [("kimi-linear", True), ("qwen3.5-moe", False), ("glm", True)])
def test_every_weight(name, remat, tmp_path):
    prompt, images = np.random.default_rng(0).integers(IMAGE_ID, size=TOKENS).tolist(), []
    if name == "kimi-linear":
        model_class = "KimiLinearForCausalLM"
        folder = write_random(tmp_path / "weights", changed(kimi_linear_cut(), TINY_KIMI_LINEAR))
    else:
        model_class, folder = CASES[name].model_class, committed(name)[0]
    llm = hla_jax.load(folder, "float32", param_dtype="float32")
    if llm.config.vision:
        prompt[9], images = IMAGE_ID, case_images()[:1]
    inputs = llm.model_inputs(prompt, images)
    ids = np.asarray(inputs["ids"])

    def loss(model):
        logits = model(**inputs, remat=remat)
        return optax.softmax_cross_entropy_with_integer_labels(logits[0, :-1], ids[0, 1:]).mean()

    actual = by_path(nnx.jit(nnx.grad(loss))(llm.model))
    expected = their_gradients(model_class, folder, ids, images, tmp_path / "gradients")
    assert actual.keys() == expected.keys()
    for path, gradient in expected.items():
        # A choice has no derivative, so what only ranks experts or tokens has no gradient.
        assert gradient.any() != ("router_bias" in path or "indexer" in path), path
        tolerance = 2e-4 * np.abs(gradient).max()
        np.testing.assert_allclose(
            actual[path], gradient, rtol=0, atol=tolerance, equal_nan=False, err_msg=path
        )
