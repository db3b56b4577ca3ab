"""The real configs against the real lists of tensors."""

import gzip
import json
import re

import pytest

import hla_jax
from hla_jax.checkpoint.description import expected_tensors
from hla_jax.checkpoint.shards import tensor_bytes
from hla_jax.families import Fields, presets, read_release
from hla_jax.files import read_json

from support.checkpoints import INDEX, released


def release_of(name):
    return read_release(read_json(released(name) / "config.json"))


def expanded(patterns):
    for pattern in patterns:
        layers = pattern.get("layers", 1)
        for layer in range(layers) if isinstance(layers, int) else layers:
            for expert in range(pattern.get("experts", 1)):
                yield pattern["name"].format(L=layer, E=expert), (tuple(pattern["shape"]), pattern["dtype"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    [("kimi-k3.1-pro", 497_340), ("kimi-k3", 497_220), ("kimi-linear-48b-a3b-instruct", 20_493)],
)
def test_expected_tensors_equal_the_released_ones(name, count):
    listed, ours = read_json(released(name) / "tensors.json"), expected_tensors(release_of(name))
    described = {tensor.name: (tensor.shape, tensor.dtype) for tensor in ours.values()}
    assert sorted(described.items() ^ dict(expanded(listed["patterns"])).items())[:5] == []
    assert len(ours) == count
    assert sum(map(tensor_bytes, ours.values())) == listed["total_size"]


@pytest.mark.slow
def test_names_equal_those_of_the_real_index():
    index = json.loads(gzip.decompress((released("kimi-k3") / f"{INDEX}.gz").read_bytes()))
    assert sorted(expected_tensors(release_of("kimi-k3")).keys() ^ index["weight_map"].keys())[:5] == []


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        ("kimi-k3.1-pro", presets.k31_cut()),
        ("kimi-linear-48b-a3b-instruct", presets.kimi_linear_cut()),
        ("glm-5.3-flash", presets.glm_cut()),
    ],
)
def test_benchmark_shapes_have_the_released_widths(name, cut):
    real, ours = release_of(name).config, read_release(cut).config
    assert (ours.width, ours.residuals, ours.layers[0]) == (real.width, real.residuals, real.layers[0])
    assert ours.layers[3].mixer == real.layers[3].mixer
    assert vars(ours.layers[3].feed_forward) | {"experts": 0} == vars(real.layers[3].feed_forward) | {
        "experts": 0
    }


def test_glms_config_gives_its_layers_and_which_matrices_are_fp8():
    release = release_of("glm-5.3-flash")
    sparse = [index for index, layer in enumerate(release.config.layers) if layer.mixer.kind != "kda"]
    assert (len(release.config.layers), sparse) == (45, list(range(3, 45, 4)))
    tensors = expected_tensors(release)
    packed = {
        re.sub(r".*layers\.\d+\.|\.\d+|_proj.*", "", name) for name in tensors if name.endswith("_scale_inv")
    }
    mlps = {
        f"mlp.{owner}{part}"
        for owner in ("", "experts.", "shared_experts.")
        for part in ("gate", "up", "down")
    }
    assert packed == mlps | {f"self_attn.{part}" for part in ("q_a", "q_b", "kv_a", "o")}
    cut = expected_tensors(read_release(presets.glm_cut()))
    for name, tensor in cut.items():
        if re.search(r"layers\.[03]\.(?!mlp\.gate\.)", name):
            assert tensors[name] == tensor


def test_the_towers_of_the_benchmark_are_the_released_ones():
    for name, preset in (("kimi-k3.1-pro", presets.k31_tower()), ("glm-5.3-flash", presets.glm_tower())):
        real, ours = release_of(name).config, read_release(preset).config
        assert (ours.vision, ours.width) == (real.vision, real.width)


def test_kimis_real_preprocessor_has_the_values_that_we_assume_without_one():
    images, settings = (
        release_of("kimi-k3").images,
        read_json(released("kimi-k3") / "preprocessor_config.json"),
    )
    assert images(Fields(settings, "real")) == images(Fields({}, "none"))


def test_the_flagship_is_refused_from_its_config_alone():
    with pytest.raises(hla_jax.CapacityError, match=r"1\.56 TB needed"):
        hla_jax.load(released("kimi-k3.1-pro"))
