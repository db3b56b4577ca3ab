"""GLM-5.3-Flash, Qwen3.5 and the Llama types against `transformers`, run side by side."""

import numpy as np
import pytest
from PIL import Image

from hla_jax.checkpoint.description import expected_tensors
from hla_jax.families import read_release
from hla_jax.files import read_json

from support.checkpoints import load_small, released, within
from support.family_cases import CASES, COMMITTED, check_against, committed
from support.images import noise, picture_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def peers():
    return pytest.importorskip("support.peers")


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_that_it_saved(peers, name, tmp_path):
    expected = peers.expected_outputs(CASES[name], peers.save_checkpoint(CASES[name], tmp_path))
    check_against(load_small(tmp_path, step_tokens=16), expected)
    if name in COMMITTED:
        for key, values in committed(name)[1].items():
            within(values, expected[key])


def test_glms_pixels_at_any_size(peers):
    folder, rng = committed("glm")[0], np.random.default_rng(0)
    llm, processor = load_small(folder), peers.transformers.Glm5NextImageProcessorPil.from_pretrained(folder)
    sizes = [(1, 1), (1, 3000), (3000, 1), *np.exp(rng.uniform(0, 6, (200, 2))).astype(int)]
    for seed, size in enumerate(sizes):
        image = Image.fromarray(noise(seed, *size, channels=3 + seed % 2))
        theirs, ours = (
            processor([image], input_data_format="channels_first", return_tensors="np"),
            picture_of(llm, image),
        )
        assert ours.grid == tuple(theirs["image_grid_thw"][0]), size
        within(ours.patches(), theirs["pixel_values"], 1e-6)


def test_glms_real_config_as_it_is_saved_again(peers, tmp_path):
    original = released("glm-5.3-flash")
    peers.transformers.Glm5NextConfig.from_pretrained(original).save_pretrained(tmp_path)
    first, second = (read_release(read_json(folder / "config.json")) for folder in (original, tmp_path))
    assert (first.config, first.fp8) == (second.config, second.fp8)


def test_glms_real_config_gives_as_many_parameters(peers):
    folder = released("glm-5.3-flash")
    with peers.torch.device("meta"):
        model = peers.transformers.Glm5NextForConditionalGeneration(
            peers.transformers.Glm5NextConfig.from_pretrained(folder)
        )
    ours = expected_tensors(read_release(read_json(folder / "config.json"))).values()
    counted = sum(np.prod(tensor.shape) for tensor in ours if not tensor.name.endswith("_scale_inv"))
    assert counted == sum(tensor.numel() for tensor in model.state_dict().values())
