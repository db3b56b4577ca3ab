"""Decodes images from files, bytes, data URLs and arrays into upright 8-bit pixels."""

import base64
import contextlib
import io
import os
import re
import urllib.parse
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from hla_jax.errors import PromptError, brief
from hla_jax.files import expanded

MAX_PIXELS = 80_000_000
# Other formats are rare, and some of them make Pillow start another program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_TOO_LARGE = Image.DecompressionBombError, Image.DecompressionBombWarning


def is_clip(source: Any) -> bool:
    return isinstance(source, list | tuple) or getattr(source, "ndim", None) == 4


def read_image(source: Any, where: str) -> Image.Image:
    """Reads a path, bytes, an open file, a data URL, a PIL image or an array. Errors name it as `where`."""
    with _checked(source, where) as (image, where):
        return _eight_bit(_upright(image), image.format, where)


def pixel_count(source: Any, where: str) -> int:
    """Counts an image's pixels from its header alone."""
    with _checked(source, where) as (image, _):
        return image.width * image.height


@contextlib.contextmanager
def _checked(source: Any, where: str) -> Iterator[tuple[Image.Image, str]]:
    """Yields the opened image and its name for errors. Any failure to read it becomes a `PromptError`."""
    if isinstance(source, str | os.PathLike) and not str(source).lower().startswith("data:"):
        where = f"{where}, {brief(os.fspath(source))},"
    try:
        # Pillow warns about damaged metadata.
        with warnings.catch_warnings(action="ignore"), _opened(source, where) as image:
            _require_size(image.size, where)
            yield image, where
    except PromptError:
        raise
    except _TOO_LARGE as cause:
        pixels = int(size[1]) if (size := re.search(r"\((\d+) pixels\)", str(cause))) else 0
        raise PromptError(f"{where} has {pixels:,} pixels, past the limit of {MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        formats = ", ".join(FORMATS)
        raise PromptError(f"{where} is not an image, or is cut short; the formats are {formats}") from None
    except Exception as cause:  # each of Pillow's decoders has errors of its own
        if isinstance(cause, OSError) and cause.strerror:
            raise PromptError(f"{where} cannot be read: {cause.strerror}") from None
        raise PromptError(f"{where} is damaged or cut short: {str(cause) or 'it has no data'}") from None


@contextlib.contextmanager
def _opened(source: Any, where: str) -> Iterator[Image.Image]:
    """Opens an image without decoding its pixels."""
    if isinstance(source, Image.Image):
        yield source
    elif hasattr(source, "__array__"):
        yield _from_array(np.asarray(source), where)
    else:
        Image.init()
        formats = [name for name in FORMATS if name in Image.OPEN]
        with Image.open(_file(source, where), formats=formats) as image:
            yield image


def data_url_bytes(url: str, where: str) -> bytes:
    """Returns the bytes of a data URL."""
    try:
        return base64.b64decode(urllib.parse.unquote(url.partition(",")[2]) + "==")
    except ValueError:
        raise PromptError(f"{where} is a data URL, but not in base64") from None


def _file(source: Any, where: str) -> Any:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str) and (scheme := re.match(r"(?i)(data):|(\w\w+)://", source)):
        if scheme[1]:
            return io.BytesIO(data_url_bytes(source, where))
        if scheme[2].lower() != "file":
            raise PromptError(f"{where} is a URL, and hla-jax fetches none; give its bytes or a data URL")
        source = urllib.parse.unquote(urllib.parse.urlsplit(source).path)
    if isinstance(source, str | os.PathLike):
        return expanded(source)
    if not hasattr(source, "read"):
        raise PromptError(f"{where} must be a path, bytes, a PIL image or a uint8 array, not {brief(source)}")
    return source


def _from_array(pixels: np.ndarray, where: str) -> Image.Image:
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3) or not 1 <= (*pixels.shape, 1)[2] <= 4:
        raise PromptError(
            f"{where} must be uint8 [height, width] or [height, width, 1 to 4 channels], "
            f"not {pixels.dtype} {list(pixels.shape)}"
        )
    _require_size((pixels.shape[1], pixels.shape[0]), where)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _require_size(size: tuple[int, int], where: str) -> None:
    width, height = size
    if not 0 < width * height <= MAX_PIXELS:
        problem = f"past the limit of {MAX_PIXELS:,}" if width * height else "so it is empty"
        raise PromptError(f"{where} has {width} x {height} pixels, {problem}")


def _upright(image: Image.Image) -> Image.Image:
    """Returns a decoded copy, rotated as its EXIF data says."""
    image.load()
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # damaged EXIF data, which viewers also ignore
        return image.copy()


def _eight_bit(image: Image.Image, form: str | None, where: str) -> Image.Image:
    """Converts to 8 bits. Keeps the mode if possible, since reference code resizes before it converts."""
    key = image.info.get("transparency")
    if image.mode == "F":
        raise PromptError(
            f"{where} has floating-point pixels, whose range is unknown; convert it to 8 or 16 bits"
        )
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65535:
            raise PromptError(f"{where} has values beyond 16 bits; convert it to 8 or 16 bits")
        # Mode I has no range of its own: it holds 16-bit PGM files, and whatever was converted to it.
        is_wide = image.mode != "I" or form == "PPM" or values.max() > 255
        grey = (values >> 8 * is_wide).astype(np.uint8)
        return Image.fromarray(grey if key is None else np.dstack([grey, np.uint8(255) * (values != key)]))
    has_key_colour = key is not None and image.mode != "P"  # which a resize would smear
    if image.mode in ("RGBa", "La") or has_key_colour:
        return image.convert("LA" if image.mode == "La" else "RGBA")
    return image
