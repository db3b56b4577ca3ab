"""The chat format in both directions. Here [ ] | $ stand for open, close, sep and end of message."""

import json
import random

import pytest

import hla_jax
from hla_jax.prompts.calls.choice import ToolChoice
from hla_jax.prompts.kimi_reply import KimiReply
from hla_jax.prompts.replies import StopWatcher

from support.checkpoints import editing_json

SHORT = {"<|open|>": "[", "<|close|>": "]", "<|sep|>": "|", "<|end_of_msg|>": "$"}
USER = {"role": "user", "content": "Hi"}
USER_TURN = '[message role="user"|Hi]message|$'
NEXT_TURN = '[message role="assistant"|[response|'


@pytest.fixture(scope="module")
def tokenizer(demo_folder):
    return hla_jax.load_tokenizer(demo_folder)


@pytest.fixture
def written(tokenizer):
    def write(messages, thinking=False, **options):
        ids = tokenizer.encode_chat(messages, thinking=thinking, **options)
        return "".join(SHORT.get(text := tokenizer.decode([token]), text) for token in ids)

    return write


def notice(kind, text):
    return f'[message role="system" type="{kind}"|{text}]message|$'


def call(name, arguments, id=None):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_names_are_escaped_and_roles_may_have_any_case(written):
    messages = [{"role": "System", "content": "a&b", "name": 'A&"B"'}, USER]
    expected = '[message role="system" name="A&amp;&quot;B&quot;"|a&b]message|$'
    assert written(messages) == expected + USER_TURN + NEXT_TURN


def test_a_finished_conversation_opens_no_turn(written):
    answer = {"role": "assistant", "content": "Yes"}
    expected = USER_TURN + NEXT_TURN + "Yes]response|]message|$"
    assert written([USER, answer], add_generation_prompt=False) == expected


