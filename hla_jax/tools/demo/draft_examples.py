"""What the draft learns from: the demo model's own replies to generated prompts, and its hidden states."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hla_jax.engine.capturing import capture
from hla_jax.layers.block_draft import BlockDraftConfig
from hla_jax.llm import LLM
from hla_jax.tools.demo.examples import Examples
from hla_jax.tools.demo.recipe import Stage

_BLOCKS, _LONGEST_REPLY = 8, 72
_USES = 12  # how often a text is learnt from, on average, since making one costs more than that
_TEXTS_AT_ONCE = 256
_FIRST_ANCHOR_WEIGHT = 4  # a reply's first token is always an anchor in the engine, and any other only may be


class Blocks(NamedTuple):
    """Texts, each with some blocks to draft. Row `j` of a block is at its anchor's position plus `j`."""

    taps: Float[np.ndarray, "texts taps tokens width"]
    positions: Int[np.ndarray, "texts blocks rows"]
    ids: Int[np.ndarray, "texts blocks rows"]
    final_hidden: Float[np.ndarray, "texts blocks rows width"]
    origins: Int[np.ndarray, "texts blocks rows"]
    """The position from which the row's next token is copied, or a negative number."""
    in_reply: Bool[np.ndarray, "texts blocks rows"]
    """Whether the row predicts a token of the anchor's reply."""


class Reply(NamedTuple):
    """A text that ends in a reply, padded to the stage's length."""

    ids: Int[np.ndarray, " tokens"]
    values: Float[np.ndarray, "points tokens width"]  # the taps, and then the head's input
    origins: Int[np.ndarray, " tokens"]
    predicts: Bool[np.ndarray, " tokens"]  # whether the next token belongs to a reply


def blocks_at(reply: Reply, anchors: Sequence[int], rows: int) -> Blocks:
    """Returns a batch of this one text."""
    positions = np.add.outer(anchors, np.arange(rows))
    inside = np.minimum(positions, len(reply.ids) - 1)
    in_reply = np.logical_and.accumulate(reply.predicts[inside] & (positions == inside), axis=1)
    by_row = (x[inside] for x in (reply.ids, reply.values[-1], reply.origins))
    return Blocks._make(x[None] for x in (reply.values[:-1], positions, *by_row, in_reply))


class DraftExamples:
    """Each batch depends only on the seed, the stage and the step."""

    def __init__(self, llm: LLM, config: BlockDraftConfig, stage: Stage, seed: int) -> None:
        self._llm, self._config, self._stage, self._seed = llm, config, stage, seed
        self._examples = Examples(llm.engine.prompts, seed)
        self._by_task: dict[str, list[Reply]] = {}

    def batch(self, step: int) -> Blocks:
        rng, texts = random.Random(f"{self._seed} draft {step}"), []
        for task in self._stage.tasks:
            reply = rng.choice(self._replies(task))
            # An anchor is a token that the target has sampled, and that does not end the reply.
            (anchors,) = np.nonzero(reply.predicts & np.roll(reply.predicts, 1))
            weights = np.where(reply.predicts[anchors - 2], 1, _FIRST_ANCHOR_WEIGHT).tolist()
            chosen = rng.choices(anchors.tolist(), weights, k=_BLOCKS)
            texts.append(blocks_at(reply, chosen, self._config.block_size))
        return Blocks._make(map(np.concatenate, zip(*texts, strict=True)))

    def _replies(self, task: str) -> list[Reply]:
        if task not in self._by_task:
            rng = random.Random(f"{self._seed} draft {task}")
            count = self._stage.tasks.count(task) * -(-self._stage.steps // _USES)
            sizes = (min(_TEXTS_AT_ONCE, count - done) for done in range(0, count, _TEXTS_AT_ONCE))
            self._by_task[task] = [reply for size in sizes for reply in self._generate(rng, task, size)]
        return self._by_task[task]

    def _generate(self, rng: random.Random, task: str, count: int) -> list[Reply]:
        engine, tokens = self._llm.engine, self._stage.tokens
        prompts, answers = zip(*(self._examples.prompt(rng, task, tokens) for _ in range(count)), strict=True)
        requests = engine.run(engine.continuations(prompts, {"max_new_tokens": _LONGEST_REPLY}))
        # The target never reads a reply's last token.
        texts = [
            prompt._replace(ids=request.tokens[:-1][:tokens])
            for prompt, request in zip(prompts, requests, strict=True)
        ]
        points, replies = [*self._config.hook_points, "final_hidden"], []
        captured = capture(engine, texts, points, None)
        for prompt, answer, (ids, _), values in zip(prompts, answers, texts, captured, strict=True):
            if len(ids) > len(prompt.ids):
                padding = 0, tokens - len(ids)
                stacked = np.pad([values[point] for point in points], [(0, 0), padding, (0, 0)])
                rows, origins = np.arange(tokens), np.array([answer.get(row, -1) for row in range(tokens)])
                predicts = np.where(rows < len(prompt.ids), np.isin(rows, list(answer)), rows < len(ids))
                replies.append(Reply(np.pad(ids, padding), stacked.astype(np.float16), origins, predicts))
        return replies
