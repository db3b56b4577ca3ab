"""What configs and descriptions declare: refusals, and tensors and sizes without any weights."""

import json

import pytest

import hla_jax
from hla_jax.checkpoint.declaration import read_declaration
from hla_jax.checkpoint.description import expected_tensors
from hla_jax.checkpoint.subset import uses
from hla_jax.families import read_release
from hla_jax.families.presets import k31_cut, k31_tower

from support.checkpoints import changed, read_tensors, released
from support.stored_schemes import DESCRIPTION, MODELS, SCHEMES, write_pair
from support.weights import weights_of

WEIGHTS = "config_groups.group_0.weights"


@pytest.mark.parametrize(
    ("scheme", "key", "value"),
    [
        ("int4", "format", "marlin-24"),
        ("int4", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
        ("int4", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("int4", "moe_sparsity_config", {"top_k": 2}),
        ("int4", "ignore", ["re:("]),
        ("int4", "config_groups.group_0.output_activations", {"num_bits": 8}),
        ("int4", "config_groups.group_0.format", "int-quantized"),
        ("int4", f"{WEIGHTS}.num_bits", 3),
        ("int4", f"{WEIGHTS}.type", "float"),
        ("int4", f"{WEIGHTS}.strategy", "block"),
        ("int4", f"{WEIGHTS}.sub_block_structure", [1, 16]),
        ("int8", f"{WEIGHTS}.actorder", "group"),
        ("fp8", f"{WEIGHTS}.symmetric", False),
        ("nvfp4", f"{WEIGHTS}.group_size", 32),
        ("modelopt-nvfp4", "quant_algo", "NVFP4_AWQ"),
        ("modelopt-nvfp4", "group_size", 32),
        ("awq", "version", "gemv"),
        ("awq", "bits", 3),
        ("awq", "zero_point", False),
        ("gptq", "bits", 8),
        ("gptq", "group_size", 0),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "rotation", "hadamard"),
    ],
)
def test_a_setting_that_we_do_not_implement_is_refused_by_name(scheme, key, value):
    config = MODELS["square"] | {"quantization_config": changed(SCHEMES[scheme].declared, {key: value})}
    with pytest.raises(hla_jax.ConfigError, match=rf"quantization_config\.{key} is "):
        read_release(config)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lm_head.weight", "W4A4_MXFP4_DUALSCALE"),
        ("lm_head.weight", "W16A16S"),
        ("lm_head.weight", 8),
        ("lm_head.left_trans", "W4A4_FLATQUANT_DYNAMIC"),
        ("lm_head.kronecker_rotation_m", "FLOAT"),
        ("metadata", {"quarot": {"heads_rotation": {"layers": []}}}),
        ("group_size", "32"),
        ("online_rotation", True),
    ],
)
def test_an_entry_of_a_description_that_we_do_not_implement_is_refused_by_name(key, value, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["square"]))
    (tmp_path / DESCRIPTION).write_text(json.dumps({"model.norm.weight": "FLOAT", key: value}))
    with pytest.raises(hla_jax.ConfigError, match=f"{DESCRIPTION}: {key} is "):
        hla_jax.load(tmp_path)
    found = hla_jax.inspect(tmp_path)
    assert (found.family, found.unsupported[0]["reason"].split()[0]) == (None, key)


def test_a_dense_sparsity_config_changes_nothing(tmp_path):
    sparsity = {"format": "dense", "global_sparsity": 0.14, "targets": ["Linear"], "ignore": ["lm_head"]}
    settings = SCHEMES["int4"].declared | {"sparsity_config": sparsity}
    (tmp_path / "config.json").write_text(json.dumps(MODELS["square"] | {"quantization_config": settings}))
    found = hla_jax.inspect(tmp_path)
    assert (found.unsupported, list(found.quantization)) == ([], ["INT4 in groups of 32"])


def test_fp8_may_have_scales_for_a_quantised_cache():
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    is_used = uses(read_release(MODELS["square"] | {"quantization_config": settings}))
    assert not is_used("model.layers.0.self_attn.k_scale")


@pytest.mark.parametrize("has_matrix", [False, True])
def test_a_rotated_kimi_takes_images_only_with_the_matrix_that_turns_them(has_matrix, tmp_path, caplog):
    names = ["mm_projector.post_norm.weight", *["mm_projector.rot_proj.weight"] * has_matrix]
    optional = {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}
    (tmp_path / "config.json").write_text(json.dumps(MODELS["kimi-k3.1"]))
    (tmp_path / DESCRIPTION).write_text(json.dumps(dict.fromkeys(names, "FLOAT") | {"optional": optional}))
    assert bool(read_declaration(tmp_path / "config.json").release().images) == has_matrix
    assert ("lacks mm_projector.rot_proj.weight" in caplog.text) != has_matrix


