"""Sessions over HTTP."""

import asyncio
import random

import pytest

from hla_jax.evaluation.filler import filler
from hla_jax.server import uploads

from support.caching import noise_image
from support.checkpoints import within
from support.serving import HELLO, data_url, serving, until

TEXT = {"content-type": "text/plain"}
ASK = {"max_tokens": 5, "temperature": 0, "ignore_eos": True, "logprobs": 0}
LIBRARY = {"max_new_tokens": 5, "ignore_eos": True, "logprobs": True}


@pytest.fixture
def session(served, monkeypatch):
    monkeypatch.setattr(uploads, "PIECE_CHARACTERS", 32)
    yield (route := f"/v1/sessions/{served.post('/v1/sessions')['id']}")
    assert served.call("DELETE", route)[1]["deleted"]
    until(lambda: served.metric("hla_held_pages") == 0)
    served.post(f"{route}/completions", {}, 404)


def assert_answers_as(answer, expected):
    within(answer["choices"][0]["logprobs"]["token_logprobs"], expected.logprobs)
    assert answer["usage"]["prompt_tokens"] == expected.prompt_tokens


def test_a_document_is_computed_as_it_comes_and_questions_go_on_from_it(served, demo, session):
    document, before = filler(random.Random(0), 300), served.metric("hla_steps_total")

    def chunks():
        yield document[:200].encode()
        until(lambda: served.metric("hla_steps_total") > before)
        yield document[200:].encode()

    assert served.post(f"{session}/document", chunks(), headers=TEXT)["tokens"] == 300
    for question, keep in (("Who?", False), ("Why?", True)):
        answer = served.post(f"{session}/completions", ASK | {"prompt": question, "keep": keep})
        assert_answers_as(answer, expected := demo.generate(document + question, **LIBRARY))
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 299
    assert served.call("GET", session)[1]["tokens"] == 309
    ids = [*demo.tokenizer.encode(document + "Why?"), *expected.tokens]
    assert_answers_as(served.post(f"{session}/completions", ASK), demo.generate(ids, **LIBRARY))


def test_ids_and_images_are_appended_and_a_reply_is_streamed(served, demo, session):
    assert "empty" in served.post(f"{session}/completions", {}, 400)["message"]
    served.post(f"{session}/append", {"prompt": [1, 2, 3]})
    served.post(f"{session}/append", {"prompt": "a", "images": [data_url(noise_image(0))]})
    expected = demo.session().append([1, 2, 3]).append("a", [noise_image(0)]).generate("?", **LIBRARY)
    assert_answers_as(served.post(f"{session}/completions", ASK | {"prompt": "?", "keep": False}), expected)
    status, events = served.call("POST", f"{session}/completions", ASK | {"prompt": "?", "stream": True})
    assert (status, events.count("data: "), events.endswith("data: [DONE]\n\n")) == (200, 6, True)


def test_a_chat_keeps_its_history_and_its_cache(served, demo, session):
    route, again = f"{session}/chat/completions", [{"role": "user", "content": "Again"}]
    body = {"reasoning_effort": "none", "guided_regex": "[a-z]{4}", "temperature": 0}
    (first,) = served.post(route, body | {"messages": HELLO})["choices"]
    kept = served.call("GET", session)[1]["tokens"]
    expected = demo.chat([*HELLO, first["message"], *again], thinking=False, regex="[a-z]{4}")
    served.post(route, body | {"messages": again, "guided_regex": "("}, 400)
    for keep in (False, True):
        answer = served.post(route, body | {"messages": again, "keep": keep})
        assert answer["choices"][0]["message"]["content"] == expected.text
        assert answer["usage"]["prompt_tokens"] == expected.prompt_tokens
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] >= kept - 1
    assert served.call("GET", session)[1]["tokens"] == answer["usage"]["total_tokens"]
    for other in ("append", "document", "completions"):
        assert served.post(f"{session}/{other}", {"prompt": "a"}, 409)["code"] == "session_has_chat"
    assert "at most 4096 items" in served.post(route, {"messages": again * 4093}, 400)["message"]


def test_plain_text_takes_a_format_but_no_messages(served, session):
    answer = served.post(f"{session}/completions", {"prompt": "a", "guided_choice": ["yes"]})
    assert answer["choices"][0]["text"] == "yes"
    assert served.post(f"{session}/chat/completions", {"messages": HELLO}, 409)["code"] == "session_has_text"


def test_a_failed_upload_leaves_the_session_as_it_was(served, demo, session):
    served.post(f"{session}/document", b"abc", headers=TEXT)
    assert "limit of 512" in served.post(f"{session}/document", b"a " * 300, 400, TEXT)["message"]
    assert "UTF-8" in served.post(f"{session}/document", iter([b"a " * 99, b"\xff"]), 400, TEXT)["message"]
    before = served.metric("hla_steps_total")
    connection = served.send("POST", f"{session}/document", b"a " * 99, TEXT | {"content-length": "400"})
    until(lambda: served.metric("hla_steps_total") > before)
    connection.close()
    assert_answers_as(served.post(f"{session}/completions", ASK), demo.generate("abc", **LIBRARY))


def test_a_form_is_refused_and_text_of_a_forms_type_is_taken(served, session):
    form = {"content-type": "application/x-www-form-urlencoded"}  # also what `curl --data-binary` says
    multipart = b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\na book\r\n--x--\r\n'
    for body, headers in (
        (multipart, {"content-type": "Multipart/Form-Data; boundary=x"}),
        (multipart, {"content-type": "text/plain; boundary=x"}),
        (b"text=" + b"a+book%0A" * 20, form),
    ):
        assert "curl -T" in served.post(f"{session}/document", body, 415, headers)["message"]
    taken = [(b"a book", form), (b"x=1", form), (b"x=a+b\n", form), (b"x=a+b", TEXT)]
    totals = [served.post(f"{session}/document", body, headers=headers)["tokens"] for body, headers in taken]
    assert totals == [6, 9, 15, 20]


def test_idle_sessions_expire_and_give_their_pages_back(demo):
    with serving(demo, session_seconds=0.5) as served:
        route = f"/v1/sessions/{served.post('/v1/sessions')['id']}"
        served.post(f"{route}/append", {"prompt": "a" * 40})
        until(lambda: served.call("GET", route)[0] == 404)
        assert served.metric("hla_held_pages") == served.metric("hla_sessions") == 0


def test_the_number_of_sessions_is_bounded(demo):
    with serving(demo) as served:
        for _ in range(64):
            served.post("/v1/sessions", {})
        assert served.post("/v1/sessions", {}, 429)["code"] == "too_many_sessions"


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_pieces_depend_on_the_text_alone(monkeypatch, encoding, line_end):
    monkeypatch.setattr(uploads, "PIECE_CHARACTERS", 8)
    text = "one two three é😀 four\nfive\n\n" + "x" * 40 + " six seven eight nine\n"
    data = text.replace("\n", line_end).encode(encoding)

    async def pieces(size):
        async def chunks():
            for start in range(0, len(data), size):
                yield data[start : start + size]

        return [piece async for piece in uploads.text_pieces(chunks())]

    found = [asyncio.run(pieces(size)) for size in (1, 2, 3, 7, 1000)]
    assert all(each == found[0] for each in found)
    assert ("".join(found[0]), found[0][0]) == (text, "one two three")
