"""Images as people have them give the right pixels, and what is no image is refused by name."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

import hla_jax
from hla_jax.prompts.image_files import MAX_PIXELS

from support.checkpoints import load_small
from support.family_cases import committed
from support.images import noise, picture_of, saved

RGB, GREY = noise(0), noise(1)[..., 0]
AS_RGB = np.dstack(3 * [GREY])
COLOURS = noise(2, 1, 16)[0]
INDICES = GREY % 16
BOARD = np.where((np.arange(30)[:, None] // 8 + np.arange(44) // 8) % 2, 180, 255).astype(np.uint8)[..., None]


@pytest.fixture(scope="module")
def glm():
    return load_small(committed("glm")[0])


def paletted(indices=INDICES):
    image = Image.fromarray(indices)
    image.putpalette(COLOURS.tobytes())
    return image


def tagged(pixels, orientation, form="PNG", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(pixels, form, exif=exif, **options)


def assert_same_pixels(llm, source, pixels):
    ours, expected = picture_of(llm, source), picture_of(llm, pixels)
    assert ours.size == expected.size == (pixels.shape[1], pixels.shape[0])
    np.testing.assert_array_equal(ours.pixels, expected.pixels)


OPAQUE = {
    "PNG": (lambda: saved(RGB), RGB),
    "WebP": (lambda: saved(RGB, "WEBP", lossless=True), RGB),
    "BMP": (lambda: saved(RGB, "BMP"), RGB),
    "grey": (lambda: saved(GREY), AS_RGB),
    "grey array": (lambda: GREY[..., None], AS_RGB),
    "1-bit": (lambda: saved(GREY > 99), 255 * (AS_RGB > 99).astype(np.uint8)),
    "palette": (lambda: saved(paletted()), COLOURS[INDICES]),
    "GIF": (
        lambda: saved(paletted(), "GIF", save_all=True, append_images=[paletted(15 - INDICES)]),
        COLOURS[INDICES],
    ),
    "CMYK": (
        lambda: saved(Image.frombytes("CMYK", (44, 30), np.dstack([255 - RGB, 0 * GREY]).tobytes()), "TIFF"),
        RGB,
    ),
    "16-bit PNG": (lambda: saved(GREY * np.uint16(257)), AS_RGB),
    "16-bit TIFF, big-endian": (lambda: saved((GREY * np.uint16(256) + 9).astype(">u2"), "TIFF"), AS_RGB),
    "16-bit PGM": (lambda: b"P5 44 30 65535\n" + (GREY * np.uint16(257)).astype(">u2").tobytes(), AS_RGB),
    "8 bits in mode I": (lambda: Image.fromarray(GREY).convert("I"), AS_RGB),
    "mirrored": (lambda: tagged(RGB[:, ::-1], 2), RGB),
    "upside down": (lambda: tagged(RGB[::-1, ::-1], 3, "WEBP", lossless=True), RGB),
    "turned left": (lambda: tagged(np.rot90(RGB), 6), RGB),
    "turned right, TIFF": (lambda: tagged(np.rot90(RGB, -1), 8, "TIFF"), RGB),
    "turned, already open": (lambda: Image.open(io.BytesIO(tagged(np.rot90(RGB), 6))), RGB),
    "damaged EXIF": (lambda: saved(RGB, exif=b"Exif\0\0MM\0*junk"), RGB),
    "data URL": (lambda: "data:image/png;base64," + base64.b64encode(saved(RGB)).decode(), RGB),
    "open file": (lambda: io.BytesIO(saved(RGB)), RGB),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_opaque_images(demo, glm, name):
    make, pixels = OPAQUE[name]
    np.testing.assert_array_equal(picture_of(demo, make()).pixels[0, :30, :44], pixels)
    assert_same_pixels(glm, make(), pixels)


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "L"])
def test_a_turned_jpeg(demo, mode):
    smooth = Image.fromarray(noise(3, 2, 3)).resize((44, 30), Image.Resampling.BICUBIC).convert(mode)
    picture = picture_of(
        demo, tagged(smooth.transpose(Image.Transpose.ROTATE_90), 6, "JPEG", quality=98, subsampling=0)
    )
    assert np.abs(picture.pixels[0, :30, :44] - np.asarray(smooth.convert("RGB")).astype(int)).max() <= 6


def test_paths_as_people_type_them(demo, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (path := tmp_path / "a photo.JPG").write_bytes(saved(RGB))  # the content decides, not the name
    for source in (path, str(path), "~/a photo.JPG", path.as_uri()):
        assert_same_pixels(demo, source, RGB)


HIDDEN = (INDICES == 3)[..., None]
ALPHA = np.where(HIDDEN, 0, 255).astype(np.uint8)
TRANSPARENT = {
    "RGBA": (lambda: saved(np.dstack([RGB, ALPHA])), RGB),
    "WebP": (lambda: saved(np.dstack([RGB, ALPHA]), "WEBP", lossless=True), RGB),
    "grey": (lambda: saved(np.dstack([GREY, ALPHA])), AS_RGB),
    "palette": (lambda: saved(paletted(), transparency=3), COLOURS[INDICES]),
    "GIF": (lambda: saved(paletted(), "GIF", transparency=3), COLOURS[INDICES]),
    "key colour": (
        lambda: saved(COLOURS[INDICES], transparency=tuple(COLOURS[3].tolist())),
        COLOURS[INDICES],
    ),
    "16-bit key": (lambda: saved(INDICES * np.uint16(257), transparency=3 * 257), np.dstack(3 * [INDICES])),
}


@pytest.mark.parametrize("name", TRANSPARENT)
def test_transparency_shows_kimis_chessboard_and_glms_white(demo, glm, name):
    make, pixels = TRANSPARENT[name]
    np.testing.assert_array_equal(
        picture_of(demo, make()).pixels[0, :30, :44], np.where(HIDDEN, BOARD, pixels)
    )
    assert_same_pixels(glm, make(), np.where(HIDDEN, np.uint8(255), pixels))


@pytest.mark.parametrize(
    ("height", "width", "grid"), [(1, 1, (1, 2, 2)), (1, 90_000, (1, 2, 32)), (70_000, 2, (1, 32, 2))]
)
def test_tiny_and_thin_images(demo, glm, height, width, grid):
    image = np.full((height, width, 3), 77, np.uint8)
    picture = picture_of(demo, image)
    assert picture.grid == grid
    assert picture.pixels[0, 0, 0].tolist() == [77] * 3
    assert picture.pixels[0, -1, -1].tolist() == [0] * 3
    for llm in (demo, glm):
        assert np.isfinite(llm.image_features(image)).all()


def test_no_picture_has_more_patches_than_warm_up_expects(demo, glm):
    rng = np.random.default_rng(0)
    for height, width, frames in zip(
        *np.exp(rng.uniform(0, 7, (2, 150))).astype(int), rng.integers(1, 5, 150), strict=True
    ):
        frame = np.zeros((height, width, 3), np.uint8)
        for picture in (picture_of(demo, [frame] * frames), picture_of(glm, frame)):
            assert np.prod(picture.grid) <= picture.format.max_patches


def test_the_callers_image_is_left_as_it_was(demo):
    image = Image.open(io.BytesIO(tagged(np.rot90(RGB), 6)))
    picture_of(demo, image)
    assert (image.size, image.getexif()[0x0112]) == ((30, 44), 6)
    np.testing.assert_array_equal(image, np.rot90(RGB))


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
def test_a_cut_file(demo, tmp_path, form, share):
    whole = saved(RGB, form)
    (path := tmp_path / "cut").write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(hla_jax.PromptError, match=r"images\[0\], .*/cut.* cut short"):
        demo.logits("a", [path])


def claiming(width, height):
    """A PNG whose header has this size."""
    data, header = saved(RGB), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
def test_too_many_pixels_are_refused_before_decoding(demo, monkeypatch, side):
    source = claiming(side, side)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("decoded"))
    with pytest.raises(hla_jax.PromptError, match=f"past the limit of {MAX_PIXELS:,}"):
        demo.logits("a", [source])


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        (b"", "not an image"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        ("no-such-file.png", "no-such-file.png.*No such file"),
        (".", "Is a directory"),
        ("http://localhost/cat.png", "fetches none"),
        ("data:image/png;base64,A", "base64"),
        ("data:image/png;base64,é", "base64"),
        (5, "must be a path"),
        (RGB / 255, "uint8.*float64"),
        (RGB.transpose(2, 0, 1), r"\[3, 30, 44\]"),
        (RGB[:0], "empty"),
        (np.broadcast_to(np.uint8(0), (10**5, 10**5, 3)), "past the limit"),
        (Image.new("F", (4, 4)), "floating-point"),
        (Image.new("I", (4, 4), 70_000), "beyond 16 bits"),
        ([], "without frames"),
        ([RGB] * 5, "at most 4 frames"),
        ([RGB, RGB[1:]], "differ in size"),
        ([RGB, b"x"], r"images\[0\]\[1\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_refused_with_the_cause(demo, source, phrase):
    with pytest.raises(hla_jax.PromptError, match=phrase):
        demo.generate("a", images=[source])