def test_earlier_reasoning_is_kept_only_while_thinking(written):
    messages = [{"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}, USER]
    assert "Hm" not in written(messages)
    assert written(messages, "low").endswith(
        '`thinking_effort=low`.]message|$[message role="assistant"|[think|Hm]think|[response|Yes]response|'
        f']message|${USER_TURN}[message role="assistant"|[think|'
    )


def test_tools_and_duties_surround_the_conversation(written):
    options = {"tool_choice": "required", "response_format": {"type": "json_object"}}
    assert written([USER], tools=[{"z": {"b": 1, "a": 2}, "name": "f"}], **options) == "".join(
        [
            notice(
                "tool-declare",
                "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
                '```json\n[{"name":"f","z":{"a":2,"b":1}}]\n```',
            ),
            USER_TURN,
            notice(
                "tool-choice",
                "The system is invoked with `tool_choice=required`.\n"
                "You MUST call tools in the next message.",
            ),
            notice(
                "response-format",
                "The system is invoked with `response_format=json_object`.\nYour response must be raw JSON "
                "data without markdown code blocks (```json) or any additional formatting.",
            ),
            NEXT_TURN,
        ]
    )


def test_a_system_message_with_tools_declares_them_late(written, caplog):
    late = {"role": "system", "tools": [{"name": "f"}]}
    text = written([USER, late])
    assert not caplog.text
    assert written([USER, late | {"content": "unused"}]) == text
    assert "leaves out the content" in caplog.text
    assert text.startswith(USER_TURN + '[message role="system" type="tool-declare"|## New Tools Available\n')
    assert text.endswith('```json\n[{"name":"f"}]\n```]message|$' + NEXT_TURN)


def test_calls_and_their_results_in_the_order_of_the_calls(written):
    calls = [call("f", '{"s": "x", "n": 1.5, "b": true, "o": {"k": null}}', "a"), call("g", "{oops", "b")]
    results = [{"role": "tool", "tool_call_id": id, "content": id.upper()} for id in "ba"]
    assert written([{"role": "assistant", "content": None, "tool_calls": calls}, *results]) == (
        '[message role="assistant"|[response|]response|[tools|[call tool="f" index="1"|'
        '[argument key="s" type="string"|x]argument|[argument key="n" type="number"|1.5]argument|'
        '[argument key="b" type="boolean"|true]argument|[argument key="o" type="object"|{"k": null}]argument|'
        ']call|[call tool="g" index="2"|[json type="object"|{oops]json|]call|]tools|]message|$'
        '[message role="tool" tool="f" index="1"|A]message|$'
        '[message role="tool" tool="g" index="2"|B]message|$' + NEXT_TURN
    )


@pytest.mark.parametrize(
    ("messages", "options", "phrase"),
    [
        ([], {}, "at least one message"),
        ("Hi", {}, "list"),
        (["Hi"], {}, r"messages\[0\] must be a dict"),
        ([USER, {"role": "robot", "content": "x"}], {}, r"messages\[1\].*robot"),
        ([{"role": "user"}], {}, "no content"),
        ([{"role": "user", "content": 5}], {}, "must be text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "places for 1 images"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "input_audio"),
        ([{"role": "tool", "content": "x"}], {}, "no earlier call"),
        ([USER], {"thinking": "hard"}, "hard"),
        ([USER], {"tools": "f"}, "tools"),
        ([USER], {"tools": [{"f": print}]}, "JSON"),
        ([USER], {"tool_choice": "often"}, "often"),
        ([USER], {"response_format": {"type": "json_schema"}}, "schema"),
    ],
)
def test_a_bad_conversation_is_refused(tokenizer, messages, options, phrase):
    with pytest.raises(hla_jax.PromptError, match=phrase):
        tokenizer.encode_chat(messages, **options)


def test_a_vocabulary_of_another_format_is_refused(folder):
    with editing_json(folder / "tokenizer_config.json") as config:
        config["added_tokens_decoder"]["259"]["content"] = "<|im_user|>"
    with pytest.raises(hla_jax.PromptError, match="no chat format"):
        hla_jax.load_tokenizer(folder).encode_chat([USER])


def read_reply(tokenizer, ids, thinking=True, stop=(), tools=({"name": "f"},), cut=False):
    reply = KimiReply(tokenizer.vocabulary, stop, ToolChoice.read(tools, None), thinking)
    for token in ids:
        reply.add(token)
    reply.finish(cut)
    return reply


def test_a_written_turn_reads_back(tokenizer):
    arguments = {'k&"': "1 <|close|>", "n": 1, "list": ["é", None], "none": None, "no": False}
    calls = [call('a&"b', json.dumps(arguments, ensure_ascii=False)), call("c", "{oops"), call("d", "{}")]
    turn = {"role": "assistant", "content": "世界 <|sep|>", "reasoning_content": "so 🙂", "tool_calls": calls}
    generated = tokenizer.encode_chat([USER, turn])[len(tokenizer.encode_chat([USER])) :]
    reply = read_reply(tokenizer, generated[: generated.index(tokenizer.special_ids["<|end_of_msg|>"])])
    assert (reply.joined("reasoning"), reply.joined("text")) == ("so 🙂", "世界 <|sep|>")
    assert [each["function"] for each in reply.tool_calls] == [each["function"] for each in calls]
    assert len({each["id"] for each in reply.tool_calls}) == 3


def test_stop_strings_spare_the_reasoning_and_a_cut_call_is_no_call(tokenizer):
    text = "a.b<|close|>think<|sep|><|open|>response<|sep|>c.d"
    reply = read_reply(tokenizer, tokenizer.encode(text, allow_special=True), stop=["."])
    assert (reply.joined("reasoning"), reply.joined("text"), reply.stopped) == ("a.b", "c", True)
    text = 'ok<|open|>tools<|sep|><|open|>call tool="f"<|sep|><|open|>argument key="k"<|sep|>v'
    reply = read_reply(tokenizer, tokenizer.encode(text, allow_special=True), thinking=False, cut=True)
    assert (reply.joined("text"), reply.tool_calls) == ("ok", [])


def test_a_reply_that_is_cut_inside_a_tag_shows_none_of_it(tokenizer):
    text = "a<|close|>think<|sep|><|open|>response<|sep|>b<|close|>response<|sep|><|close|>message<|sep|>"
    ids = tokenizer.encode(text, allow_special=True)
    replies = [read_reply(tokenizer, ids[:length], cut=True) for length in range(1, len(ids))]
    assert {(each.joined("reasoning"), each.joined("text")) for each in replies} == {("a", ""), ("a", "b")}


def test_any_tokens_can_be_read(tokenizer):
    words = [*SHORT, "think", "response", "tools", 'call tool="f"', 'argument key="k" type="array"', "é"]
    rng = random.Random(0)
    for _ in range(300):
        ids = tokenizer.encode("".join(rng.choices(words, k=40)), allow_special=True)
        reply = read_reply(tokenizer, ids)
        assert "<|" not in reply.joined("reasoning")
        assert "<|" not in reply.joined("text").partition("<|open|>call")[0]


def test_a_call_is_text_if_the_request_has_no_tools(tokenizer):
    call = '<|open|>tools<|sep|><|open|>call tool="f"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'
    ids = tokenizer.encode(f"ok<|close|>response<|sep|>{call}<|close|>message<|sep|>", allow_special=True)
    assert read_reply(tokenizer, ids, thinking=False).tool_calls
    reply = read_reply(tokenizer, ids, thinking=False, tools=())
    assert (reply.joined("text"), reply.tool_calls) == ("ok" + call, [])


def test_text_is_the_same_however_its_pieces_arrive():
    rng = random.Random(0)
    for _ in range(300):
        text, stop = ("".join(rng.choices("aé世", k=length)) for length in (30, 4))
        channel, data, shown = StopWatcher([stop]), text, ""
        while data:
            size = rng.randint(1, 4)
            shown, data = shown + channel.add(data[:size]), data[size:]
        assert shown + channel.add("", final=True) == text.partition(stop)[0]
