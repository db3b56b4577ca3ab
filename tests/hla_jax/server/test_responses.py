"""`/v1/responses`, checked against the official client's types."""

import dataclasses
import itertools
import json
import re
from typing import Literal

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from hla_jax.engine.requests import Generation

from support.caching import noise_image
from support.scripted import saying
from support.serving import HELLO, NAME, data_url, kimi_reply

ROUTE = "/v1/responses"
TOOL = {"type": "function", "name": "f", "parameters": {"type": "object"}}
ASK = {"model": NAME, "input": "Hello", "tools": [TOOL]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


def events_of(served, body):
    status, text = served.call("POST", ROUTE, body | {"stream": True})
    found = re.findall(r"event: (.*)\ndata: (.*)\n\n", text)
    events = [EVENT.validate_python(json.loads(data)) for _, data in found]
    assert status == 200
    assert [(each.sequence_number, each.type) for each in events] == list(
        enumerate(name for name, _ in found)
    )
    return events


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def test_a_stream_has_the_full_sequence_and_ends_in_the_whole_response(roomy, demo):
    with saying(script := kimi_reply(demo, "why", "So.", ("f", "Oslo"))):
        events = events_of(roomy, ASK)
        whole = Response.model_validate(roomy.post(ROUTE, ASK | {"store": True, "metadata": {"a": "b"}}))
    text = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done"
    order = (
        f"created in_progress {text.format('reasoning_text')} {text.format('output_text')} {call} completed"
    )
    assert [
        kind.removeprefix("response.") for kind, _ in itertools.groupby(e.type for e in events)
    ] == order.split()
    last = events[-1].response
    deltas = [[e.delta for e in events if "delta" in e.type and e.item_id == item.id] for item in last.output]
    assert list(map("".join, deltas)) == ["why", "So.", '{"city": "Oslo"}']
    assert [each.item for each in events if each.type == "response.output_item.done"] == last.output
    assert without_ids(whole) == without_ids(last)
    assert (whole.status, whole.output_text, whole.metadata) == ("completed", "So.", {"a": "b"})
    usage = whole.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (len(script), 3)
    assert usage.input_tokens - 16 <= usage.input_tokens_details.cached_tokens < usage.input_tokens


def test_items_give_the_prompt_of_the_same_chat(roomy, demo, monkeypatch):
    url = data_url(noise_image(0))
    calls = [{"id": id, "function": {"name": "f", "arguments": "{}"}} for id in "12"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [{"type": "text", "text": "a"}, {"type": "image", "image": noise_image(0)}],
        },
        {"role": "assistant", "reasoning_content": "why", "content": "So.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id, "content": f"result {id}"} for id in "12"),
        {"role": "assistant", "content": "b"},
        {"role": "assistant", "reasoning_content": "in short", "content": "c"},
        *HELLO,
    ]
    items = [
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": url}],
        },
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "why"}],
        },
        {"role": "assistant", "status": "completed", "content": [{"type": "output_text", "text": "So."}]},
        *({"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"} for id in "12"),
        *({"type": "function_call_output", "call_id": id, "output": f"result {id}"} for id in "21"),
        {"type": "message", "role": "assistant", "content": "b"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "in short"}]},
        {"role": "assistant", "content": "c"},
        *HELLO,
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    reader = dataclasses.replace(demo.engine.prompts, context_limit=2048)
    expected = reader.read_chat(messages, tools, "low", tool_choice="required").tokens.ids
    submitted, submit = [], type(demo.engine).submit_requests
    monkeypatch.setattr(
        type(demo.engine), "submit_requests", lambda self, each: submitted.extend(each) or submit(self, each)
    )
    options = {"instructions": "Be brief.", "reasoning": {"effort": "low", "summary": "auto"}}
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "f"}]}
    body = ASK | options | {"input": items, "tool_choice": choice, "max_output_tokens": 0}
    assert Response.model_validate(roomy.post(ROUTE, body)).status == "incomplete"
    assert submitted[0].tokens == expected


def test_parse_and_stream_give_objects_from_random_weights(roomy):
    responses, ask = roomy.openai.responses, {"model": NAME, "input": "a", "reasoning": {"effort": "none"}}
    assert isinstance(responses.parse(**ask, text_format=Place, temperature=0).output_parsed, Place)
    tool = TOOL | {"parameters": Place.model_json_schema() | {"additionalProperties": False}, "strict": True}
    with responses.stream(**ask, tools=[tool], tool_choice={"type": "function", "name": "f"}) as stream:
        (call,) = stream.get_final_response().output
    assert call.parsed_arguments in ({"city": "Oslo"}, {"city": "Rome"})


def test_max_output_tokens_leaves_it_incomplete_and_without_the_call_that_it_cut(roomy, demo):
    with saying(script := kimi_reply(demo, "why", "", ("f", "Oslo"))):
        *_, closed, last = events_of(roomy, ASK | {"max_output_tokens": script.index(ord("O")) + 1})
    assert (closed.item.type, closed.item.status) == ("function_call", "incomplete")
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert [item.type for item in last.response.output] == ["reasoning"]


def test_a_stream_that_fails_says_so(roomy, demo, monkeypatch):
    receive = Generation.receive

    def faulty(self, position, *rest):
        if position == self.prompt_tokens:
            return self.fail(RuntimeError())
        receive(self, position, *rest)

    monkeypatch.setattr(Generation, "receive", faulty)
    with saying(kimi_reply(demo)):
        last = events_of(roomy, ASK)[-1]
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    assert [item.status for item in last.response.output] == ["incomplete"]


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"previous_response_id": "resp_1"}, "does not support previous_response_id="),
        ({"conversation": {"id": "a"}}, "does not support conversation="),
        ({"background": True}, "does not support background=True"),
        ({"top_logprobs": 2}, "does not support top_logprobs=2"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools[1]: Input tag 'web_search'"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice: Input tag 'file_search'"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]: Input tag 'item_reference'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "content[0]: Input tag 'input_file'",
        ),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]},
            "image_url: Field required; this server does not support input[0].content[0].file_id='a'",
        ),
        ({"input": [{"role": "user"}]}, "input[0].content: Field required"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id: Field required"),
        ({"input": []}, "input: List should have at least 1 item"),
        ({"input": HELLO * 4097}, "at most 4096 items"),
        ({"instructions": "a" * 200_000}, "more tokens than the limit of 2,048"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema: Field required"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_not_supported_is_refused_by_name(roomy, changes, phrase):
    assert phrase in roomy.post(ROUTE, ASK | changes, 400)["message"]
