"""FP8 checkpoints: what stays packed, partial blocks, and damage."""

import ml_dtypes
import numpy as np
import pytest

import hla_jax
from hla_jax.layers.weights import operand

from support.checkpoints import (
    copy_of,
    editing_json,
    editing_tensors,
    load_small,
    random_ids,
    read_tensors,
    within,
)
from support.family_cases import committed

FP8 = ml_dtypes.float8_e4m3fn
DOWN = "model.language_model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def glm(tmp_path):
    return copy_of(committed("glm-fp8")[0], tmp_path)


def test_matrices_stay_packed(glm):
    layers, tensors = load_small(glm).model.layers, read_tensors(glm)
    dense, experts = operand(layers[0].feed_forward.down), operand(layers[1].feed_forward.up)
    np.testing.assert_array_equal(dense.packed, tensors[DOWN].view(np.uint8))
    np.testing.assert_array_equal(dense.scale, tensors[f"{DOWN}_scale_inv"])
    assert (experts.packed.dtype, experts.packed.shape, experts.scale.shape) == (
        np.uint8,
        (8, 16, 32),
        (8, 2, 2),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm", "qwen3.5-moe"])
@pytest.mark.parametrize("block", [(20, 24), (16, 32)])
def test_any_matrix_in_partial_blocks_equals_its_exact_values(tmp_path, name, block):
    """The embedding and the halves of a fused matrix too, which cannot stay packed."""
    exact, packed = (copy_of(committed(name)[0], tmp_path / side) for side in ("exact", "packed"))
    rng = np.random.default_rng(0)
    with editing_tensors(exact) as plain, editing_tensors(packed) as quantised:
        for key in [key for key, value in plain.items() if value.ndim == 2]:
            rows, columns = (
                np.arange(size) // side for size, side in zip(plain[key].shape, block, strict=True)
            )
            scale = rng.uniform(0.01, 0.03, (rows[-1] + 1, columns[-1] + 1)).astype(ml_dtypes.bfloat16)
            each = np.float32(scale)[rows[:, None], columns]
            quantised[key], quantised[f"{key}_scale_inv"] = (np.float32(plain[key]) / each).astype(FP8), scale
            plain[key] = np.float32(quantised[key]) * each
    with editing_json(packed / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    ids, llm = random_ids(0, 16, 90), load_small(packed, step_tokens=16)
    assert llm.model.head.packed.get_value().dtype == np.uint8
    within(llm.logits(ids), load_small(exact, step_tokens=16).logits(ids), 1e-5)


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}_scale_inv"), "down_proj.weight_scale_inv is missing"),
        (
            lambda tensors: tensors.update({f"{DOWN}_scale_inv": np.ones((3, 3), np.float32)}),
            r"\[3, 3\], not \[4, 3\]",
        ),
        (lambda tensors: tensors.update({DOWN: np.float32(tensors[DOWN])}), "weight_scale_inv is unexpected"),
        (lambda tensors: tensors[DOWN].view(np.uint8).put(7, 127), "FP8 code for NaN"),
        (lambda tensors: tensors[DOWN].view(np.uint8).put(7, 255), "FP8 code for NaN"),
    ],
)
def test_damage_is_named(glm, damage, phrase):
    with editing_tensors(glm) as tensors:
        damage(tensors)
    with pytest.raises(hla_jax.CheckpointError, match=phrase):
        load_small(glm)


def test_fp8_tensors_that_the_config_does_not_announce(glm):
    with editing_json(glm / "config.json") as config:
        del config["quantization_config"]
    with pytest.raises(hla_jax.CheckpointError, match="is F8_E4M3, not BF16"):
        load_small(glm)
