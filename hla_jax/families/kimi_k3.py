"""Kimi K3: Kimi Linear's stack with attention residuals, latent experts and a vision tower."""

from hla_jax.families.fields import Fields
from hla_jax.families.kimi_config import MAX_LAYERS, read_text_config
from hla_jax.families.kimi_tensors import KimiTensors, stored_dtype
from hla_jax.families.release import Release, Shape, Tensor

_ALWAYS_FLOAT32 = ("A_log", "dt_bias", "conv1d.weight", "o_norm.weight", "e_score_correction_bias")


def read(fields: Fields) -> Release:
    return read_as("kimi_k3", fields, latent_eps=1e-6)


def read_as(family: str, fields: Fields, latent_eps: float) -> Release:
    text = fields.section("text_config", required=True)
    text.expect(model_type="kimi_linear")
    config, dtype = read_text_config(text, fields, latent_eps), stored_dtype(text, fields)
    vision = (
        _vision_shapes(fields.section("vision_config"), config.width) if "vision_config" in fields else {}
    )
    return Release(
        family,
        config,
        KimiTensors(config, "language_model.", dtype, _ALWAYS_FLOAT32, pads_log_rate=True),
        stop_ids=(*fields.integers("eos_token_id", []), *text.integers("eos_token_id", [])),
        unused={
            prefix: tuple(
                Tensor(name, shape, dtype) for name, shape in vision.items() if name.startswith(prefix)
            )
            for prefix in ("vision_tower.", "mm_projector.")
        },
    )


def _vision_shapes(vision: Fields, text_width: int) -> dict[str, Shape]:
    width, hidden = vision.integer("vt_hidden_size", 1024), vision.integer("vt_intermediate_size", 4096)
    qkv, patch = vision.integer("qkv_hidden_size", width), vision.integer("patch_size", 14)
    grid = vision.integer("init_pos_emb_height", 64), vision.integer("init_pos_emb_width", 64)
    rows, *columns = vision.integers("merge_kernel_size", [2, 2], least=1) or [2]
    merged = width * rows * (columns[0] if columns else rows)
    block = {
        "norm0": (width,),
        "norm1": (width,),
        "wqkv": (3 * qkv, width),
        "wo": (width, qkv),
        "mlp.fc0": (hidden, width),
        "mlp.fc1": (width, hidden),
    }
    shapes: dict[str, Shape] = {
        "vision_tower.patch_embed.proj": (width, 3, patch, patch),
        "vision_tower.patch_embed.pos_emb": (*grid, width),
        "vision_tower.encoder.final_layernorm": (width,),
        "mm_projector.proj.0": (merged, merged),
        "mm_projector.proj.2": (text_width, merged),
        "mm_projector.post_norm": (text_width,),
    }
    for index in range(vision.integer("vt_num_hidden_layers", 27, least=0, most=MAX_LAYERS)):
        shapes |= {f"vision_tower.encoder.blocks.{index}.{name}": shape for name, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}
