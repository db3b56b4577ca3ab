"""The calls that users make, with good input and bad."""

import jax.numpy as jnp
import numpy as np
import pytest

import hla_jax
from hla_jax import memory

from support.checkpoints import editing_json, golden, load_small, random_ids, within
from support.equations import log_softmax
from support.scripted import saying

HELLO = [{"role": "user", "content": "Hello"}]


def test_the_demo_loads_with_a_long_context():
    llm = hla_jax.load("demo")
    assert (llm.family, llm.model.dtype) == ("kimi_k31", "float32")
    assert llm.context_limit > 100_000


def test_the_loop_free_backend_loads_as_xla():
    with pytest.deprecated_call():
        assert hla_jax.load("demo", backend="xla:loop-free").model.backend == "xla"


@pytest.mark.parametrize(
    "form", [list, tuple, np.array, jnp.array, lambda ids: list(np.array(ids, np.uint8))]
)
def test_ids_in_any_form_equal_their_text(demo, form):
    logits = demo.logits(form([97, 98, 99]))
    assert (logits.dtype, logits.shape) == (np.float32, (3, 266))
    np.testing.assert_array_equal(logits, demo.logits("abc"))


def test_settings_may_be_numpy_integers(demo_folder, demo):
    llm = load_small(demo_folder, page_size=np.uint8(16), max_sequences=np.int32(4), device_tokens=None)
    options = {"ignore_eos": True, "max_new_tokens": np.uint8(250)}
    assert llm.generate("a" * 9, **options) == demo.generate("a" * 9, **options)


def test_a_list_gives_a_list(demo):
    assert [len(logits) for logits in demo.logits(["a", [1, 2], np.arange(3)])] == [1, 2, 3]
    assert len(demo.generate(np.ones((2, 3), int), max_new_tokens=1)) == 2
    (completion,) = demo.generate(["abc"], max_new_tokens=2, ignore_eos=True)
    assert (completion.prompt_tokens, completion.cached_tokens, completion.finish_reason) == (3, 0, "length")
    assert demo.generate("abc", max_new_tokens=0).tokens == []


def test_a_stream_gives_the_text_of_generate_as_it_is_made(demo):
    options = {"max_new_tokens": 40, "ignore_eos": True}
    before, stream = demo.stats.steps, demo.stream("abc", **options)
    pieces = [next(stream)]
    assert demo.stats.steps - before < 10
    pieces += stream
    assert stream.completion == demo.generate("abc", **options)
    assert "".join(pieces) == stream.completion.text


def test_scores_are_log_probabilities_of_the_continuation(demo):
    ids = random_ids(0, 150)
    expected = log_softmax(demo.logits(ids))[np.arange(149), ids[1:]]
    within(demo.score(ids[:10], ids[10:]), expected[9:])
    short, empty = demo.score(ids[:3], [ids[3:5], []])
    within(short, expected[2:4])
    assert empty.shape == (0,)
    with pytest.raises(hla_jax.PromptError, match="2 contexts, but 3 continuations"):
        demo.score(["a", "b"], ["c", "d", "e"])


def test_only_score_works_when_logits_would_not_fit(demo, monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 10**5)
    for call in (demo.logits, demo.trace):
        with pytest.raises(hla_jax.CapacityError):
            call([1] * 200)
    assert len(demo.score([1], [1] * 199)) == 199


def test_chat_continues_the_encoded_conversation(demo):
    options = {"max_new_tokens": 5, "ignore_eos": True}
    for thinking, filled, empty in ((False, "text", "reasoning"), (None, "reasoning", "text")):
        reply = demo.chat(HELLO, thinking=thinking, **options)
        plain = demo.generate(demo.tokenizer.encode_chat(HELLO, thinking=thinking), **options)
        assert (reply.tokens, getattr(reply, filled), getattr(reply, empty)) == (plain.tokens, plain.text, "")
    assert demo.chat([HELLO, HELLO], **options) == [reply, reply]
    assert "".join(delta.text for delta in demo.stream_chat(HELLO, **options)) == reply.reasoning


