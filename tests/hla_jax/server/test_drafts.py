"""A server with a draft, whose steps give several tokens, against the same server without one."""

import contextlib
import itertools
import json
import re
from unittest import mock

import pytest

import hla_jax
from hla_jax.cli.serve import with_changes

from support.checkpoints import load_small
from support.scripted import saying
from support.serving import HELLO, NAME, kimi_reply, serving
from support.speculation import Oracle, load_with, never_backing_off

pytestmark = pytest.mark.slow
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DRAFTED, ACCEPTED = (f"hla_spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted"))
TEXT = {"prompt": "Once upon", "max_tokens": 30, "ignore_eos": True, "return_token_ids": True, "seed": 1}
CITY = {
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_VARYING = re.compile(r'"(id|item_id|call_id|created|created_at|completed_at|cached_tokens)": ("[^"]*"|\d+)')


class Pair:
    """Two servers. The draft of the second has learnt from the first, and is wrong in some places."""

    def __init__(self, llm, plain, drafting, oracle):
        self.llm, self.plain, self.drafting, self._oracle = llm, plain, drafting, oracle

    def both(self, ask, script=None):
        """A script gets a spare token, since the row after a drafted last token is sampled too."""
        scripted = (lambda: saying([*script, 0])) if script else contextlib.nullcontext
        engine, accepted = self.llm.engine, self.drafting.metric(ACCEPTED)
        with scripted(), mock.patch.object(engine, "submit_requests", wraps=engine.submit_requests) as spy:
            expected = ask(self.plain)
        self._oracle.texts = [request.tokens for call in spy.call_args_list for request in call.args[0]]
        self._oracle.right = itertools.cycle([5, 0, 2, 5, 1]).__next__
        with scripted():
            actual = ask(self.drafting)
        assert self.drafting.metric(ACCEPTED) > accepted
        return actual, expected

    def same(self, ask, script=None):
        actual, expected = (_VARYING.sub("", json.dumps(each)) for each in self.both(ask, script))
        assert actual == expected
        return actual


@pytest.fixture(scope="module")
def servers(demo_folder):
    llm, oracle = load_small(demo_folder, device_tokens=2048), Oracle()
    with serving(llm) as plain, serving(load_with(demo_folder, oracle, 5, device_tokens=2048)) as drafting:
        yield Pair(llm, plain, drafting, oracle)


@pytest.fixture
def pair(servers, monkeypatch):
    never_backing_off(monkeypatch)
    return servers


def merged(total, piece):
    """Joins two pieces of a stream as a client does."""
    if isinstance(total, dict) and isinstance(piece, dict):
        return {key: merged(total.get(key), piece.get(key)) for key in sorted(total | piece)}
    if isinstance(total, str | list) and piece is not None:
        return total + piece
    return total if piece is None else piece


def streamed(served, route, body):
    """Gives each choice, joined from its chunks, with the pieces of each call joined too."""
    choices, calls = {}, {}
    for chunk in served.post_for_events(route, body):
        (choice,) = chunk["choices"]
        for call in choice.get("delta", {}).pop("tool_calls", ()):
            calls[call["index"]] = merged(calls.get(call["index"], {}), call)
        choices[choice["index"]] = merged(choices.get(choice["index"], {}), choice)
    return sorted(choices.items()), calls


def either(stream, route, body):
    return lambda served: streamed(served, route, body) if stream else served.post(route, body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "more",
    [{"temperature": 0, "echo": True}, {"n": 2, "top_p": 0.9, "presence_penalty": 1}],
    ids=["echo", "n"],
)
def test_text_logprobs_offsets_and_usage_are_the_same(pair, more, stream):
    assert "text_offset" in pair.same(either(stream, COMPLETIONS, TEXT | {"logprobs": 3} | more))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", ["é t", "two", "three f"])
def test_a_stop_string_among_accepted_tokens_ends_the_reply_there(pair, stop, stream):
    script = pair.llm.tokenizer.encode(text := "one é two three four five six seven")
    shown = pair.same(either(stream, COMPLETIONS, TEXT | {"logprobs": 0, "stop": stop}), script)
    assert f'"text": {json.dumps(text.partition(stop)[0])}' in shown


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("reasoning", ["why", "because"])
def test_reasoning_calls_and_their_usage_are_the_same(pair, reasoning, stream):
    script = kimi_reply(pair.llm, reasoning, "Wait.", ("f", "Oslo"), ("f", "Rome"))
    tools = [{"type": "function", "function": {"name": "f", "parameters": CITY}}]
    shown = pair.same(either(stream, CHAT, {"messages": HELLO, "tools": tools, "logprobs": True}), script)
    assert "Rome" in shown and (stream or f'"reasoning_tokens": {len(reasoning)}}}' in shown)


def test_the_events_of_a_response_are_the_same(pair):
    tools = [{"type": "function", "name": "f", "parameters": CITY}]

    def events(served):
        stream = served.openai.responses.create(model=NAME, input="Hello", tools=tools, stream=True)
        return [event.to_dict() for event in stream]

    shown = pair.same(events, kimi_reply(pair.llm, "why", "Wait.", ("f", "Oslo")))
    assert "response.function_call_arguments.done" in shown


def test_a_schema_is_followed_alike(pair):
    body = TEXT | {
        "ignore_eos": False,
        "structured_outputs": {"json": CITY | {"type": "object"}},
        "max_tokens": 60,
    }
    assert "city" in pair.same(either(False, COMPLETIONS, body))


def test_a_session_goes_on_from_where_a_reply_was_cut(pair):
    def conversation(served):
        route, body = f"/v1/sessions/{served.post('/v1/sessions')['id']}", TEXT | {"logprobs": 2}
        replies = [served.post(f"{route}/completions", body | {"max_tokens": count}) for count in (9, 14, 6)]
        assert replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 9 + 14
        tokens = served.call("GET", route)[1]["tokens"]
        served.call("DELETE", route)
        return replies, tokens

    pair.same(conversation)
    assert pair.drafting.metric("hla_held_pages") == 0


def test_metrics_count_tokens_and_not_steps(pair):
    names = "hla_token_seconds_count", "hla_first_token_seconds_count", "hla_steps_total", DRAFTED, ACCEPTED

    def growth(served):
        before = list(map(served.metric, names))
        served.post(COMPLETIONS, TEXT)
        return [served.metric(name) - earlier for name, earlier in zip(names, before, strict=True)]

    (gaps, firsts, steps, drafted, accepted), plain = pair.both(growth)
    assert plain == [29, 1, 30, 0, 0]
    assert (gaps, firsts, steps + accepted) == (29, 1, 30) and 0 < accepted < drafted


def test_a_canary_may_add_change_or_drop_the_draft():
    main = {"draft": "mtp", "draft_tokens": 2, "settings": []}
    assert with_changes(main, "draft=./ngram, draft-tokens=5") == main | {
        "draft": "./ngram",
        "draft_tokens": 5,
    }
    assert with_changes(main, "draft=None") == main | {"draft": None, "draft_tokens": None}
    with pytest.raises(hla_jax.ConfigError, match="draft_tokens takes a whole number, not 'few'"):
        with_changes(main, "draft_tokens=few")
