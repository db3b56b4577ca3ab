"""A session that takes messages gives what `LLM.chat` gives for the whole conversation."""

import copy
import io

import pytest
from PIL import Image

import hla_jax

from support.caching import (
    FORGETFUL_TEMPLATE,
    REPLY,
    assert_same_completions,
    noise_image,
    shared_tokens,
    with_template,
)
from support.checkpoints import load_small

# Random weights would write bytes that are not text, which a next turn cannot render as they were sampled.
LETTERS = REPLY | {"thinking": False, "logit_bias": dict.fromkeys(b"abcdefgh", 100)}


def user(content):
    return {"role": "user", "content": content}


def assert_as_whole(session, cold, new, whole=None, **options):
    whole = whole or [*session.messages, *new]
    reply = session.chat(new, **LETTERS, **options)
    assert_same_completions([reply], [expected := cold.chat(whole, **LETTERS, **options)])
    assert (reply.text, reply.prompt_tokens) == (expected.text, expected.prompt_tokens)
    assert (len(session.messages), session.messages[-1]) == (len(whole) + 1, reply.message)
    return reply


def test_it_goes_on_from_its_own_cache_and_forks_keep_their_own_messages(llm, cold):
    session, asked = llm.session(), [user("One?")]
    first = assert_as_whole(session, cold, asked)
    asked[0]["content"] = session.messages[0]["content"] = "changed"
    fork, known = copy.deepcopy(session), len(session.tokens)
    llm.clear_prefixes()
    for each, text in ((session, "Two?"), (fork, "Three?")):
        assert assert_as_whole(each, cold, [user(text)]).cached_tokens == known - 1
    assert fork.messages[:3] == [user("One?"), first.message, user("Three?")]


def test_messages_that_begin_with_its_own_are_the_whole_conversation(llm, cold):
    session = llm.session()
    reply, known = session.chat([user("One?")], **LETTERS), len(session.tokens)
    whole = [user([{"type": "text", "text": "One?"}]), reply.message | {"refusal": None}, user("Two?")]
    assert assert_as_whole(session, cold, whole, whole).cached_tokens == known - 1
    assert_as_whole(session, cold, [user("One?")])
    assert len(session.messages) == 6


def test_a_template_that_rewrites_the_last_turn_falls_back_on_the_prefix_cache(folder, cold):
    llm = load_small(with_template(folder, FORGETFUL_TEMPLATE))
    session, options = llm.session(), {name: LETTERS[name] for name in (*REPLY, "logit_bias")}
    for turn in range(3):
        earlier, whole = session.tokens, [*session.messages, user("?" * 60)]
        reply, ids = session.chat(whole[-1:], **options), llm.tokenizer.encode_chat(whole)
        assert_same_completions([reply], [cold.generate(ids, **options)])
        assert session.tokens == ids + reply.tokens
        assert (
            shared := shared_tokens(earlier, ids)
        ) >= 60 * turn and 0 <= shared - reply.cached_tokens <= 32


def test_images_stay_in_their_turns_and_are_saved_with_the_messages(llm, cold, tmp_path):
    session, images = llm.session(), [noise_image(seed) for seed in (0, 1)]
    Image.fromarray(images[1]).save(file := io.BytesIO(), "PNG")
    first = assert_as_whole(session, cold, [user("A")], images=images[:1])
    session.chat([user([{"type": "image_url", "image_url": file}])], **LETTERS)
    file.close()
    session.save(tmp_path)
    resumed, known = cold.resume(tmp_path), len(session.tokens)
    whole = [
        user([{"type": "image", "image": images[0]}, {"type": "text", "text": "A"}]),
        first.message,
        user([{"type": "image", "image": images[1]}]),
        session.messages[3],
        user("B"),
    ]
    for each in (session, resumed):
        assert assert_as_whole(each, cold, whole[-1:], whole).cached_tokens == known - 1


def test_n_gives_a_list_and_the_session_keeps_the_first(llm, cold):
    options, chatting, raw = {"n": 3, "temperature": 1.0, "seed": 1}, llm.session(), llm.session()
    chatting.chat([user("One?")], **LETTERS)
    expected = cold.chat([*chatting.messages, user("Two?")], **LETTERS, **options)
    assert_same_completions(chatting.chat([user("Two?")], **LETTERS, **options), expected)
    assert chatting.messages[3:] == [expected[0].message] != [expected[1].message]
    assert_as_whole(chatting, cold, [user("Three?")])
    samples = raw.append([1] * 20).generate([2], **REPLY, **options)
    assert_same_completions(samples, cold.generate([*[1] * 20, 2], **REPLY, **options))
    assert ([each.cached_tokens for each in samples], raw.tokens[21:]) == ([19] * 3, samples[0].tokens)
    expected = cold.generate(raw.tokens, **REPLY)
    assert_same_completions([raw.generate(**REPLY)], [expected])


def test_a_refused_call_leaves_the_conversation_as_it_was(llm, cold, tmp_path):
    with pytest.raises(hla_jax.PromptError, match="holds raw tokens"):
        llm.session().append("a").chat([user("b")])
    session = llm.session()
    session.chat([user("One?") | {"seen": {1}}], **LETTERS)
    before = session.messages, session.tokens
    for call, phrase in (
        (lambda: session.append("a"), "holds a conversation"),
        (session.generate, "holds a conversation"),
        (lambda: session.chat("Two?"), "must be a list"),
        (lambda: session.chat([]), "at least one"),
        (lambda: session.chat([[user("a")]]), "a dict"),
        (lambda: session.chat([{"role": "judge", "content": "a"}]), "has the role 'judge'"),
        (lambda: session.chat([user([{"type": "image"}])]), "places for 1 images"),
        (lambda: session.chat([user("a" * 600)]), "past the cache's limit"),
        (lambda: session.chat([user("a")], top_p=2), "top_p"),
        (lambda: session.save(tmp_path), "cannot be saved as JSON"),
    ):
        with pytest.raises(hla_jax.HlaError, match=phrase):
            call()
    session.close()
    assert (session.messages, session.tokens) == before
    assert_as_whole(session, cold, [user("Two?")])
