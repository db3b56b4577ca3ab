"""Every format's tool calls: what a template writes is read back, and what a model gets wrong is not."""

import json
import random

import pytest

from support.chat_formats import USER, calls_of, tool
from support.schemas import TEXT, WHOLE, record

_PIECES = [
    *'a1é世🙂 \n\t"\\{}[],<>=&\ufdd0',
    *("null", "True", "12", '{"name": "f"}', "\r\n", "<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("</parameter>", "<parameter=other>", "<function=f>", "</function>", "<arg_key>", "</arg_value>"),
    *("<|close|>argument<|sep|>", "[TOOL_CALLS]", "<|tool_call_end|>", "<|end|>"),
]
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
FIELDS = record([], title=TEXT, count=WHOLE, tags={"anyOf": [TEXT, {"type": "array", "items": TEXT}]})
NOTE = [tool("note", FIELDS)]
QWEN = "<tool_call>\n<function=note>\n{}\n</function>\n</tool_call>"
MILK = {
    "qwen": QWEN.format("<parameter=title>\nmilk\n</parameter>"),
    "glm": "<tool_call>note<arg_key>title</arg_key><arg_value>milk</arg_value></tool_call>",
}


def random_value(rng, depth=2):
    text = "".join(rng.choices(_PIECES, k=rng.randrange(6)))
    match rng.randrange(7 if depth else 5):
        case 0:
            return rng.choice([None, True, False, 0, -7, 2**70, 1.5, 1e-9])
        case 5:
            return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        case 6:
            return {text: random_value(rng, depth - 1)}
    return text


def streamed(reply):
    calls = {}
    for delta in (delta for delta in reply.deltas if delta.kind == "tool_call"):
        function = {"name": delta.name, "arguments": ""}
        call = calls.setdefault(delta.index, {"id": delta.id, "type": "function", "function": function})
        call["function"]["arguments"] += delta.text
    return list(calls.values())


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 300), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_what_a_template_writes_is_read_back(chat, seeds):
    for rng in map(random.Random, seeds):
        keys = rng.sample(["a", "b_2", "two words", "é", "x.y"], rng.randrange(4))
        calls = [(name, {key: random_value(rng) for key in keys}) for name in ("f", "g-2")]
        calls = calls[: 1 if "llama" in chat.name else rng.randint(1, 2)]
        if "</parameter>\\n<parameter=" in json.dumps(calls):
            continue  # Qwen3.5's format cannot tell this from two arguments
        tools = [
            tool(name, record(**{k: {"type": _TYPES.get(type(v), "null")} for k, v in arguments.items()}))
            for name, arguments in calls
        ]
        reply = chat.read(chat.written(calls, tools), tools)
        assert (calls_of(reply), reply.joined("text"), reply.joined("reasoning")) == (calls, "", "")
        assert streamed(reply) == reply.tool_calls


def test_a_tool_may_have_any_name(chat):
    for name in "github/create", "$web_search", "two words", "天气":
        tools = [tool(name, FIELDS)]
        assert calls_of(chat.read(chat.written([(name, {"count": 1})], tools), tools)) == [
            (name, {"count": 1})
        ]


def test_prose_after_an_opener_is_no_name(chats):
    reply = chats("glm").read(made := "<tool_call>is closed by</tool_call>", NOTE)
    assert (reply.tool_calls, reply.joined("text")) == ([], made)


def test_arguments_stream_before_the_call_ends_and_a_cut_call_is_no_call(chat):
    made = chat.written([("note", {"title": "x" * 200})], NOTE)
    reply = chat.prompt(NOTE).new_reply(())
    for token in made[:-100]:
        reply.add(token)
    assert streamed(reply)[0]["function"]["arguments"].startswith('{"title": "' + "x" * 100)
    reply.finish(cut=True)
    assert (reply.tool_calls, reply.joined("text")) == ([], "")


