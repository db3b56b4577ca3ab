"""What the harness's kinds of request share."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

from lm_eval.api.instance import Instance

from hla_jax.errors import PromptError
from hla_jax.evaluation.journal import Journal, Row
from hla_jax.evaluation.lm_harness.prompts import HarnessPrompts, origin_of
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import Tokens
from hla_jax.prompts.pictures import Picture

_WARNINGS = {
    "truncated": "%s of %s contexts were too long for max_length, and lost their start.",
    "cut": "%s of %s replies were cut by the length limit, which is the task's max_gen_toks.",
}
_log = logging.getLogger("hla_jax")


@dataclasses.dataclass(frozen=True)
class Run:
    llm: LLM
    journal: Journal
    prompts: HarnessPrompts
    max_length: int
    question_of: Callable[[Instance], str]
    cache: Callable[[Instance, Any], None]
    """Hands a result to the harness's `--use_cache` at once, so that a kill does not lose it."""
    counts: collections.Counter[tuple[str, int, str]] = dataclasses.field(default_factory=collections.Counter)
    """By task, document and "cut" or "truncated": how many of its requests were so."""

    def labels(self, request: Instance) -> Row:
        return {"task": request.task_name, "doc_id": request.doc_id, "question": self.question_of(request)}

    def fitted(
        self, request: Instance, ids: list[int], pictures: Sequence[Picture], room: int
    ) -> tuple[Tokens, bool]:
        """Returns a context of at most `room` tokens, and whether it had to lose its start for that."""
        length = len(ids) + sum(picture.tokens - 1 for picture in pictures)
        if room < 1 or (pictures and length > room):
            message = (
                f"{origin_of(request)} does not fit in max_length, {self.max_length:,}: its reply or choice "
                f"leaves {max(room, 0):,} tokens for a context of {length:,}"
            )
            raise PromptError(f"{message}, and one with images is not truncated" if pictures else message)
        return self.llm.engine.prompts.read(ids[-room:], pictures), length > room

    def count_losses(self, requests: Sequence[Instance], rows: Sequence[Row]) -> None:
        """Counts the contexts that were truncated and the replies that were cut, and warns of any."""
        for kind, warning in _WARNINGS.items():
            if hit := [request for request, row in zip(requests, rows, strict=True) if row.get(kind)]:
                self.counts.update((request.task_name, request.doc_id, kind) for request in hit)
                _log.warning(warning, f"{len(hit):,}", f"{len(rows):,}")
