"""Seeded requests, so that each case has one right answer."""

import asyncio
import base64
import contextlib
import io
import random
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from hla_jax.evaluation import retrieval
from hla_jax.evaluation.filler import filler
from hla_jax.tools.demo.drawings import draw
from hla_jax.tools.stress.client import Answer, Client, Refused
from hla_jax.tools.stress.schemas import Shape, random_shape

# In every 20 cases.
KINDS = {"short chat": 6, "conversation": 4, "image": 4, "long document": 3, "schema": 2, "session": 1}
_QUESTION = f"\n{retrieval.QUESTION} {retrieval.ANSWER_START}"
_CHAT = "/v1/chat/completions"

Play = Callable[[Client, list[Answer]], Awaitable[None]]


class Case(NamedTuple):
    kind: str
    play: Play  # sends the requests, appending each answer to the list as it begins


def make_cases(count: int, document_tokens: int, takes_images: bool, seed: int) -> list[Case]:
    rng = random.Random(seed)
    weights = {kind: weight for kind, weight in KINDS.items() if takes_images or kind != "image"}
    kinds = [kind for turn in range(max(weights.values())) for kind in weights if turn < weights[kind]]
    return [_case(kinds[nth % len(kinds)], rng, document_tokens) for nth in range(count)]


def _case(kind: str, rng: random.Random, document_tokens: int) -> Case:
    """Lengths are in characters, which bound the number of tokens."""
    if kind == "image":
        draw(rng).image.save(file := io.BytesIO(), "PNG")
        image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
        parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is this?"}]
        return Case(kind, _chat([parts]))
    if kind in ("short chat", "conversation"):
        turns = range(1 if kind == "short chat" else 3)
        questions = [f"{_with_key(rng, rng.randint(40, 300))} {retrieval.QUESTION}" for _ in turns]
        return Case(kind, _chat(questions))
    if kind == "schema":
        return Case(kind, _constrained(_with_key(rng, rng.randint(40, 300)) + _QUESTION, random_shape(rng)))
    document = _with_key(rng, rng.randint(document_tokens // 8, document_tokens))
    return Case(kind, _session(document) if kind == "session" else _completion(document + _QUESTION))


def _with_key(rng: random.Random, characters: int) -> str:
    before, needle = rng.randrange(characters), retrieval.NEEDLE.format(retrieval.pass_key(rng))
    return f"{filler(rng, before)} {needle} {filler(rng, characters - before)}"


def _begin(answers: list[Answer]) -> Answer:
    answers.append(Answer())
    return answers[-1]


def _chat(questions: list[Any]) -> Play:
    async def play(client: Client, answers: list[Answer]) -> None:
        messages = []
        for question in questions:
            messages.append({"role": "user", "content": question})
            answer = await client.generate(_CHAT, {"messages": messages, "max_tokens": 96}, _begin(answers))
            messages.append({"role": "assistant", "content": answer.text})

    return play


def _completion(prompt: str) -> Play:
    async def play(client: Client, answers: list[Answer]) -> None:
        await client.generate("/v1/completions", {"prompt": prompt, "max_tokens": 16}, _begin(answers))

    return play


def _constrained(prompt: str, shape: Shape) -> Play:
    wanted = {"type": "json_schema", "json_schema": {"name": "record", "schema": shape.schema}}

    async def play(client: Client, answers: list[Answer]) -> None:
        body = {"prompt": prompt, "max_tokens": 96, "response_format": wanted}
        answer = await client.generate("/v1/completions", body, _begin(answers))
        answer.breaks_schema = answer.finish_reason != "length" and not shape.matches(answer.text)

    return play


def _session(document: str) -> Play:
    async def play(client: Client, answers: list[Answer]) -> None:
        # Shielded, since a session whose id was never read would stay until it expires.
        opening = asyncio.ensure_future(client.call("POST", "/v1/sessions"))
        try:
            route = f"/v1/sessions/{(await asyncio.shield(opening))['id']}"
            await client.call("POST", f"{route}/document", data=document)
            for keep in (False, True):
                body = {"prompt": _QUESTION, "max_tokens": 16, "keep": keep}
                await client.generate(f"{route}/completions", body, _begin(answers))
        finally:
            await asyncio.shield(_close(client, opening))

    return play


async def _close(client: Client, opening: Awaitable[Any]) -> None:
    with contextlib.suppress(Refused):  # the case has raised it already, or it will show as held pages
        await client.call("DELETE", f"/v1/sessions/{(await opening)['id']}")
