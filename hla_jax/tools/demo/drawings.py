"""Pictures of one coloured shape."""

import math
import random
from typing import NamedTuple

from PIL import Image, ImageDraw

COLOURS = {
    "red": (230, 20, 20),
    "green": (20, 170, 30),
    "blue": (20, 40, 235),
    "yellow": (245, 230, 20),
    "purple": (140, 20, 160),
    "orange": (250, 145, 10),
}
SHAPES = ("circle", "square", "triangle", "cross")


class Drawing(NamedTuple):
    image: Image.Image
    colour: str
    shape: str


def draw(rng: random.Random, side: int = 128) -> Drawing:
    """Draws a random shape in an image whose longer side is `side` pixels."""
    colour, shape = rng.choice(list(COLOURS)), rng.choice(SHAPES)
    short = round(side * rng.choice([1, 1, rng.uniform(0.6, 1)]))
    width, height = rng.sample([side, short], 2)
    grey = rng.choice([255, 255, 255, rng.randint(200, 255), rng.randint(190, 240), rng.randint(0, 40)])
    image = Image.new("RGB", (width, height), _jitter(rng, (grey,) * 3, rng.choice([0, 10])))
    radius = short * rng.uniform(0.2, 0.47)
    x, y = (rng.uniform(radius, size - radius) for size in image.size)
    pen, fill = ImageDraw.Draw(image), _jitter(rng, COLOURS[colour], 25 + 25 * (colour in ("green", "blue")))
    if shape == "circle":
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill)
    else:
        pen.polygon([(x + radius * across, y + radius * down) for across, down in _corners(rng, shape)], fill)
    return Drawing(image, colour, shape)


def _jitter(rng: random.Random, colour: tuple[int, ...], by: int) -> tuple[int, ...]:
    return tuple(min(255, max(0, part + rng.randint(-by, by))) for part in colour)


def _corners(rng: random.Random, shape: str) -> list[tuple[float, float]]:
    """Returns the upright shape's vertices, with coordinates from -1 to 1."""
    if shape == "square":
        return [(-1, -1), (1, -1), (1, 1), (-1, 1)]
    if shape == "triangle":
        half = rng.uniform(math.sqrt(3) / 2 - 0.1, 1)
        return [(0, -half), (1, half), (-1, half)]
    arm = rng.uniform(0.2, 0.4)
    quarter = [complex(arm, -arm), complex(1, -arm), complex(1, arm)]
    return [(turned.real, turned.imag) for turn in range(4) for turned in (p * 1j**turn for p in quarter)]
