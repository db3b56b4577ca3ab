"""Has a model answer generated tasks, and scores its replies."""

import itertools
import os
from collections.abc import Sequence

from hla_jax.engine.completion import Completion
from hla_jax.evaluation.journal import Row
from hla_jax.evaluation.ruler_tasks.prompts import TaskPrompt
from hla_jax.evaluation.scoring.matching import ruler_score
from hla_jax.llm import LLM
from hla_jax.prompts import kimi_chat

_STOP = kimi_chat.CLOSE  # in that chat format, more markup follows the answer before the stop token


def scored_replies(llm: LLM, prompts: Sequence[TaskPrompt]) -> list[Row]:
    """Returns a row for each prompt, with its greedy reply and that reply's score."""
    replies: list[list[Completion]] = []
    groups = itertools.groupby(prompts, lambda prompt: (prompt.reply_tokens, len(prompt.sequences)))
    for (reply_tokens, queries), group in groups:
        if queries == 1:
            batch = [prompt.sequences[0] for prompt in group]
            replies += [[reply] for reply in llm.generate(batch, max_new_tokens=reply_tokens, stop=_STOP)]
        else:
            replies += [_forked_replies(llm, prompt) for prompt in group]
    return [_row(prompt, own) for prompt, own in zip(prompts, replies, strict=True)]


def _forked_replies(llm: LLM, prompt: TaskPrompt) -> list[Completion]:
    """Computes the shared text once, also where the prefix cache is off."""
    shared = os.path.commonprefix([ids[:-1] for ids in prompt.sequences])  # noqa: RUF071  # these are no paths
    replies = []
    with llm.session().append(list(shared)) as session:
        for ids in prompt.sequences:
            with session.fork() as fork:
                query = ids[len(shared) :]
                replies.append(fork.generate(query, max_new_tokens=prompt.reply_tokens, stop=_STOP))
    return replies


def _row(prompt: TaskPrompt, replies: Sequence[Completion]) -> Row:
    output = "\n".join(reply.text for reply in replies)
    return {
        "prompt_tokens": prompt.tokens,
        "answer": prompt.answers,
        "output": output,
        "score": ruler_score(output, prompt.answers),
        "cut": any(reply.finish_reason == "length" for reply in replies),
    }