def test_gptqs_exceptions_leave_modules_out_or_give_them_other_groups():
    exceptions = {"-:.*attn.*": {}, "+:.*down_proj": {"group_size": 16}}
    config = MODELS["square"] | {"quantization_config": SCHEMES["gptq"].declared | {"dynamic": exceptions}}
    tensors = expected_tensors(read_release(config))
    scales = {name.split(".")[-2]: x.shape for name, x in tensors.items() if name.endswith("scales")}
    assert scales == {"down_proj": (4, 64), "gate_proj": (2, 64), "up_proj": (2, 64)}


@pytest.mark.parametrize("scheme", ["int4", "W8A8_DYNAMIC"])
def test_inspect_and_plan_agree_with_the_files_even_without_them(scheme, tmp_path):
    packed, exact = write_pair(tmp_path, "llama", scheme)
    size, held = (sum(x.nbytes for x in each) for each in (read_tensors(packed).values(), weights_of(packed)))
    with_files = hla_jax.inspect(packed)
    next(packed.glob("*.safetensors")).unlink()
    for found in (with_files, hla_jax.inspect(packed)):
        assert (found.unsupported, list(found.quantization.values())) == ([], [15])
        assert (found.parameters, found.checkpoint_bytes) == (hla_jax.inspect(exact).parameters, size)
    assert hla_jax.plan(packed, "cpu:1", 16).memory.weights == held


def test_a_recipe_can_be_assumed(hla, tmp_path):
    (file := tmp_path / "model.json").write_text(json.dumps(MODELS["square"]))
    sizes = [
        json.loads(hla("inspect", file, *recipe, "--json").out)["checkpoint_bytes"]
        for recipe in ((), ("--quantization", "W8A8"))
    ]
    assert sizes[0] - sizes[1] == 7 * (64 * 64 - 64 * 2)
    assert hla_jax.plan(file, "cpu:1", 16, quantization="w8a8").memory.weights == sizes[1]
    assert "one of w8a8, w4a8" in hla("plan", file, "--quantization", "int3", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "experts", "tensors", "size"),
    [
        ("modelslim-w4a8", 896, 993_464, 1_466_473_049_856),
        ("modelslim-w4a8-mxfp", 896, 498_106, 1_525_319_180_032),
        ("modelslim-w4a8", 32, 39_608, 126_210_938_112),
        ("modelslim-w4a8-mxfp", 32, 21_178, 129_382_401_280),
    ],
)
def test_k31s_checkpoints_for_ascend_have_the_reported_tensors_and_bytes(
    recipe, experts, tensors, size, tmp_path
):
    config = k31_cut(vocab_size=163_840, layers=93) | {"vision_config": k31_tower()["vision_config"]}
    changes = {"text_config.num_experts": experts, "vision_config.init_pos_emb_height": 64}
    changes["vision_config.init_pos_emb_width"] = 64
    (tmp_path / "config.json").write_text(json.dumps(changed(config, changes)))
    found = hla_jax.inspect(tmp_path, quantization=recipe)
    assert (found.tensors, found.checkpoint_bytes) == (tensors, size)
    assert list(found.quantization.values()) == [92 * 3 * experts, 766]
    if experts > 32:
        return
    # The same from a description, whose labels are written here from the published table.
    narrow, wide = found.quantization
    names = expected_tensors(read_declaration(tmp_path / "config.json", recipe).release())
    labels = dict.fromkeys(names, "FLOAT")
    labels |= {
        x: narrow if ".experts." in x else wide
        for x in names
        if f"{x.rpartition('.')[0]}.weight_scale" in names
    }
    (tmp_path / DESCRIPTION).write_text(json.dumps(labels))
    described = hla_jax.inspect(tmp_path)
    assert (described.tensors_from, described.unsupported) == ("the description", [])
    assert (described.tensors, described.checkpoint_bytes) == (tensors, size)


@pytest.mark.parametrize(
    ("name", "matrices"),
    [
        ("qwen3.6-27b-nvfp4", {"FP8 by tensor": 208, "NVFP4": 193}),
        pytest.param(
            "qwen3.6-35b-a3b-nvfp4",
            {"FP8 by tensor": 130, "NVFP4": 121 + 40 * 256 * 3},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_modelopts_released_configs_announce_their_listed_layers(name, matrices):
    found = hla_jax.inspect(released(name))
    assert found.quantization == matrices
    assert [each for each in found.unsupported if "quantization_config" in each["name"]] == []
