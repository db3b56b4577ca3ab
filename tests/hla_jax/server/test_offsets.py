"""Texts, tokens and their places, in each kind of vocabulary."""

from unittest import mock

import pytest

from hla_jax.checkpoint.synthetic import write_byte_vocabulary, write_random
from hla_jax.server import uploads, worker

from support.checkpoints import editing_json, load_small
from support.conversions import TINY
from support.scripted import saying
from support.serving import HELLO, serving
from support.vocabularies import KINDS, write_tokenizer

REPLY = " the tool: é, then ends"


@pytest.fixture(scope="module", params=[*KINDS, "prepend", "tiktoken"])
def model(request, tmp_path_factory):
    folder = write_random(tmp_path_factory.mktemp(request.param), TINY | {"vocab_size": 520})
    if request.param == "tiktoken":
        write_byte_vocabulary(folder, {})
    elif request.param == "prepend":  # as in Llama 2's own file, where even a text that has a space gains one
        write_tokenizer(folder, "sentencepiece")
        with editing_json(folder / "tokenizer.json") as definition:
            replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
            steps = [{"type": "Prepend", "prepend": "▁"}, replace]
            definition |= {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": steps}}
    else:
        write_tokenizer(folder, request.param)
    with serving(llm := load_small(folder)) as served:
        yield served, llm.tokenizer


def continuation(tokenizer, text):
    return tokenizer.vocabulary.encode([text], continues=True)


def complete(served, reply, **body):
    """Returns the text and its tokens with their offsets, which a stream must give too."""
    body = {"max_tokens": len(reply), "logprobs": 1} | body
    with saying(reply):
        (whole,) = served.post("/v1/completions", body)["choices"]
        events = served.post_for_events("/v1/completions", body)
    chunks, found = [each["choices"][0] for each in events], whole["logprobs"]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    for key in ("tokens", "text_offset"):
        assert [each for chunk in chunks for each in chunk["logprobs"][key]] == found[key]
    assert all(name in top for name, top in zip(found["tokens"], found["top_logprobs"], strict=True) if top)
    return whole["text"], list(zip(found["tokens"], found["text_offset"], strict=True))


def assert_placed(text, tokens):
    """The tokens' bytes join to the text, and each offset is that of the character with its first byte."""
    before = b""
    for name, offset in tokens:
        assert offset == len(before.decode(errors="ignore")), name
        if name.startswith("bytes:"):
            before += bytes.fromhex(name.removeprefix("bytes:").replace("\\x", ""))
        elif name != "<s>":
            before += name.encode()
    assert before.decode() == text


@pytest.mark.parametrize("prompt", ["the user", " the user", "é asks\njaxjax"])
def test_offsets_index_the_echo_and_the_reply(model, prompt):
    served, tokenizer = model
    text, tokens = complete(served, continuation(tokenizer, REPLY), prompt=prompt, echo=True)
    assert text == prompt + REPLY
    assert_placed(text, tokens)


def test_ids_are_echoed_as_the_text_that_gave_them_and_a_reply_keeps_its_space(model):
    served, tokenizer = model
    ids, reply = served.post("/tokenize", {"prompt": "the user"})["tokens"], continuation(tokenizer, REPLY)
    assert served.post("/detokenize", {"tokens": ids[len(tokenizer.start_ids) :]}) == {"prompt": "the user"}
    for echo, expected in ((True, "the user" + REPLY), (False, REPLY)):
        text, tokens = complete(served, reply, prompt=ids, echo=echo)
        assert text == expected
        assert_placed(text, tokens)


@pytest.mark.parametrize("model", ["byte-level", "sentencepiece", "tiktoken"], indirect=True)
def test_a_broken_character_has_a_place_of_its_own(model):
    served, tokenizer = model
    (lead, trail), (letter,) = continuation(tokenizer, "é"), continuation(tokenizer, "a")
    text, tokens = complete(served, [trail, lead, letter, lead, trail], prompt=[letter, lead], echo=True)
    assert (text, [offset for _, offset in tokens]) == ("a\ufffd\ufffd\ufffdaé", [0, 1, 2, 3, 4, 5, 5])


@pytest.mark.parametrize("model", ["tiktoken"], indirect=True)
def test_tokens_that_a_stop_string_cuts_off_are_at_the_end(model):
    text, tokens = complete(model[0], list(b"abxabcd"), prompt="p", stop="abc")
    assert (text, [offset for _, offset in tokens]) == ("abx", [0, 1, 2, 3, 3, 3])


@pytest.mark.parametrize("model", ["unigram"], indirect=True)
@pytest.mark.parametrize(("prompt", "echo"), [("e\u0301▁ZQ", "e\u0301▁ZQ"), ("é 雪ZQ", "é ZQ")])
def test_a_prompt_that_the_tokenizer_normalises_or_cannot_spell(model, prompt, echo):
    served, tokenizer = model
    text, tokens = complete(served, continuation(tokenizer, "!"), prompt=prompt, echo=True)
    assert text == f"{echo}!"
    assert tokens[-3:] == [(letter, text.index(letter)) for letter in "ZQ!"]


def test_a_chats_bytes_join_to_its_reply(model):
    served, tokenizer = model
    reply = continuation(tokenizer, REPLY)
    body = {"messages": HELLO, "logprobs": True, "max_tokens": len(reply), "reasoning_effort": "none"}
    with saying(reply):
        whole = served.post("/v1/chat/completions", body)
        chunks = served.post_for_events("/v1/chat/completions", body)
    for parts in ([whole], chunks):
        entries = [entry for part in parts for entry in part["choices"][0]["logprobs"]["content"]]
        assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == REPLY
    # A message is a text of its own, so it loses the space that the tokenizer would put before it.
    assert whole["choices"][0]["message"]["content"] == tokenizer.decode(reply)


def test_a_sessions_pieces_give_the_whole_texts_tokens(model, monkeypatch):
    served, tokenizer = model
    monkeypatch.setattr(uploads, "PIECE_CHARACTERS", 8)
    route = f"/v1/sessions/{served.post('/v1/sessions')['id']}"
    document = "the user asks\nabout the tool\nand the weather ends"
    served.post(f"{route}/append", {"prompt": tokenizer.start_ids})
    served.post(f"{route}/document", document.encode(), headers={"content-type": "text/plain"})
    served.post(f"{route}/append", {"prompt": "."})
    with saying(reply := continuation(tokenizer, REPLY)):
        answer = served.post(f"{route}/completions", {"prompt": "\nthe", "max_tokens": len(reply)})
    with mock.patch.object(worker, "state_after", wraps=worker.state_after) as seen:
        served.post(f"{route}/append", {"prompt": "?"})
    assert answer["choices"][0]["text"] == REPLY
    whole = served.post("/tokenize", {"prompt": f"{document}.\nthe{REPLY}?"})["tokens"]
    assert seen.call_args.args[1].ids == whole
