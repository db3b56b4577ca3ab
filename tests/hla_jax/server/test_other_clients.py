"""Requests as other clients send them. docs/serving.md gives the versions that were recorded."""

import json
from pathlib import Path

import pytest

from support.scripted import saying
from support.serving import HELLO, kimi_reply

# Each is the second request of a tool's round trip, which has the first one's call and its result.
RECORDED = list(map(json.loads, Path(__file__).with_name("recorded_requests.jsonl").read_text().splitlines()))
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}, "strict": True}}
FROM_SOURCE = {
    "vllm bench serve": STREAM
    | {"prompt": "a", "repetition_penalty": 1.0, "max_tokens": 64, "logprobs": None},
    "Kimi CLI": STREAM
    | {"messages": HELLO, "tools": [], "prompt_cache_key": "a", "max_completion_tokens": 262_144}
    | {"reasoning_effort": "medium", "thinking": {"type": "enabled", "keep": "all"}},
    "Inspect": {"messages": HELLO, "tools": [TOOL], "tool_choice": "auto", "parallel_tool_calls": False}
    | {"max_tokens": 98_304, "chat_template_kwargs": {"thinking": True, "thinking_effort": "high"}},
}
BODIES = {each["client"]: each["body"] for each in RECORDED} | FROM_SOURCE


@pytest.mark.parametrize("client", BODIES)
def test_it_gets_the_models_answer(roomy, demo, client):
    body = BODIES[client]
    route = "responses" if "input" in body else "chat/completions" if "messages" in body else "completions"
    with saying(kimi_reply(demo, "", "☀")):
        status, answer = roomy.call("POST", f"/v1/{route}", body)
    assert status == 200, answer
    assert "\\u2600" in (answer if body.get("stream") else json.dumps(answer))
