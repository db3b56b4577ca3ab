"""Bad requests get a 4xx in OpenAI's shape, and reach neither the engine nor anything else."""

import json
import logging
import random
import socket
import threading

import pytest
from PIL import Image

from hla_jax.server import service, settings
from hla_jax.server.replies import JsonResponse

from support.caching import noise_image
from support.checkpoints import load_small, random_ids
from support.serving import HELLO, about_images, answer_of, data_url, serving, until

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
TOOL = {"type": "function", "function": {"name": "f"}}
DECLARING = {"role": "system", "tools": [TOOL]}


def with_schema(described):
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def saying(part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("route", "changes", "phrase"),
    [
        (COMPLETE, {"frequency_penalty": 2.5}, "frequency_penalty: Input should be less than or equal to 2"),
        (COMPLETE, {"logit_bias": {"a": 5}}, "logit_bias.a: String should match"),
        (COMPLETE, {"logit_bias": {"266": 5}}, "266"),
        (COMPLETE, {"min_tokens": 5}, "does not support min_tokens=5"),
        (COMPLETE, {"stop_token_ids": [1]}, "does not support stop_token_ids=[1]"),
        (COMPLETE, {"add_special_tokens": False}, "does not support add_special_tokens=False"),
        (COMPLETE, {"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "one of guided_regex and"),
        (COMPLETE, {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "whitespace_pattern"),
        (COMPLETE, {"guided_regex": "("}, "cannot be enforced"),
        (COMPLETE, {"guided_json": "{"}, "not a JSON schema"),
        (COMPLETE, {"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (COMPLETE, {"best_of": 2}, "does not support best_of"),
        (COMPLETE, {"max_token": 2}, "does not support max_token="),
        (COMPLETE, {"temperature": "1"}, "temperature"),
        (COMPLETE, {"max_tokens": 2**20 + 1}, "limit of 1,048,576"),
        (COMPLETE, {"prompt": ""}, "empty"),
        (COMPLETE, {"prompt": None}, "prompt: Field required"),
        (COMPLETE, {"prompt": [1, 266]}, "266, at position 1"),
        (COMPLETE, {"prompt": [1, 1.5]}, "prompt["),
        (COMPLETE, {"prompt": [1] * 513}, "513 tokens"),
        (COMPLETE, {"prompt": ["a"] * 65, "n": 2}, "130, past the limit of 128"),
        (COMPLETE, {"n": 100, "logprobs": 20, "max_tokens": 9999}, "log-probabilities"),
        (COMPLETE, {"prompt": "a" * 200_000}, "more tokens than the limit of 512"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 200_000}]}, "more tokens than the limit"),
        (COMPLETE, {"stop": ["a"] * 17}, "stop: List should have at most 16 items"),
        (COMPLETE, {"stop": "a" * 257}, "stop: String should have at most 256 characters"),
        (COMPLETE, {"stop": ["a", "a" * 257]}, "stop[1]: String should have at most 256 characters"),
        (COMPLETE, {"stop": 5}, "stop: Input should be a valid string or a valid list"),
        (COMPLETE, {"prompt": ["a", "b", 1]}, "prompt[2]: Input should be a valid string"),
        (CHAT, saying({"type": "text"}), "messages[0].content[0].text: Field required"),
        (CHAT, saying({"type": "text", "text": "a", "bold": 1}), "support messages[0].content[0].bold=1"),
        (CHAT, saying({"type": "image_url", "image_url": {}}), "content[0].image_url.url: Field required"),
        (CHAT, saying({"type": "input_audio"}), "content[0]: Input tag 'input_audio'"),
        (CHAT, saying({"type": "image_url", "image_url": {"url": "a", "detail": "low"}}), "detail='low'"),
        (CHAT, {"messages": [HELLO[0] | {"partial": True}]}, "does not support messages[0].partial=True"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format: Input tag 'yaml'"),
        (CHAT, with_schema({"name": "a"}), "response_format.json_schema.schema: Field required"),
        (CHAT, with_schema({"name": "a", "schema": {"title": "a" * 10**6}}), "past the limit of 200,000"),
        (CHAT, {"tool_choice": "any"}, "tool_choice: Input should be 'auto', 'none' or 'required'"),
        (CHAT, {"tool_choice": {"type": "custom"}}, "tool_choice: Input tag 'custom'"),
        (CHAT, {"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name: Field"),
        (CHAT, {"tool_choice": TOOL}, "tool_choice names 'f'"),
        (CHAT, {"tools": [TOOL] * 129}, "tools: List should have at most 128 items"),
        (CHAT, {"tools": [TOOL], "messages": [DECLARING]}, "the tool 'f', which is declared elsewhere"),
        (CHAT, {"messages": [DECLARING | {"content": "a"}]}, "system message without content"),
        (CHAT, {"messages": [DECLARING | {"role": "user"}]}, "system message without content"),
        (CHAT, {"messages": [DECLARING | {"tools": [TOOL | {"function": {"name": "1"}}]}]}, "must match"),
        (CHAT, {"thinking": {"keep": "none"}}, "thinking: keep must be 'all'"),
        (CHAT, {"thinking": {"budget_tokens": 9}}, "does not support thinking.budget_tokens=9"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": about_images("data:image/png;base64,AAAA")}, "content[0] is not an image"),
        (CHAT, {"messages": about_images("data:image/png;base64,é")}, "not in base64"),
        (CHAT, {"messages": about_images(*[data_url(noise_image(0))] * 17)}, "17 images"),
        (
            CHAT,
            {"messages": about_images(*[data_url(Image.new("1", (6000, 5000)))] * 2)},
            "60,000,000 pixels",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_parameter_is_named(served, route, changes, phrase):
    before = served.metric("hla_steps_total")
    body = ({"prompt": "a"} if route == COMPLETE else {"messages": HELLO}) | changes
    assert phrase in served.post(route, body, 400)["message"]
    assert served.metric("hla_steps_total") == before


def test_what_cannot_change_the_answer_is_taken(served):
    idle = {"frequency_penalty": 0.0, "logit_bias": None, "best_of": 1, "user": "a", "suffix": None}
    idle |= {"repetition_penalty": 1.0, "min_p": 0, "top_k": -1, "min_tokens": 0, "skip_special_tokens": True}
    idle |= {"store": True, "metadata": {"a": "b"}, "prompt_cache_key": "a", "service_tier": "flex"}
    idle |= {"stream_options": {"include_obfuscation": True}, "stop_token_ids": [], "request_id": "a"}
    sampled = {"prompt": "a", "temperature": 2, "seed": 1, "max_tokens": 6}
    assert served.tokens(**sampled, **idle) == served.tokens(**sampled)


def test_labels_inside_messages_leave_the_prompt_as_it_is(served):
    def chat(labels, image, function, message):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"} | function}
        picture = {"type": "image_url", "image_url": {"url": data_url(noise_image(0))} | image}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "a"} | labels, picture | labels]},
            {"role": "assistant", "tool_calls": [call | labels]} | labels | message,
            {"role": "tool", "tool_call_id": "1", "content": "b"} | labels,
        ]
        return {"messages": messages, "tools": [TOOL | {"cache_control": labels.get("cache_control")}]}

    labelled = chat(
        {"cache_control": {"type": "ephemeral"}, "provider_specific_fields": {"refusal": None}, "index": 0},
        {"detail": "high", "id": "a"},
        {"parsed_arguments": {}, "arguments": None},
        {"reasoning": "why", "annotations": [], "refusal": None, "parsed": {}, "thinking_blocks": []},
    )
    plain = chat({}, {}, {}, {"reasoning_content": "why"})
    assert served.post("/tokenize", labelled) == served.post("/tokenize", plain)


HUGE = "lorem ipsum " * 100_000


def answering(**fields):
    return {"messages": [*HELLO, {"role": "assistant", **fields}, *HELLO]}


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"tools": [TOOL | {"function": {"name": "f", "description": HUGE}}]}, "; tools has 1,200,"),
        ({"tools": [TOOL | {"function": {"name": "f", "parameters": {HUGE: 1}}}]}, "; tools has"),
        ({"messages": [DECLARING | {"tools": [TOOL | {"x": [1] * 200_000}]}]}, "; messages[0] has"),
        ({"chat_template_kwargs": {"a": [HUGE]}}, "; chat_template_kwargs has"),
        ({"messages": [{"role": "user", "content": "a" * 60}] * 4000}, "more tokens than the limit of 512"),
        (answering(name=HUGE), "; messages[1] has"),
        (answering(reasoning_content=HUGE), "; messages[1] has"),
        (answering(reasoning=HUGE), "; messages[1] has"),
        (answering(tool_call_id=HUGE), "; messages[1] has"),
        (answering(tool_calls=[{"function": {"name": "f", "arguments": HUGE}}]), "; messages[1] has"),
        (answering(tool_calls=[{"id": HUGE, "function": {"name": "f"}}]), "; messages[1] has"),
        (answering(tool_calls=[{"function": {"name": HUGE}}]), "at most 1024 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_megabytes_anywhere_in_a_chat_are_refused_after_one_chunk(served, llm, monkeypatch, changes, phrase):
    encode, sizes = llm.tokenizer.vocabulary.encode, []

    def counting(pieces, *rest, **options):
        sizes.extend(map(len, pieces := list(pieces)))
        return encode(pieces, *rest, **options)

    monkeypatch.setattr(llm.tokenizer.vocabulary, "encode", counting)
    assert phrase in served.post(CHAT, {"messages": HELLO} | changes, 400)["message"]
    assert sum(sizes) < 40_000


@pytest.mark.parametrize("slow", [{"prompt": "a" * 70_000}, {"prompt": "slow", "guided_regex": "a"}], ids=len)
def test_large_bodies_and_grammars_hold_up_no_other_request(served, monkeypatch, slow):
    prepare, release = service.prepare, threading.Event()

    def waiting(llm, spec):
        assert spec.chat or spec.completion.prompt == "a" or release.wait(60)
        return prepare(llm, spec)

    monkeypatch.setattr(service, "prepare", waiting)
    held = [served.send("POST", COMPLETE, slow | {"max_tokens": 0}) for _ in range(3)]
    until(lambda: served.metric("hla_open_requests") == 3)
    assert len(served.tokens(prompt="a", max_tokens=1)) == 1
    with_tools = {"messages": HELLO, "tools": [TOOL], "reasoning_effort": "none", "max_tokens": 0}
    served.post(CHAT, with_tools | {"timeout": 20})
    release.set()
    assert all(answer_of(each)[0] < 500 for each in held)


def test_no_response_fails_on_a_lone_surrogate():
    assert json.loads(JsonResponse({"a": "b\ud83d"}).body) == {"a": "b\ufffd"}


def test_no_path_or_url_is_opened(served, tmp_path):
    Image.fromarray(noise_image(0)).save(file := tmp_path / "a.png")
    session = f"/v1/sessions/{served.post('/v1/sessions')['id']}"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (str(file), file.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"):
            for route, body in (
                (CHAT, {"messages": about_images(url)}),
                (f"{session}/append", {"images": [url]}),
            ):
                assert "opens no other URL" in served.post(route, body, 400)["message"]
        for part in ({"type": "image", "path": str(file)}, {"type": "image_url", "url": str(file)}):
            served.post(CHAT, {"messages": [{"role": "user", "content": [part]}]}, 400)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"{", "invalid_json"),
        (b'{"prompt": "\xff"}', "invalid_json"),
        (b'{"prompt": "a", "temperature": NaN}', "invalid_json"),
        (b'{"prompt": "a", "temperature": 1e999}', "invalid_parameter"),
        (b"[]", "invalid_parameter"),
        (b"", "invalid_parameter"),
        (b'{"prompt":' + b"[" * 32 + b"]" * 32 + b"}", "too_complex"),
        (b'{"prompt":' + b"[" * 31 + b"]" * 31 + b"}", "invalid_parameter"),
        (b"[" + b'"",' * 200_001 + b'""]', "too_complex"),
        (b"[" * 10**6, "too_complex"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body(served, body, code):
    assert served.post(COMPLETE, body, 400)["code"] == code


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it_and_with_brackets_in_its_text(served, demo, encoding):
    prompt = 'é\\"' + "[" * 50 + "\\"
    body = json.dumps({"prompt": prompt, "max_tokens": 0, "echo": True}, indent=1, ensure_ascii=False)
    answer = served.post(COMPLETE, body.replace("\n", "\r\n").encode(encoding))
    assert answer["choices"][0]["text"] == prompt


def test_half_an_escaped_emoji_becomes_the_replacement_character(served):
    rng, pieces = random.Random(0), ["\ud83d", "\ude00", "😀", "\\", "ud83d", "ude00", "a"]
    prompts = ["".join(rng.choices(pieces, k=6)) for _ in range(128)]
    choices = served.post(COMPLETE, {"prompt": prompts, "max_tokens": 0, "echo": True})["choices"]
    expected = [each.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for each in prompts]
    assert [each["text"] for each in choices] == expected
    assert served.post(COMPLETE, b'{"prompt": "a", "\\uD83D": 1}', 400)["param"] == "\ufffd"


def test_a_large_body_is_refused_by_its_header_or_as_it_comes(served, monkeypatch):
    assert served.post(COMPLETE, None, 413, {"content-length": str(2**25 + 1)})["code"] == "body_too_large"
    monkeypatch.setattr(settings, "MAX_BODY_BYTES", 1000)
    served.post(COMPLETE, iter([b" " * 600] * 2), 413)


def test_a_body_that_never_comes(served, monkeypatch):
    monkeypatch.setattr(settings, "BODY_SILENCE_SECONDS", 0.05)
    assert answer_of(served.send("POST", COMPLETE, None, {"content-length": "5"}))[0] == 408


def test_other_routes_methods_types_and_sites(served):
    served.post("/v1/embeddings", {}, 404)
    served.post("/v1/models", {}, 405)
    served.post(COMPLETE, {"prompt": "a"}, 415, {"content-type": "text/plain"})
    served.post(COMPLETE, {"prompt": "a"}, 403, {"origin": "https://example.invalid"})
    served.post(COMPLETE, {"prompt": "a"}, 200, {"origin": "http://localhost:8888"})


def test_keys_share_no_session_prefix_or_image(demo_folder):
    with serving(load_small(demo_folder), api_keys=["one", "two"]) as nobody:
        one, two = nobody.with_key("one"), nobody.with_key("two")
        for stranger in (nobody, nobody.with_key("three")):
            stranger.post(COMPLETE, {"prompt": "a"}, 401)
            assert [stranger.call("GET", route)[0] for route in ("/metrics", "/health/live")] == [401, 200]
        body = {"prompt": random_ids(0, 70), "temperature": 0, "max_tokens": 3, "logprobs": 0}
        answers = [each.post(COMPLETE, body) for each in (one, two, one)]
        assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in answers] == [0, 0, 64]
        assert answers[0]["choices"] == answers[1]["choices"] == answers[2]["choices"]
        for each in (one, two, one):
            each.post(CHAT, {"messages": about_images(data_url(noise_image(0))), "max_tokens": 1})
        assert one.metric("hla_images_encoded_total") == 2
        session = f"/v1/sessions/{one.post('/v1/sessions')['id']}"
        for method, route in (("GET", ""), ("POST", "/append"), ("POST", "/completions"), ("DELETE", "")):
            assert two.call(method, session + route, {})[0] == 404
        assert one.call("DELETE", session)[0] == 200


def test_the_log_has_each_request_and_nothing_that_the_client_wrote(served, caplog):
    with caplog.at_level(logging.INFO):
        served.post("/v1/secret?secret", {}, 404)
        served.post(COMPLETE, {"prompt": "a", "secret": "secret"}, 400)
        served.post("/v1/sessions/secret/append", {"prompt": "secret"}, 404)
        served.tokens(prompt="secret", max_tokens=2)
        served.metric("hla_running")  # which comes after the last line
    assert "secret" not in caplog.text
    assert "configuration=main prompt=6 cached=0 generated=2" in caplog.text
    assert "POST /v1/sessions/{session}/append 404" in caplog.text


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--host", "0.0.0.0"], "--api-key, or --allow-open"),
        (["--host", ""], "--api-key, or --allow-open"),
        (["--api-key", " "], "a key must be"),
        (["--port", "70000"], "--port"),
        (["--engine", "max_waiting=none"], "bounded"),
        (["--canary-share", "0.5"], "without --canary"),
        (["--canary", "backend=xla", "--canary-share", "2"], "from 0 to 1"),
        (["--canary", "backend=xla,colour=red"], "no setting 'colour'"),
        (["--processes", "2"], "give all of"),
    ],
    ids=str,
)
def test_the_command_refuses_before_it_listens(hla, monkeypatch, options, phrase):
    monkeypatch.delattr(socket, "create_server")
    assert phrase in hla("serve", "demo", *options, status=2).err


def test_another_address_is_allowed_with_a_key_or_the_flag():
    for reason in ({"api_keys": ["key"]}, {"allow_open": True}):
        assert settings.Settings("name", "0.0.0.0", **reason).host == "0.0.0.0"