def test_chat_reports_the_models_tool_calls(demo):
    text = (
        '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|>'
        '<|open|>argument key="n" type="number"<|sep|>3<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|end_of_msg|>"
    )
    with saying(demo.tokenizer.encode(text, allow_special=True)):
        reply = demo.chat(HELLO, [{"name": "f"}], thinking=False)
    assert (reply.finish_reason, reply.reasoning, reply.text) == ("tool_calls", "", "")
    assert reply.tool_calls[0]["function"] == {"name": "f", "arguments": '{"n": 3}'}
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "9"}
    assert 'tool="f"' in demo.tokenizer.decode(
        demo.tokenizer.encode_chat([*HELLO, reply.message, result])[-80:]
    )


def test_ids_work_without_a_tokenizer_and_text_says_why_not():
    llm = load_small(golden()[0], step_tokens=16)
    assert llm.tokenizer is None
    assert len(llm.generate([1], max_new_tokens=2, ignore_eos=True).tokens) == 2
    for call in (lambda: llm.logits("a"), lambda: llm.chat(HELLO), lambda: llm.generate([1], stop="a")):
        with pytest.raises(hla_jax.PromptError, match="needs a tokenizer"):
            call()


@pytest.mark.parametrize(
    ("prompt", "phrase"),
    [
        ("", "empty"),
        ([], "empty"),
        (["fine", ""], "empty"),
        ([1, 266], "266, at position 1"),
        ([-1], "-1"),
        ([2**70], str(2**70)),
        ([1.0], "1.0"),
        ([True], "True"),
        (None, "None"),
        (b"bytes", "bytes"),
        (HELLO, "chat"),
        ([1] * 513, "513 tokens.*512.*device_tokens"),
        ("a" * 10**7, "10,000,000 characters"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_prompt_is_refused_before_any_step(demo, prompt, phrase):
    before = demo.stats.steps
    for call in (demo.logits, demo.generate, demo.trace, lambda context: demo.score(context, "a")):
        with pytest.raises(hla_jax.PromptError, match=phrase):
            call(prompt)
    assert demo.stats.steps == before


def test_generation_ends_at_the_models_limit_and_a_longer_prompt_is_refused(folder):
    with editing_json(folder / "config.json") as config:
        config["text_config"]["max_position_embeddings"] = 512
    llm = load_small(folder)
    completion = llm.generate([1] * 510, ignore_eos=True)
    assert (len(completion.tokens), completion.finish_reason) == (3, "length")
    with pytest.raises(hla_jax.PromptError, match="model's limit of 512"):
        llm.score([1] * 510, [1] * 4)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": -1},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 1.5},
        {"top_p": 0},
        {"seed": "1"},
        {"seed": [1, 2]},
        {"stop": ""},
        {"logprobs": 21},
        {"max_tokens": 5},
        {"images": ["cat.png"]},
    ],
    ids=str,
)
def test_a_bad_option_is_named(demo, options):
    with pytest.raises(hla_jax.HlaError, match=next(iter(options))):
        demo.generate("a", **options)


@pytest.mark.parametrize(
    "options", [{"dtype": "int8"}, {"backend": "cuda"}, {"mesh": "tp=3"}, {"engine": {}}]
)
def test_a_bad_argument_of_load_is_named(options):
    with pytest.raises(hla_jax.ConfigError, match=next(iter(options))):
        hla_jax.load("demo", **options)


@pytest.mark.parametrize(
    "name", ["page_size", "step_tokens", "max_sequences", "device_tokens", "host_tokens"]
)
def test_a_bad_engine_setting_is_named(name):
    with pytest.raises(hla_jax.ConfigError, match=name):
        hla_jax.EngineConfig(**{name: -1})
