"""Files that `compressed-tensors` and ModelSlim write, and ours as `transformers` and those two read them."""

import json
import subprocess
import sys

import pytest

import hla_jax
from hla_jax.checkpoint.conversion import convert
from hla_jax.checkpoint.quantising import quantize
from hla_jax.checkpoint.saving import save_model
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.layers.quantised import QuantisedWeight

from support.checkpoints import (
    ROOT,
    editing_json,
    load_small,
    random_ids,
    read_tensors,
    within,
)
from support.stored_schemes import DESCRIPTION, MODELS, write_pair
from support.weights import loaded, same_weights, weights_of

pytestmark = pytest.mark.slow
IDS = random_ids(0, 30, 90)
_FOR_TRANSFORMERS = {"dtype": "float32"}  # `compressed-tensors` rounds a decoded weight to its scale's dtype


def check_logits(packed, exact):
    llm, found = load_small(packed), hla_jax.inspect(packed)
    layer = llm.model.layers[1]
    assert {type(layer.mixer.output), type(layer.feed_forward.down)} == {QuantisedWeight}
    assert (found.unsupported, found.parameters) == ([], hla_jax.inspect(exact).parameters)
    within(llm.logits(IDS), load_small(exact).logits(IDS))


@pytest.mark.parametrize(
    ("model", "case"),
    [
        ("llama", "w8a8"),
        ("kimi-k3.1", "int4"),
        ("qwen3.5-moe", "int4-asymmetric"),
        ("llama", "int8-asymmetric"),
        ("qwen3.5-moe", "fp8-by-tensor"),
        ("llama", "fp8-by-row"),
        ("llama", "fp8-blocks"),
        ("glm", "mxfp4"),
        ("llama", "mxfp8"),
        ("llama", "nvfp4"),
        ("qwen3.5-moe", "mixed"),
    ],
)
def test_compressed_tensors_files_give_the_logits_of_their_decoded_weights(model, case, tmp_path):
    from support.quantisers import write_compressed

    check_logits(*write_compressed(tmp_path, model, case))


@pytest.fixture(scope="module")
def modelslim(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelslim")
    subprocess.run([sys.executable, "-m", "support.quantisers", folder], cwd=ROOT / "tests", check=True)
    return folder


@pytest.mark.parametrize("case", ["w4a8", "w4a8-mxfp", "static-and-mix", "fp8-and-w8a16", "groups"])
def test_modelslims_files_give_the_logits_of_their_decoded_weights_and_are_saved_alike(
    modelslim, case, tmp_path
):
    check_logits(packed := modelslim / case / "packed", modelslim / case / "exact")
    save_model(*loaded(packed), tmp_path / "saved", False)
    ours = read_tensors(back := convert(tmp_path / "saved", tmp_path / "back", "safetensors").destination)
    labels = [json.loads((each / DESCRIPTION).read_text()) for each in (back, packed)]
    for name, theirs in read_tensors(packed).items():
        if "kv_b_proj" in name or "A_log" in name:  # one was decoded, and the other's padding is not held
            continue
        assert (labels[0][name], ours[name].dtype, ours[name].shape) == (
            labels[1][name],
            theirs.dtype,
            theirs.shape,
        )
        if not name.endswith("scale_bias"):
            assert ours[name].tobytes() == theirs.tobytes(), name
        elif theirs.shape[1] in (1, 16):
            within(ours[name], theirs, 1e-4)


@pytest.mark.parametrize("scheme", ["awq", "modelopt-nvfp4"])
def test_compressed_tensors_converts_our_test_files_to_the_same_weights(scheme, tmp_path):
    """It reads these two formats, and writes neither, so it vouches for the packing of the tests."""
    import safetensors.torch
    from compressed_tensors.entrypoints import convert as converters

    packed, _ = write_pair(tmp_path, "square", scheme, lambda _: ["model.layers.0.mlp.down_proj"])
    expected, targets = weights_of(packed), ["re:.*down_proj"]
    if scheme == "awq":
        converter = converters.AutoAWQConverter(group_size=32, targets=targets)
    else:
        converter = converters.ModelOptNvfp4Converter(targets=targets)
    tensors = converter.process(safetensors.torch.load_file(packed / "model.safetensors"))
    safetensors.torch.save_file(tensors, packed / "model.safetensors")
    with editing_json(packed / "config.json") as config:
        config["quantization_config"] = converter.update_config(None).model_dump(mode="json")
    same_weights(weights_of(packed), expected)


@pytest.mark.parametrize(
    ("model", "name"),
    [("llama", "w8a8"), ("llama", "mxfp4"), ("qwen3.5-moe", "int4"), ("qwen3.5-moe", "mxfp4")],
)
def test_transformers_reads_what_we_quantise(model, name, tmp_path):
    source = write_random(tmp_path / "source", MODELS[model] | _FOR_TRANSFORMERS)
    llm = load_small(quantize(source, tmp_path / "out", name).destination)
    result = hla_jax.verify(llm, "transformers", IDS, stages=["layers", "end-to-end"])
    assert result.passed, result
