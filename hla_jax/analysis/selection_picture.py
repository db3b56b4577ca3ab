"""Draws the tokens that DSA's indexer selected in a long text, without a plotting library."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from PIL import Image, ImageDraw, ImageFont

from hla_jax.engine.tracing import TraceRequest
from hla_jax.llm import LLM

_LEFT, _BAR, _GAP, _CELL, _ROW, _TOP = 50, 560, 30, 18, 30, 66
_PICKED, _NEEDLE, _TEXT = "#1f5fbf", "#ffd27f", "#eeeeee"


class _Selecting(TraceRequest):
    recorded = frozenset(["index_ids"])

    def first_wanted(self) -> int:
        return len(self.tokens) - 1


def selections(llm: LLM, ids: list[int], count: int) -> Int[np.ndarray, "count top_k"]:
    """Returns the last indexer's selections for the last `count` tokens, in far less memory than a trace."""
    (request,) = llm.engine.run([_Selecting(llm.engine.prompts.read(ids), llm.model.config)])
    return next(reversed(request.arrays.values()))[-count:]


def draw_selection(
    rows: Sequence[tuple[str, np.ndarray]], tokens: int, needle: range, spelling: Sequence[str]
) -> Image.Image:
    """Draws a row for each generated token, with the positions that were selected for it."""
    zoom, font = _LEFT + _BAR + _GAP, ImageFont.load_default(14)
    image = Image.new("RGB", (zoom + _CELL * len(needle) + 20, _TOP + _ROW * len(rows) + 10), "white")
    pen = ImageDraw.Draw(image)
    title = "In blue: the tokens that the indexer selected, to write each token of the answer"
    pen.text((10, 8), title, "black", font)
    pen.text((_LEFT, 42), f"All {tokens:,} tokens", "black", font)
    pen.text((zoom, 42), "The hidden sentence", "black", font)

    def x_of(position: int) -> float:
        return _LEFT + _BAR * min(position / tokens, 1)

    for nth, (written, picks) in enumerate(rows):
        top, bottom = _TOP + nth * _ROW, _TOP + (nth + 1) * _ROW - 6
        pen.text((20, top + 4), written, "black", font)
        pen.rectangle((_LEFT, top, _LEFT + _BAR, bottom), _TEXT)
        pen.rectangle((x_of(needle.start) - 4, top, x_of(needle.stop) + 4, bottom), _NEEDLE)
        for position in picks[picks >= 0]:
            pen.line((x_of(position), top, x_of(position), bottom), _PICKED)
        for column, (position, letter) in enumerate(zip(needle, spelling, strict=True)):
            left, picked = zoom + column * _CELL, position in picks
            pen.rectangle((left, top, left + _CELL - 2, bottom), _PICKED if picked else _NEEDLE)
            pen.text((left + 4, top + 4), letter, "white" if picked else "black", font)
    return image
