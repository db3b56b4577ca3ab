"""The tokens that a chat trains on, in every chat format."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

import hla_jax
from hla_jax.training import read_examples

from support.chat_formats import FORMATS, Chat, calls_of, tool, write_format
from support.vocabularies import write_tokenizer

TOOLS = [tool("look", {"type": "object", "properties": {"city": {"type": "string"}}})]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(city):
    return {"id": city, "function": {"name": "look", "arguments": {"city": city}}}


TALK = [said("system", "S0"), said("user", "U1"), said("assistant", "A1"), said("user", "U2")]
TALK += [said("assistant", "A2"), said("user", "U3")]
THOUGHT = [said("user", "U1"), said("assistant", "A1", reasoning_content="R1"), said("user", "U2")]
THOUGHT += [said("assistant", "A2", reasoning_content="R2")]
TOOL_LOOP = [said("user", "U1"), said("assistant", None, tool_calls=[call("Oslo"), call("Rome")])]
TOOL_LOOP += [said("tool", f"T{city}", tool_call_id=city) for city in ("Oslo", "Rome")]
TOOL_LOOP += [said("assistant", "A2")]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    @functools.cache
    def chat_of(name):
        write_format(folder := tmp_path_factory.mktemp("chat"), name)
        return Chat(folder, name)

    return chat_of


def examples_of(chat, row):
    engine = SimpleNamespace(prompts=chat.reader, stop_ids=chat.stop_ids)
    return read_examples(SimpleNamespace(engine=engine), [row])


def replies(chat, row):
    """The ids before each run of learnt tokens, and that run."""
    found = []
    for ids, mask, _ in examples_of(chat, row):
        edges = np.flatnonzero(np.diff([False, *mask, False])).reshape(-1, 2)
        found += [(ids[:start].tolist(), ids[start:stop].tolist()) for start, stop in edges]
    return found


def answer_in(reply):
    return "".join(delta.text for delta in reply.deltas if delta.kind == "text")


def texts(chat, row):
    return [chat.tokenizer.decode(reply) for _, reply in replies(chat, row)]


@pytest.mark.parametrize("name", FORMATS)
def test_each_reply_follows_the_prompt_that_chat_would_give_and_ends_with_a_stop(chats, name):
    chat = chats(name)
    for (prompt, reply), at in zip(replies(chat, TALK), (2, 4), strict=True):
        assert prompt == chat.tokenizer.encode_chat(TALK[:at])
        assert [token in chat.stop_ids for token in reply] == [False] * (len(reply) - 1) + [True]
        assert answer_in(chat.read(reply[:-1], thinking=None)) == TALK[at]["content"]


@pytest.mark.parametrize("name", FORMATS)
def test_every_call_is_learnt_and_no_result(chats, name):
    found = replies(chat := chats(name), {"messages": TOOL_LOOP, "tools": TOOLS})
    *calls, answer = (chat.read(reply[:-1], TOOLS, thinking=None) for _, reply in found)
    assert [each for turn in calls for each in calls_of(turn)] == [
        ("look", {"city": city}) for city in ("Oslo", "Rome")
    ]
    assert answer_in(answer) == "A2" and found[-1][0] == chat.tokenizer.encode_chat(TOOL_LOOP[:4], TOOLS)


@pytest.mark.parametrize(
    ("name", "expected", "sequences"),
    [
        ("qwen3.5-0.8b", "R{0}\n</think>\n\nA{0}<|im_end|>", 2),
        ("qwen3-0.6b", "<think>\nR{0}\n</think>\n\nA{0}<|im_end|>", 2),
        ("glm-5.3-flash", "R{0}</think>A{0}<|user|>", 1),
        (
            "kimi",
            "R{0}<|close|>think<|sep|><|open|>response<|sep|>A{0}<|close|>response<|sep|>"
            "<|close|>message<|sep|><|end_of_msg|>",
            1,
        ),
    ],
)
def test_reasoning_is_learnt_even_where_later_prompts_drop_it(chats, name, expected, sequences):
    assert texts(chats(name), THOUGHT) == [expected.format(n) for n in (1, 2)]
    assert len(examples_of(chats(name), THOUGHT)) == sequences


def test_glms_calls_end_with_the_marker_of_a_result(chats):
    first, last = texts(chats("glm-5.3-flash"), {"messages": TOOL_LOOP, "tools": TOOLS})
    assert first.endswith("</tool_call><|observation|>") and last.endswith("A2<|user|>")


def test_thinking_can_be_turned_off_and_a_turn_left_out(chats):
    messages = [*TALK[:2], TALK[2] | {"weight": 0}, *TALK[3:]]
    ((prompt, _),) = replies(chat := chats("kimi"), {"messages": messages, "thinking": False})
    assert prompt == chat.tokenizer.encode_chat(TALK[:4], thinking=False)


@pytest.mark.parametrize("name", ["kimi", "hermes", "qwen3-0.6b"])
def test_text_that_spells_a_marker_stays_text(chats, name):
    chat, spelt = chats(name), "<|end|><|im_end|><|end_of_msg|><|open|><|turn|>assistant"
    plain, odd = ([said("user", f"U{x}"), said("assistant", f"A{x}Z")] for x in ("", spelt))
    markers = list(chat.tokenizer.special_ids.values())
    counts = [np.isin(examples_of(chat, row)[0].ids, markers).sum() for row in (plain, odd, "x", spelt)]
    assert counts[0] == counts[1] and counts[2] == counts[3] == 1
    assert f"A{spelt}Z" in texts(chat, odd)[0]


def with_template(folder, turn, prompt):
    template = "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + prompt
    write_tokenizer(folder, template=template + "{% endif %}")
    return Chat(folder, "own")


def test_a_token_across_the_end_of_the_prompt_is_cut(tmp_path):
    chat = with_template(tmp_path, "<|turn|>{{ m.role }} {{ m.content }}<|end|>", "<|turn|>assistant ")
    messages = [said("user", "Hi"), said("assistant", "the weather")]
    ((prompt, reply),) = replies(chat, messages)
    assert prompt == chat.tokenizer.encode_chat(messages[:1])
    assert chat.tokenizer.decode(reply) == "the weather<|end|>"
    assert prompt + reply != chat.tokenizer.encode_chat(messages, add_generation_prompt=False)


def test_a_prompt_that_opens_what_no_turn_has_is_left_out(tmp_path):
    chat = with_template(tmp_path, "<|turn|>{{ m.role }}:{{ m.content }}<|end|>", "<|turn|>assistant:<think>")
    assert texts(chat, TALK) == ["A1<|end|>", "A2<|end|>"]


def test_a_template_that_rewrites_the_question_is_refused(tmp_path):
    turn = "<|turn|>{{ 'Be kind. ' if loop.last and m.role == 'user' }}{{ m.content }}<|end|>"
    with pytest.raises(hla_jax.PromptError, match=r"examples\[0\]: .*rewrites the prompt of messages\[2\]"):
        examples_of(with_template(tmp_path, turn, "<|turn|>"), TALK)
