"""`/tokenize` and `/detokenize`, and through them the prompt that each of a chat's parameters gives."""

import pytest

from hla_jax.server import settings

from support.caching import with_template
from support.checkpoints import load_small
from support.serving import HELLO, serving

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def test_text_to_ids_and_back(served, demo):
    text = "é<|sep|>" + "a" * 600  # more than the context holds
    answer = served.post("/tokenize", {"model": "small", "prompt": text, "return_token_strs": True})
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == ([*text.encode()], 609, 512)
    assert answer["token_strs"][:3] == ["bytes:\\xc3", "bytes:\\xa9", "<"]
    ids = [*answer["tokens"], demo.tokenizer.special_ids["<|sep|>"]]
    assert served.post("/detokenize", {"tokens": ids}) == {"prompt": f"{text}<|sep|>"}


def test_detokenize_can_skip_special_tokens(served, demo):
    body = {"tokens": [ord("a"), demo.tokenizer.special_ids["<|end_of_msg|>"]], "skip_special_tokens": True}
    assert served.post("/detokenize", body) == {"prompt": "a"}


@pytest.mark.parametrize("body", [{"prompt": "a"}, {"messages": HELLO}], ids=str)
def test_a_request_is_counted_as_it_will_be_sent(served, body):
    sent = body | {"max_tokens": 5, "temperature": 0.5, "stream": True, "n": 2}
    assert served.post("/tokenize", sent) == served.post("/tokenize", body)


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, {"tools": TOOLS, "tool_choice": "required"}),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f", "strict": False}}},
            {"tools": TOOLS, "tool_choice": TOOLS[0]},
        ),
        ({"add_generation_prompt": False}, {"add_generation_prompt": False}),
        ({"response_format": {"type": "json_object"}}, {"response_format": {"type": "json_object"}}),
        ({"reasoning_effort": "minimal"}, {"thinking": "low"}),
        ({"reasoning_effort": "low", "thinking": {"keep": "all"}}, {"thinking": "low"}),
        ({"reasoning_effort": "low", "thinking": {"effort": "high"}}, {"thinking": "high"}),
        ({"thinking": {"type": "disabled", "keep": "none", "effort": "high"}}, {"thinking": False}),
        ({"chat_template_kwargs": {"thinking": False}}, {"thinking": False}),
    ],
    ids=str,
)
def test_messages_give_the_librarys_prompt(served, demo, given, options):
    expected = demo.tokenizer.encode_chat(HELLO, **options)
    assert served.post("/tokenize", {"messages": HELLO} | given)["tokens"] == expected
    assert expected != demo.tokenizer.encode_chat(HELLO)


@pytest.mark.parametrize(
    ("route", "body", "phrase"),
    [
        ("/tokenize", {}, "prompt: Field required"),
        ("/tokenize", {"messages": HELLO, "prompt": "a"}, "does not support prompt="),
        ("/tokenize", {"messages": [{"role": "king"}]}, "messages[0].role"),
        ("/tokenize", {"prompt": "a" * (settings.MAX_TOKENIZED + 1)}, "past the limit of 262,144"),
        ("/tokenize", {"prompt": "a" * 10**6}, "more tokens than the limit of 262,144"),
        ("/detokenize", {"tokens": [1] * (settings.MAX_TOKENIZED + 1)}, "past the limit of 262,144"),
        ("/detokenize", {"tokens": [-1]}, "-1 is not an id"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named(served, route, body, phrase):
    assert phrase in served.post(route, body, 400)["message"]


def test_reasoning_that_a_template_drops_has_no_limit_and_cannot_be_kept(folder):
    template = (
        "{% for m in messages %}{{ m.reasoning_content if preserve_thinking }}{{ m.content }}{% endfor %}"
    )
    keep = {"thinking": {"keep": "all"}, "reasoning_effort": "high"}

    def chat(reasoning):
        return {"messages": [*HELLO, {"role": "assistant", "content": "!", "reasoning": reasoning}, *HELLO]}

    with serving(load_small(with_template(folder, template))) as served:
        assert bytes(served.post("/tokenize", chat("a" * 10**6))["tokens"]) == b"Hello!Hello"
        assert bytes(served.post("/tokenize", chat("why") | keep)["tokens"]) == b"Hellowhy!Hello"
        without = keep | {"chat_template_kwargs": {"preserve_thinking": False}}
        assert "drops earlier reasoning" in served.post("/tokenize", chat("why") | without, 400)["message"]