def test_control_tokens_inside_an_argument_are_its_text(chat):
    made, names = chat.written([("note", {"title": "a§b"})], NOTE), chat.tokenizer.special_ids
    at = made.index((sign := chat.tokens("§"))[0])
    for name in names:
        reply = chat.read([*made[:at], names[name], *made[at + len(sign) :]], NOTE)
        assert calls_of(reply) == [("note", {"title": f"a{name}b"})]


@pytest.mark.parametrize("name", ["hermes", "qwen", "glm", "mistral", "mistral-args", "kimi-linear", "kimi"])
def test_without_parallel_calls_a_second_one_ends_the_reply(chats, name):
    made = chats(name).written([("note", {"count": 1}), ("note", {"count": 2})], NOTE)
    reply = chats(name).read(made, NOTE, parallel_tool_calls=False)
    assert (calls_of(reply), reply.stopped) == ([("note", {"count": 1})], True)
    assert streamed(reply) == reply.tool_calls


@pytest.mark.parametrize("name", MILK)
def test_calls_in_the_reasoning_count_if_they_end_the_reply(chats, name):
    def read(made, **options):
        reply = chats(name).read(made, NOTE, thinking=True, **options)
        return reply.joined("reasoning"), reply.joined("text"), len(reply.tool_calls)

    call = MILK[name]
    assert read(f"Save it.\n{call}") == ("Save it.", "", 1)
    assert read(f"Use <tool_call>.\n{call}\n{call}\n</think>\n") == ("Use <tool_call>.", "", 2)
    assert read(f"Like {call}?") == (f"Like {call}?", "", 0)
    assert read(f"Like {call}</think>No.") == (f"Like {call}", "No.", 0)
    assert read(f"Like {call}</think>{call}") == (f"Like {call}", "", 1)
    assert read(f"Like {call}", cut=True) == (f"Like {call}", "", 0)


@pytest.mark.parametrize(
    ("made", "meant"),
    [
        (
            QWEN.format("<parameter=title>\nmilk\n<parameter=count>\n2\n</parameter>"),
            {"title": "milk", "count": 2},
        ),
        (QWEN.format("<parameter=title>milk<parameter=count>2</parameter>"), {"title": "milk", "count": 2}),
        (
            QWEN.format("<parameter=title>\nmilk</parameter>\n<parameter=count>2"),
            {"title": "milk", "count": 2},
        ),
        (QWEN.format("<parameter=title\n3 > 2\n</parameter>"), {"title": "3 > 2"}),
        (MILK["qwen"].replace("</function>", ""), {"title": "milk"}),
        (
            MILK["glm"].replace("</arg_value>", "<arg_key>count</arg_key><arg_value>2"),
            {"title": "milk", "count": 2},
        ),
        (MILK["glm"].replace("</arg_key>", ""), None),
        (MILK["glm"].replace("<arg_value>", ""), None),
        (MILK["qwen"].replace("</tool_call>", ""), None),
        (MILK["qwen"].replace("</parameter>", "</parameter>\noops"), None),
        (MILK["glm"].replace("</arg_value>", "</arg_value>oops"), None),
        ('<tool_call>{"name": "note", "arguments": {"title": milk}}</tool_call>', None),
    ],
)
def test_a_call_that_lacks_a_tag_is_repaired_or_stays_text(chats, made, meant):
    reply = chats("qwen").read(made * 2 if meant else made, NOTE)
    assert (calls_of(reply), reply.joined("text")) == (([("note", meant)] * 2, "") if meant else ([], made))


