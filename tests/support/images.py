"""Images for tests."""

import io

import numpy as np
from PIL import Image


def noise(seed, height=30, width=44, channels=3):
    return np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)


def saved(image, form="PNG", **options):
    """The bytes of a file."""
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file := io.BytesIO(), form, **options
    )
    return file.getvalue()


def picture_of(llm, source):
    return llm.engine.prompts.picture(source, "the image")
