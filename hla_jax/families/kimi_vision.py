"""The vision tower and image preprocessing of Kimi K3 and K3.1 Pro."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from hla_jax.config import GeluMlpConfig, GeluProjectorConfig, VisionConfig
from hla_jax.families.fields import Fields
from hla_jax.families.layout import reshaped
from hla_jax.families.names import Rules
from hla_jax.families.settings import MAX_LAYERS, divisor
from hla_jax.prompts import kimi_chat
from hla_jax.prompts.pictures import ImageFormat, Picture, padded

_BLOCK = "vision_tower.encoder.blocks.{}."
NAMES: Rules = {
    "vision.embedding.matrix": reshaped(
        "vision_tower.patch_embed.proj.weight",
        lambda wanted: (wanted.part.width, 3, *[wanted.part.patch] * 2),
    ),
    "vision.embedding.positions": "vision_tower.patch_embed.pos_emb.weight",
    "vision.blocks.{}.attention_gain": _BLOCK + "norm0.weight",
    "vision.blocks.{}.qkv": _BLOCK + "wqkv.weight",
    "vision.blocks.{}.output": _BLOCK + "wo.weight",
    "vision.blocks.{}.mlp_gain": _BLOCK + "norm1.weight",
    "vision.blocks.{}.mlp.up": _BLOCK + "mlp.fc0.weight",
    "vision.blocks.{}.mlp.down": _BLOCK + "mlp.fc1.weight",
    "vision.merger.gain": "vision_tower.encoder.final_layernorm.weight",
    "vision.merger.projector.up": "mm_projector.proj.0.weight",
    "vision.merger.projector.down": "mm_projector.proj.2.weight",
    "vision.merger.projector.gain": "mm_projector.post_norm.weight",
    "vision.merger.projector.rotation": "mm_projector.rot_proj.weight",
}


def read_tower(vision: Fields, text_width: int) -> VisionConfig:
    width = vision.integer("vt_hidden_size", 1024)
    vision.expect(norm_type="rmsnorm", mlp_type="mlp2", activation_func="gelu_pytorch_tanh")
    vision.expect(attn_bias=False, linear_bias=False, patch_embed_proj_bias=False)
    vision.expect(pos_emb_type="divided_fixed", pos_emb_interpolation_mode="bilinear", merge_type="sd2_tpool")
    vision.expect(mm_projector_type="patchmergerv2", projector_hidden_act="gelu")
    vision.expect(mm_hidden_size=width, text_hidden_size=text_width)
    if width % 2:
        vision.refuse("vt_hidden_size", "it must be even")
    attended = vision.integer("qkv_hidden_size", width)
    heads = divisor(vision, "vt_num_attention_heads", attended, 12)
    if attended // heads % 4:
        vision.refuse("vt_num_attention_heads", "a head's width must be a multiple of 4")
    if len(sides := set(vision.integers("merge_kernel_size", 2, least=1, most=64))) != 1:
        vision.refuse("merge_kernel_size", "its sides must be equal")
    return VisionConfig(
        width=width,
        layers=vision.integer("vt_num_hidden_layers", 27, least=0, most=MAX_LAYERS),
        heads=heads,
        head_width=attended // heads,
        eps=2**-23,  # the default of PyTorch's RMSNorm
        patch=vision.integer("patch_size", 14, most=256),
        merge=sides.pop(),
        mlp=GeluMlpConfig(vision.integer("vt_intermediate_size", 4096)),
        projector=GeluProjectorConfig(vision.number("projector_ln_eps", 1e-5)),
        interleaved_rotary=True,
        position_grid=(vision.integer("init_pos_emb_height", 64), vision.integer("init_pos_emb_width", 64)),
        clip_frames=vision.integer("init_pos_emb_time", 4, most=64),
    )


@dataclass(frozen=True, kw_only=True)
class KimiImages(ImageFormat):
    patch_limit: int
    frame_patch_limit: int
    side_limit: int  # in patches
    square: int
    shades: tuple[int, int]  # of the chessboard behind transparent pixels, top left first

    def fit(self, image: Image.Image, frames: int) -> np.ndarray:
        patch, longest = self.vision.patch, self.side_limit * self.vision.patch
        limit = self.patch_limit if frames == 1 else self.frame_patch_limit
        patches = math.prod(max(1, side // patch) for side in image.size)
        scale = min(1.0, math.sqrt(limit / patches), longest / max(image.size))
        width, height = (min(longest, max(1, int(side * scale))) for side in image.size)
        pixels = self._opaque(image.resize((width, height), Image.Resampling.BICUBIC))
        return padded(pixels, self.whole_tokens(height), self.whole_tokens(width))

    def _opaque(self, image: Image.Image) -> np.ndarray:
        if not image.has_transparency_data:
            return np.asarray(image.convert("RGB"))
        pixels = np.asarray(image.convert("RGBA"))
        rows, columns = (np.arange(side) // self.square % 2 == 1 for side in pixels.shape[:2])
        light, dark = map(np.uint8, self.shades)
        board = np.where(rows[:, None] ^ columns, dark, light)
        alpha = pixels[..., 3:].astype(np.float32) / 255
        return (alpha * pixels[..., :3] + (1 - alpha) * board[..., None]).astype(np.uint8)

    def pieces(self, picture: Picture) -> list[str]:
        return kimi_chat.image_pieces(picture)

    @property
    def max_patches(self) -> int:
        # Sides round down when patches are counted against the limit, and up when they are cut.
        limit = max(self.patch_limit, self.vision.clip_frames * self.frame_patch_limit)
        margins = 2 * self.vision.merge * (min(limit, self.side_limit) + self.vision.merge)
        return limit + self.vision.clip_frames * margins


def read_images(top: Fields, vision: VisionConfig, processor: Fields) -> KimiImages:
    """Reads the image processor's config. The defaults are those of K3's release."""
    settings = processor.section("media_proc_cfg")
    settings.expect(patch_size=vision.patch, merge_kernel_size=vision.merge, fixed_output_tokens=None)
    settings.expect(transparent_bg_fill_stage="after_resize")
    board = settings.section("transparent_bg_config")
    board.expect(pattern="chessboard", chessboard_square_on_top_left=True)
    light = board.integer("chessboard_white_value", 255, least=0, most=255)
    dark = board.integer("chessboard_gray_value", 180, least=0, most=255)
    return KimiImages(
        vision=vision,
        placeholder=kimi_chat.IMAGE,
        placeholder_id=top.integer("media_placeholder_token_id", 163605, least=0),
        spellings=top.texts("image_placeholder", "<|kimi_image_placeholder|>"),
        mean=settings.colour("image_mean", (0.5, 0.5, 0.5)),
        deviation=settings.colour("image_std", (0.5, 0.5, 0.5), positive=True),
        patch_limit=settings.integer("in_patch_limit", 65536),
        frame_patch_limit=settings.integer("in_patch_limit_each_frame", 16384),
        side_limit=settings.integer("patch_limit_on_one_side", 512),
        square=board.integer("chessboard_square_size", 8),
        shades=(light, dark),
    )
