"""The vision tower and image preprocessing of GLM-5.3-Flash."""

import bisect
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from hla_jax.config import GatedProjectorConfig, MlpConfig, VisionConfig
from hla_jax.families import names
from hla_jax.families.fields import Fields
from hla_jax.families.layout import Piece, Shape, Wanted, reshaped
from hla_jax.families.settings import MAX_LAYERS, divisor
from hla_jax.prompts.pictures import ImageFormat, Picture, padded
from hla_jax.prompts.vocabulary import Marker
from pallas_kernels import Activation

_BEGIN, _IMAGE, _END = map(Marker, ("<|begin_of_image|>", "<|image|>", "<|end_of_image|>"))


def _patch_kernel(wanted: Wanted) -> Shape:
    return wanted.part.width, 3, wanted.part.patch_frames, wanted.part.patch, wanted.part.patch


def _merge_kernel(tower: str, wanted: Wanted) -> Iterator[Piece]:
    shape = (wanted.shape[0], wanted.part.width, wanted.part.merge, wanted.part.merge)
    tensor = wanted.tensor(tower + "downsample.weight", shape)
    yield Piece(tensor, view=lambda kernel: np.moveaxis(kernel, 1, 3))


def tower_rules(tower: str) -> names.Rules:
    """Rules for the vision tower, under this prefix."""
    block = tower + "blocks.{}."
    return {
        "vision.embedding.matrix": reshaped(tower + "patch_embed.proj.weight", _patch_kernel),
        "vision.embedding.bias": tower + "patch_embed.proj.bias",
        "vision.blocks.{}.attention_gain": block + "norm1.weight",
        "vision.blocks.{}.qkv": block + "attn.qkv.weight",
        "vision.blocks.{}.qkv_bias": block + "attn.qkv.bias",
        "vision.blocks.{}.query_gain": block + "attn.q_norm.weight",
        "vision.blocks.{}.key_gain": block + "attn.k_norm.weight",
        "vision.blocks.{}.output": block + "attn.proj.weight",
        "vision.blocks.{}.output_bias": block + "attn.proj.bias",
        "vision.blocks.{}.mlp_gain": block + "norm2.weight",
        **names.mlp("vision.blocks.{}.mlp", block + "mlp"),
        "vision.merger.gain": tower + "post_layernorm.weight",
        "vision.merger.projector.merge": functools.partial(_merge_kernel, tower),
        "vision.merger.projector.merge_bias": tower + "downsample.bias",
        "vision.merger.projector.mix": tower + "merger.proj.weight",
        "vision.merger.projector.gain": tower + "merger.post_projection_norm.weight",
        "vision.merger.projector.bias": tower + "merger.post_projection_norm.bias",
        **names.mlp("vision.merger.projector.mlp", tower + "merger"),
    }


def read_tower(vision: Fields, text_width: int) -> VisionConfig:
    vision.expect(hidden_act="silu", in_channels=3)
    vision.choice("out_hidden_size", text_width)
    (rope := vision.section("rope_parameters")).choice("rope_type", "axial", "default", default="axial")
    width, bias = vision.integer("hidden_size"), vision.flag("attention_bias", True)
    heads = divisor(vision, "num_heads", width)
    if width // heads % 4:
        vision.refuse("num_heads", "a head's width must be a multiple of 4")
    activation = Activation(limit=vision.number("swiglu_limit", 10.0))
    return VisionConfig(
        width=width,
        layers=vision.integer("depth", least=0, most=MAX_LAYERS),
        heads=heads,
        head_width=width // heads,
        eps=vision.number("rms_norm_eps", 1e-5),
        patch=vision.integer("patch_size", 14, most=256),
        merge=vision.integer("spatial_merge_size", 2, most=64),
        mlp=MlpConfig(vision.integer("intermediate_size"), activation, bias),
        projector=GatedProjectorConfig(MlpConfig(vision.integer("projection_intermediate_size"), activation)),
        rotary_base=rope.number("rope_theta", vision.number("rope_theta", 10000.0)),
        patch_frames=vision.integer("temporal_patch_size", 2, most=64),
        patch_bias=True,
        attention_bias=bias,
        head_norm=True,
    )


@dataclass(frozen=True, kw_only=True)
class GlmImages(ImageFormat):
    min_tokens: int
    max_tokens: int

    def fit(self, image: Image.Image, frames: int) -> np.ndarray:
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        width, height = image.size
        rows, columns = self._canvas(height, width)
        scale = min(rows / height, columns / width)
        if height * width >= self.min_tokens * self.token_side**2:
            scale = min(scale, 1.0)
        size = max(1, min(columns, int(width * scale))), max(1, min(rows, int(height * scale)))
        return padded(np.asarray(image.convert("RGB").resize(size, Image.Resampling.BICUBIC)), rows, columns)

    def _canvas(self, height: int, width: int) -> tuple[int, int]:
        """Returns the padded height and width, in multiples of a token's side, within the token limits."""
        least, most = (tokens * self.token_side**2 for tokens in (self.min_tokens, self.max_tokens))
        canvas = self.whole_tokens(height), self.whole_tokens(width)
        if math.prod(canvas) < least:
            scale = math.sqrt(least / (height * width))
            canvas = self.whole_tokens(math.ceil(height * scale)), self.whole_tokens(math.ceil(width * scale))
        if math.prod(canvas) <= most:
            return canvas

        def canvas_for(rows: int) -> tuple[int, int]:
            return self.whole_tokens(rows), self.whole_tokens(max(1, width * rows // height))

        tallest = bisect.bisect_right(
            range(1, height + 1), most, key=lambda rows: math.prod(canvas_for(rows))
        )
        return canvas_for(tallest) if tallest else (self.token_side, self.token_side)

    def pieces(self, picture: Picture) -> list[str]:
        return [_BEGIN, _IMAGE, _END]

    @property
    def max_patches(self) -> int:
        return self.max_tokens * self.vision.merge**2


def read_images(top: Fields, vision: VisionConfig, settings: Fields) -> GlmImages:
    """Reads the image processor's config. The defaults are those of `transformers`."""
    settings.expect(patch_size=vision.patch, merge_size=vision.merge, temporal_patch_size=vision.patch_frames)
    settings.expect(do_resize=True, do_rescale=True, do_normalize=True, do_convert_rgb=True)
    settings.expect(patch_expand_factor=1, resample=int(Image.Resampling.BICUBIC))
    if not math.isclose(settings.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
        settings.refuse("rescale_factor", "hla-jax implements only 1/255")
    return GlmImages(
        vision=vision,
        placeholder=_IMAGE,
        placeholder_id=top.integer("image_token_id", 154854, least=0),
        spellings=(_BEGIN + _IMAGE + _END, _IMAGE),
        mean=settings.colour("image_mean", (0.48145466, 0.4578275, 0.40821073)),
        deviation=settings.colour("image_std", (0.26862954, 0.26130258, 0.27577711), positive=True),
        min_tokens=settings.integer("min_image_tokens", 16, least=0, most=2**16),
        max_tokens=settings.integer("max_image_tokens", 8000),
    )
