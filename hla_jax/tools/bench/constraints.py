"""Times SmolLM2's tokens under a JSON schema and under penalties, beside plain decoding."""

import statistics
import time
from pathlib import Path
from typing import Any

import hla_jax
from hla_jax.tools.bench import harness
from hla_jax.tools.bench.settings import Say, Settings

BATCHES, PLAIN = (1, 8), "plain"
_QUESTION = [{"role": "user", "content": "List some people, with a sentence about each, as JSON."}]
_PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "about": {"type": "string"},
}


def measure_constraints(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    llm, tokens = harness.our_model(settings.backend), settings.decode_tokens
    schema = _people(at_least=tokens)  # so that no reply can end early
    variants: dict[str, dict[str, Any]] = {
        PLAIN: {"ignore_eos": True},
        "schema": {"json_schema": schema},
        "penalties": {"ignore_eos": True, "repetition_penalty": 1.1, "presence_penalty": 0.5},
    }
    first_seconds, new_seconds, cached_seconds = (
        _seconds_to_prepare(llm, each) for each in (_people(at_least=1), schema, schema)
    )
    batches = {}
    for batch in BATCHES:
        say(f"a batch of {batch}")
        rounds = [
            {name: _token_seconds(llm, batch, tokens, seed, options) for name, options in variants.items()}
            for seed in range(settings.rounds + 1)
        ][1:]  # the first round compiles
        batches[batch] = {
            name: {
                "token_seconds": statistics.median(each[name] for each in rounds),
                "added": statistics.median(each[name] / each[PLAIN] - 1 for each in rounds),
            }
            for name in variants
        }
    preparing = {"first": first_seconds, "new": new_seconds, "cached": cached_seconds}
    return {"batches": batches, "schema_seconds": preparing}


def _people(at_least: int) -> dict[str, Any]:
    person = {"type": "object", "properties": _PERSON, "required": [*_PERSON], "additionalProperties": False}
    return {"type": "array", "items": person, "minItems": at_least}


def _seconds_to_prepare(llm: hla_jax.LLM, schema: dict[str, Any]) -> float:
    start = time.perf_counter()
    llm.chat(_QUESTION, json_schema=schema, max_new_tokens=0)
    return time.perf_counter() - start


def _token_seconds(llm: hla_jax.LLM, batch: int, tokens: int, seed: int, options: dict[str, Any]) -> float:
    """Returns the mean time of the steps in which every request decodes."""
    sampling = {"n": batch, "temperature": 1.0, "seed": seed * batch, "max_new_tokens": tokens + batch + 1}
    llm.engine.submit_requests(llm.engine.chats([_QUESTION], None, None, [()], sampling | options))
    started, seconds = set[int](), []
    while llm.engine.busy:
        start, events = time.perf_counter(), llm.engine.step()
        if len(started) == len(events) == batch:
            seconds.append(time.perf_counter() - start)
        for event in events:
            if event.error:
                raise event.error
            started.add(event.request_id)
    return statistics.mean(seconds[:tokens])
