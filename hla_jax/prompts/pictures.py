"""Images and clips, prepared for a model's vision tower."""

import abc
import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from hla_jax.config import VisionConfig
from hla_jax.errors import PromptError
from hla_jax.prompts.image_files import is_clip, read_image


@dataclass(frozen=True, eq=False)
class Outline:
    """The metadata of an image or a clip that a prompt's text needs."""

    size: tuple[int, int]  # original width and height, after EXIF rotation
    frames: int


@dataclass(frozen=True, eq=False, repr=False)
class Picture(Outline):
    pixels: UInt8[np.ndarray, "frames height width 3"]  # resized and padded
    format: "ImageFormat"

    @property
    def grid(self) -> tuple[int, int, int]:
        """Frames, rows and columns of patches."""
        patch = self.format.vision.patch
        return self.frames, self.pixels.shape[1] // patch, self.pixels.shape[2] // patch

    @property
    def tokens(self) -> int:
        return self.grid[1] * self.grid[2] // self.format.vision.merge**2

    @functools.cached_property
    def digest(self) -> bytes:
        content = hashlib.sha256(repr(self.pixels.shape).encode())
        content.update(self.pixels.data)
        return content.digest()

    def patches(self) -> Float[np.ndarray, "patches values"]:
        """Returns normalised patches in the tower's order. Values go by channel, frame copy, row, column."""
        vision, (frames, rows, columns) = self.format.vision, self.grid
        side, patch = vision.merge, vision.patch
        cut = self.pixels.reshape(frames, rows // side, side, patch, columns // side, side, patch, 3)
        by_patch = cut.transpose(0, 1, 4, 2, 5, 7, 3, 6).reshape(-1, 3, 1, patch * patch)
        mean = np.array(self.format.mean, np.float32)[:, None, None]
        deviation = np.array(self.format.deviation, np.float32)[:, None, None]
        values = (by_patch / np.float32(255) - mean) / deviation
        return np.repeat(values, vision.patch_frames, axis=2).reshape(len(values), -1)


@dataclass(frozen=True, kw_only=True)
class ImageFormat(abc.ABC):
    """How a family sizes its images, and writes them in a prompt."""

    vision: VisionConfig
    placeholder: str
    placeholder_id: int  # repeated once for each of an image's features
    spellings: Sequence[str]  # the strings that stand for an image in a text prompt
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @abc.abstractmethod
    def fit(self, image: Image.Image, frames: int) -> UInt8[np.ndarray, "height width 3"]:
        """Resizes and pads one frame to opaque RGB, with sides that are multiples of `token_side`."""

    @abc.abstractmethod
    def pieces(self, picture: Picture) -> list[str]:
        """Returns an image's text and markers in a prompt, with one placeholder among them."""

    @property
    @abc.abstractmethod
    def max_patches(self) -> int:
        """An upper bound on the patches of any picture."""

    @property
    def token_side(self) -> int:
        return self.vision.patch * self.vision.merge

    def whole_tokens(self, pixels: int) -> int:
        return -(-pixels // self.token_side) * self.token_side

    def prepare(self, source: Any, where: str) -> Picture:
        if isinstance(source, Picture) and source.format == self:
            return source
        count, most = len(source) if is_clip(source) else 1, self.vision.clip_frames
        if count > most:
            takes = f"clips of at most {most} frames; cut it into several" if most > 1 else "no clips"
            raise PromptError(f"{where} is a clip of {count} frames, and this model takes {takes}")
        fitted = ((frame.size, self.fit(frame, count)) for frame in _frames(source, where))
        sizes, pixels = zip(*fitted, strict=True)
        return Picture(sizes[0], count, np.stack(pixels), self)


def outline(source: Any, where: str) -> Outline:
    sizes = [frame.size for frame in _frames(source, where)]
    return Outline(sizes[0], len(sizes))


def padded(
    pixels: UInt8[np.ndarray, "rows columns 3"], height: int, width: int
) -> UInt8[np.ndarray, "height width 3"]:
    """Pads with black, below and on the right."""
    return np.pad(pixels, [(0, height - pixels.shape[0]), (0, width - pixels.shape[1]), (0, 0)])


def _frames(source: Any, where: str) -> Iterator[Image.Image]:
    if not is_clip(source):
        yield read_image(source, where)
        return
    if not len(source):
        raise PromptError(f"{where} is a clip without frames")
    size = None
    for index, each in enumerate(source):
        frame = read_image(each, f"{where}[{index}]")
        if frame.size != (size := size or frame.size):
            raise PromptError(f"the frames of {where} differ in size: {size} and {frame.size}")
        yield frame