@pytest.mark.parametrize("ending", ["oops</tool_call>", "</function>\n", ""])
def test_a_call_that_ends_badly_does_not_swallow_the_next(chats, ending):
    broken = MILK["qwen"].replace("</function>\n</tool_call>", ending).replace("milk", "tea")
    reply = chats("qwen").read(broken + MILK["qwen"], NOTE)
    assert (calls_of(reply), reply.joined("text")) == ([("note", {"title": "milk"})], broken.strip())
    quoting = chats("qwen").read(MILK["qwen"].replace("milk", start := "<tool_call>\n<function=f>"), NOTE)
    assert calls_of(quoting) == [("note", {"title": start})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (FIELDS["properties"]["tags"], '["red", "blue"]', ["red", "blue"]),
        (FIELDS["properties"]["tags"], "[1, 2]", "[1, 2]"),
        (FIELDS["properties"]["tags"], "[red]", "[red]"),
        (FIELDS["properties"]["tags"], "12", "12"),
        ({"type": ["string", "object"]}, '{"a": 1}', {"a": 1}),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "boolean"]}, "False", False),
        ({"type": ["string", "boolean"]}, '"quoted"', '"quoted"'),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "string", "format": "date"}, "2026-01-02", "2026-01-02"),
    ],
    ids=str,
)
def test_the_schema_and_the_value_say_what_an_argument_is(chats, schema, text, value):
    reply = chats("qwen").read(
        QWEN.format(f"<parameter=a>\n{text}\n</parameter>"), [tool("note", record(a=schema))]
    )
    assert calls_of(reply) == [("note", {"a": value})]


@pytest.mark.parametrize(
    ("made", "count"),
    [
        ('<|python_tag|>{"type": "function", "name": "note", "parameters": {"count": 1}}', 1),
        ('{"parameters": {"count": 1}, "name": "note"}; {"name": "note", "parameters": {"count": 1}}', 2),
        ('{"name": "Ada", "parameters": {}}', 0),
        ('{"name": "note", "age": 3}', 0),
        ('Call {"name": "note", "parameters": {}}', 0),
        ("{ not JSON", 0),
    ],
)
def test_llamas_json_is_a_call_only_if_it_starts_the_answer_and_names_a_tool(chats, made, count):
    reply = chats("llama").read(made, NOTE)
    assert (calls_of(reply), reply.joined("text")) == (
        [("note", {"count": 1})] * count,
        "" if count else made,
    )


@pytest.mark.parametrize("arguments", ['{"title": "\\ud83d"}', '"{\\"title\\": \\"\\ud83d\\"}"'])
def test_half_an_emoji_in_a_call_can_be_sent_on_and_read_again(chats, arguments):
    reply = chats("hermes").read(f'<tool_call>{{"name": "note", "arguments": {arguments}}}</tool_call>', NOTE)
    json.dumps(reply.tool_calls, ensure_ascii=False).encode()
    turn = {"role": "assistant", "tool_calls": reply.tool_calls}
    assert "\ufffd" in chats("hermes").tokenizer.decode(
        chats("hermes").tokenizer.encode_chat([USER, turn], NOTE)
    )


def test_earlier_calls_render_whatever_their_arguments_ids_and_number(chat):
    written = [None, "null", '{"title": "mi', "[1]", [1], '{"title": "kept"}']
    calls = [{"id": f"call_{n}", "function": {"name": "note", "arguments": x}} for n, x in enumerate(written)]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {call['id']}"} for call in calls
    ]
    messages = [USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    text = chat.tokenizer.decode(chat.tokenizer.encode_chat(messages, NOTE))
    assert all(each in text for each in ("kept", *(result["content"] for result in results)))


def test_any_tokens_can_be_read(chat):
    rng, made = random.Random(0), chat.written([("note", {"title": "a", "tags": ["b"]})], NOTE)
    markers, prompts = (
        list(chat.tokenizer.special_ids.values()),
        [chat.prompt(NOTE, flag) for flag in (True, False)],
    )
    for _ in range(60):
        reply = rng.choice(prompts).new_reply(())
        for token in made * 2:
            for each in rng.choices(
                [[token], [], [rng.choice(markers)], [rng.randrange(290)]], [50, 1, 1, 1]
            )[0]:
                reply.add(each)
        reply.finish(cut=rng.random() < 0.3)
        assert all(call in streamed(reply) for call in reply.tool_calls)
        json.dumps([reply.deltas, reply.tool_calls], ensure_ascii=False).encode()
