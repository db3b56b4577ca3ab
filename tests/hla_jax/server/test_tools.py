"""Tool calls and structured replies in chat completions."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from hla_jax.server import settings

from support.scripted import saying
from support.serving import HELLO, NAME, kimi_reply

CHAT = "/v1/chat/completions"
ASK = {"model": NAME, "messages": HELLO}


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


def tool(name, **function):
    city = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": city, **function}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def test_calls_are_streamed_in_pieces_parsed_and_sent_back(roomy, demo):
    chat, tools = roomy.openai.chat.completions, [openai.pydantic_function_tool(Place, name="f")]
    script, usage = kimi_reply(demo, "why", "", ("f", "Oslo"), ("f", "Rome")), {"include_usage": True}
    with saying(script), chat.stream(**ASK, tools=tools, stream_options=usage) as stream:
        deltas = [choice.delta for each in stream if each.type == "chunk" for choice in each.chunk.choices]
        answer = stream.get_final_completion()
    pieces = [call for delta in deltas for call in delta.tool_calls or ()]
    assert len(pieces) > 8 and [piece.index for piece in pieces if piece.id] == [0, 1]
    (choice,) = answer.choices
    calls = choice.message.tool_calls
    assert [call.function.parsed_arguments for call in calls] == [Place(city="Oslo"), Place(city="Rome")]
    assert (choice.finish_reason, answer.usage.completion_tokens_details.reasoning_tokens) == (
        "tool_calls",
        3,
    )
    results = [{"role": "tool", "tool_call_id": call.id, "content": "9"} for call in calls]
    later = chat.create(model=NAME, messages=[*HELLO, choice.message, *results], tools=tools, max_tokens=0)
    expected = demo.tokenizer.encode_chat([*HELLO, choice.message.model_dump(), *results], tools)
    assert later.usage.prompt_tokens == len(expected)


def test_a_call_that_is_cut_off_is_not_passed_off_as_one(roomy, demo):
    script = kimi_reply(demo, "", "", ("f", "Oslo"))
    body = ASK | {"tools": [tool("f")], "max_tokens": script.index(ord("O")) + 1}
    with saying(script):
        (choice,) = roomy.post(CHAT, body)["choices"]
    assert (choice["finish_reason"], "tool_calls" in choice["message"]) == ("length", False)


def test_a_session_keeps_a_call_whose_name_is_past_the_limit(roomy, demo, monkeypatch):
    name = "n" * (settings.MAX_CALL_NAME + 1)
    monkeypatch.setattr("hla_jax.prompts.kimi_reply._attributes", lambda tag: {"tool": name, "key": "city"})
    route = f"/v1/sessions/{roomy.post('/v1/sessions')['id']}"
    with saying(kimi_reply(demo, "", "", ("f", "Oslo"))):
        answer = roomy.post(f"{route}/chat/completions", ASK | {"tools": [tool("f")]})
    assert answer["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == name
    assert roomy.call("GET", route)[1]["tokens"] == answer["usage"]["total_tokens"]
    roomy.call("DELETE", route)


@pytest.mark.parametrize(
    "changes",
    [
        {"tools": [tool("f"), tool("g")], "tool_choice": named("g")},
        {"messages": [{"role": "system", "tools": [tool("g")]}, *HELLO], "tool_choice": "required"},
        {
            "tools": [tool("f"), tool("g")],
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": [named("g")]},
            },
        },
    ],
    ids=["named", "required", "allowed"],
)
def test_a_model_with_random_weights_makes_the_call_that_is_forced(roomy, changes):
    body = ASK | {"reasoning_effort": "none", "parallel_tool_calls": False, "seed": 0} | changes
    (choice,) = roomy.post(CHAT, body)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "g")
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}


def test_parse_gives_an_object_from_random_weights(roomy):
    answer = roomy.openai.chat.completions.parse(
        **ASK, response_format=Place, reasoning_effort="none", seed=0
    )
    assert isinstance(answer.choices[0].message.parsed, Place)
