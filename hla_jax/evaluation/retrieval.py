"""Facts to hide in a text, and the questions that ask for them."""

import random
import string

NEEDLE, QUESTION, ANSWER_START = "The pass key is {}.", "What is the pass key?", "The pass key is"


def pass_key(rng: random.Random) -> str:
    return str(rng.randrange(10_000, 100_000))


def pairs(rng: random.Random, count: int, letters: str = string.ascii_lowercase) -> dict[str, str]:
    """Draws three-letter keys with three-digit values, to be written as `key=value`."""
    size = len(letters)
    codes = rng.sample(range(size**3), count)
    keys = ("".join(letters[code // size**place % size] for place in range(3)) for code in codes)
    return {key: f"{rng.randrange(1000):03}" for key in keys}
