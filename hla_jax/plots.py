"""Matplotlib figures of what `LLM.capture` returns. They need the `viz` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from hla_jax.display import new_figure
from hla_jax.errors import ConfigError, brief, is_integer

__all__ = ["attention", "memory_span", "routing", "selection"]
Labels = Sequence[str] | None
_MAX_HEADS, _MAX_LABELS, _MAX_COLUMNS = 32, 24, 128


def attention(
    weights: Float[np.ndarray, "tokens heads positions"],
    heads: Sequence[int] | None = None,
    labels: Labels = None,
) -> Any:
    """Draws each head's `attention_weights`. `labels` name the rows, for example with their tokens' text."""
    weights = _checked(weights, "attention_weights", "tokens heads positions")
    known = range(weights.shape[1])
    heads = known if heads is None else np.ravel(heads).tolist()
    if not 0 < len(heads) <= _MAX_HEADS or not all(is_integer(head) and head in known for head in heads):
        raise ConfigError(
            f"heads must list 1 to {_MAX_HEADS} of the {weights.shape[1]} heads, not {brief(heads)}"
        )
    columns = min(len(heads), 4)
    rows = -(-len(heads) // columns)
    figure = new_figure(3 * columns + 1, 2.6 * rows)
    for nth, head in enumerate(heads, 1):
        axes = figure.add_subplot(rows, columns, nth, title=f"Head {head}")
        image = _draw_by_position(axes, weights[:, head], labels, vmin=0, vmax=1, cmap="Blues")
    figure.colorbar(image, ax=figure.axes, label="Attention weight")
    return figure


def selection(ids: Int[np.ndarray, "tokens top_k"], labels: Labels = None) -> Any:
    """Draws the positions in each row of `index_ids`."""
    ids = _checked(ids, "index_ids", "tokens top_k", is_ids=True)
    rows, picks = np.nonzero(ids >= 0)
    figure = new_figure(8, 3)
    axes = figure.add_subplot(title="The positions that the indexer selected", xlabel="Position")
    axes.scatter(ids[rows, picks], rows, s=40, marker="|")
    axes.set(xlim=(-0.5, ids.max() + 0.5), ylim=(len(ids) - 0.5, -0.5))
    _label_rows(axes, len(ids), labels)
    return figure


def routing(ids: Int[np.ndarray, "tokens active"], labels: Labels = None) -> Any:
    """Draws each token's `expert_ids`, below the share of the tokens that each expert takes."""
    ids = _checked(ids, "expert_ids", "tokens active", is_ids=True)
    if ids.min() < 0:
        raise ConfigError("expert_ids has no negative ids; for index_ids, use plots.selection")
    figure = new_figure(8, 5)
    load, by_token = figure.subplots(2, sharex=True, height_ratios=[1, 3])
    load.bar(np.arange(ids.max() + 1), np.bincount(ids.ravel()) / len(ids))
    load.set(title="Routing", ylabel="Share of tokens")
    by_token.scatter(ids.ravel(), np.arange(len(ids)).repeat(ids.shape[1]), s=12, marker="s")
    by_token.set(xlabel="Expert", ylim=(len(ids) - 0.5, -0.5))
    by_token.locator_params(axis="x", integer=True)
    _label_rows(by_token, len(ids), labels)
    return figure


def memory_span(log_decay: Float[np.ndarray, "tokens heads key"]) -> Any:
    """Draws the tokens in which each channel of KDA's state halves, at its mean `log_decay`.

    This is an upper bound on what it remembers, since the delta rule also overwrites the state.
    """
    rates = -_checked(log_decay, "log_decay", "tokens heads key").mean(axis=0, dtype=np.float64)
    half_lives = np.log(2) / rates.clip(1e-12, 1e12)
    figure = new_figure(8, 3.5)
    axes = figure.add_subplot(title="KDA's memory span, by channel", xlabel="Head", yscale="log")
    axes.scatter(np.arange(len(rates)).repeat(rates.shape[1]), half_lives.ravel(), alpha=0.5)
    axes.set_ylabel("Half-life in tokens")
    axes.locator_params(axis="x", integer=True)
    return figure


def _checked(values: Any, point: str, axes: str, is_ids: bool = False) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != len(axes.split()) or not array.size or array.dtype.kind not in ("iu" if is_ids else "f"):
        shape, given = ", ".join(axes.split()), f"{array.dtype} {list(array.shape)}"
        raise ConfigError(f"this plot takes one layer's {point} [{shape}] from llm.capture, not {given}")
    return array


def _draw_by_position(axes: Any, values: np.ndarray, labels: Labels, **style: Any) -> Any:
    """Sums neighbouring positions of a long text, since resampling would hide a single large weight."""
    rows, positions = values.shape
    merged = np.add.reduceat(values, np.arange(0, positions, -(-positions // _MAX_COLUMNS)), axis=1)
    extent = -0.5, positions - 0.5, rows - 0.5, -0.5
    image = axes.imshow(merged, aspect="auto", interpolation="nearest", extent=extent, **style)
    axes.set_xlabel("Position")
    _label_rows(axes, rows, labels)
    return image


def _label_rows(axes: Any, rows: int, labels: Labels) -> None:
    if labels is not None and len(labels) != rows:
        raise ConfigError(f"there are {len(labels)} labels for {rows} rows")
    axes.set_ylabel("Token")
    if labels is not None:
        shown = range(0, rows, -(-rows // _MAX_LABELS))
        axes.set_yticks(shown, [str(labels[row]) for row in shown], parse_math=False)
