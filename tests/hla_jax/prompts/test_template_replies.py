"""Reasoning and tool calls in replies to templated prompts."""

import json
import random

import pytest

import hla_jax
from hla_jax.prompts.messages import read_conversation
from hla_jax.prompts.tokenizer import chat_format

from support.vocabularies import write_tokenizer

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "hot": {"type": "boolean"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
ARGUMENTS = {"city": "8001", "days": 2, "hot": True}
MORE = [
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
]
DIALECTS = {
    "JSON": f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}\n</tool_call>",
    "Qwen3.5": "<tool_call>\n<function=weather>\n"
    + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
    + "</function>\n</tool_call>",
    "GLM": "<tool_call>weather"
    + "".join(
        f"<arg_key>{key}</arg_key><arg_value>{str(value).lower()}</arg_value>"
        for key, value in ARGUMENTS.items()
    )
    + "</tool_call>",
    "Kimi Linear": "<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
    f"{json.dumps(ARGUMENTS)}<|tool_call_end|>",
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), markers=MORE)
    return hla_jax.load_tokenizer(folder)


def read(tokenizer, made, thinking=True, tools=TOOLS, stop=(), cut=False):
    conversation = read_conversation([{"role": "user", "content": "<think>"}], tools, thinking, (), None)
    reply = chat_format(tokenizer).reply(conversation, chat_format(tokenizer).encode(conversation), stop)
    for token in tokenizer.encode(made, allow_special=True) if isinstance(made, str) else made:
        reply.add(token)
    reply.finish(cut)
    return reply.joined("reasoning"), reply.joined("text"), [call["function"] for call in reply.tool_calls]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_reasoning_text_and_two_calls(tokenizer, dialect):
    made = f"\nI think é.\n</think>\n\nOne  moment.\n\n{DIALECTS[dialect]}\n{DIALECTS[dialect]}\n"
    reasoning, text, calls = read(tokenizer, made)
    assert (reasoning, text) == ("I think é.", "One  moment.")
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == [("weather", ARGUMENTS)] * 2


def test_the_prompt_says_whether_a_reply_begins_with_reasoning(tokenizer):
    assert read(tokenizer, " a\n", thinking=False) == ("", " a\n", [])
    assert read(tokenizer, "<think>a</think>b", thinking=False) == ("a", "b", [])
    assert read(tokenizer, "a.</think>b.c", stop=["."]) == ("a.", "b", [])


def test_what_is_not_a_call_stays_text_and_a_cut_one_is_left_out(tokenizer):
    call = DIALECTS["JSON"]
    assert read(tokenizer, call, False, tools=None) == ("", call, [])
    assert read(tokenizer, tokenizer.encode(call), False) == ("", call, [])
    assert read(tokenizer, "<tool_call>{oops</tool_call>", False) == ("", "<tool_call>{oops</tool_call>", [])
    assert read(tokenizer, "a\n" + call[:-20], False, cut=True) == ("", "a", [])


@pytest.mark.parametrize(
    "made",
    [
        "Use the <tool_call> tag.",
        "Models write <think>, then </think>.",
        "<tool_call><function=f></function><function=g></function></tool_call>",
        pytest.param(
            "<tool_call>f" + "<arg_key>a</arg_key><arg_value>v" * 3000 + "</tool_call>", id="a loop"
        ),
    ],
)
def test_markers_that_make_no_call_or_reasoning_lose_no_text(tokenizer, made):
    assert read(tokenizer, made, thinking=False) == ("", made, [])


def arguments_of(tokenizer, made, tools=TOOLS):
    (call,) = read(tokenizer, made, thinking=False, tools=tools)[2]
    return json.loads(call["arguments"])


def test_a_value_may_spell_the_dialects_own_tags(tokenizer):
    value = "x</arg_value><arg_key>b</arg_key><arg_value>y"
    start, end = (
        tokenizer.encode(text, allow_special=True)
        for text in ("<tool_call>f<arg_key>a</arg_key><arg_value>", "</arg_value></tool_call>")
    )
    assert arguments_of(tokenizer, start + tokenizer.encode(value) + end) == {"a": value}
    made = "<tool_call><function=f><parameter=a>\nsee </parameter> here\n</parameter></function></tool_call>"
    assert arguments_of(tokenizer, made) == {"a": "see </parameter> here"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string", "anyOf": None}, "1", "1"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"oneOf": [{"$ref": "#/$defs/code"}]}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        pytest.param({"$ref": ["#/properties/a"] * 1000}, "1", 1, id="references that multiply"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "number"}, "1e999", float("inf")),
        (7, "[1]", [1]),
    ],
    ids=str,
)
def test_the_schema_says_which_values_are_strings(tokenizer, schema, text, value):
    tools = [
        {"name": "f", "parameters": {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}}
    ]
    made = f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert arguments_of(tokenizer, made, tools) == {"a": value}


def test_any_tokens_can_be_read(tokenizer):
    rng, markers = random.Random(0), list(tokenizer.special_ids.values())
    for _ in range(300):
        tokens = [rng.choice(markers) if rng.random() < 0.4 else rng.randrange(330) for _ in range(30)]
        reasoning, _, calls = read(tokenizer, tokens)
        assert "<|turn|>" not in reasoning
        assert all(call["name"] for call in calls)
