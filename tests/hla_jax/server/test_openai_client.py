"""The official client gets the library's results."""

import itertools

import numpy as np
import openai
import pytest

from support.caching import noise_image
from support.checkpoints import golden, load_small, random_ids, within
from support.equations import log_softmax
from support.serving import HELLO, NAME, about_images, data_url, serving

IDS = {"ignore_eos": True, "return_token_ids": True}
GREEDY = {"model": NAME, "temperature": 0, "max_tokens": 12, "extra_body": IDS}
LIBRARY = {"max_new_tokens": 12, "ignore_eos": True}


def test_the_model_is_listed_and_another_is_refused(served):
    (model,) = served.openai.models.list()
    assert (model.id, model.max_model_len, model.takes_images) == (NAME, 512, True)
    assert served.openai.models.retrieve(NAME) == model
    with pytest.raises(openai.NotFoundError, match="this server has 'small'"):
        served.openai.completions.create(model="other", prompt="a")


@pytest.mark.parametrize("prompt", ["abc", [97, 98], ["abc", "é"], [[1], [2, 3]]], ids=str)
def test_each_form_of_prompt(served, demo, prompt):
    answer, expected = (
        served.openai.completions.create(prompt=prompt, **GREEDY),
        demo.generate(prompt, **LIBRARY),
    )
    expected = expected if isinstance(expected, list) else [expected]
    assert [(each.index, each.text, each.token_ids, each.finish_reason) for each in answer.choices] == [
        (nth, each.text, each.tokens, "length") for nth, each in enumerate(expected)
    ]
    assert answer.usage.prompt_tokens == sum(each.prompt_tokens for each in expected)
    assert answer.usage.total_tokens == answer.usage.prompt_tokens + 12 * len(expected)


def test_seeds_and_n_whole_and_streamed(served, demo):
    sampling = {"temperature": 3.0, "top_p": 0.9}
    options = GREEDY | sampling | {"prompt": ["ab", "c"], "n": 2, "extra_body": IDS | {"top_k": 50}}
    expected = demo.generate(["ab", "ab", "c", "c"], seed=[7, 8, 7, 8], top_k=50, **sampling, **LIBRARY)
    whole = served.openai.completions.create(seed=7, **options)
    assert [each.token_ids for each in whole.choices] == [each.tokens for each in expected]
    assert whole.usage.prompt_tokens == 3
    *chunks, last = served.openai.completions.create(
        seed=7, stream=True, stream_options={"include_usage": True}, **options
    )
    for nth, each in enumerate(expected):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == nth]
        assert "".join(piece.text for piece in own) == each.text
        assert [piece.finish_reason for piece in own] == [None] * 11 + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 48)
    unseeded = [served.openai.completions.create(**options).choices for _ in range(2)]
    assert len({tuple(each.token_ids) for each in itertools.chain(*unseeded)}) == 8


def test_a_stop_string_ends_the_text(served, demo):
    text = demo.generate("abc", max_new_tokens=60, ignore_eos=True).text
    stop = next(letter for letter in text[3:] if letter.isascii())
    options = GREEDY | {"prompt": "abc", "max_tokens": 60, "stop": [stop, "never"]}
    (choice,) = served.openai.completions.create(**options).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert (
        "".join(c.choices[0].text for c in served.openai.completions.create(stream=True, **options))
        == choice.text
    )


@pytest.mark.parametrize(("length", "new"), [(150, 3), (150, 0), (1, 0), (1, 2)])
def test_echo_scores_the_prompt(served, demo, length, new):
    prompt = random_ids(0, length, 128)
    options = GREEDY | {"prompt": prompt, "max_tokens": new, "echo": True, "logprobs": 2}
    (choice,) = served.openai.completions.create(**options).choices
    ids, found = prompt + choice.token_ids, choice.logprobs
    expected = log_softmax(demo.logits(ids))[:-1]
    assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
    within(found.token_logprobs[1:], expected[np.arange(len(ids) - 1), ids[1:]])
    for top, row in zip(found.top_logprobs[1:], expected, strict=True):
        within(list(top.values())[:2], np.sort(row)[:-3:-1])
    assert "".join(found.tokens[:length]) == choice.text[:length] == bytes(prompt).decode()
    assert found.text_offset[:length] == list(range(length))
    chunks = served.openai.completions.create(stream=True, **options)
    within(
        [x for chunk in chunks for x in chunk.choices[0].logprobs.token_logprobs][1:],
        found.token_logprobs[1:],
    )


def test_usage_counts_cached_tokens_and_the_result_is_that_of_a_cold_run(served):
    options = GREEDY | {"prompt": random_ids(5, 100), "logprobs": 0}
    cold, warm = (served.openai.completions.create(**options) for _ in range(2))
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (cold, warm)] == [0, 96]
    within(warm.choices[0].logprobs.token_logprobs, cold.choices[0].logprobs.token_logprobs)


@pytest.mark.parametrize(("effort", "thinking"), [(openai.omit, None), ("none", False), ("low", "low")])
def test_chat_with_reasoning_whole_and_streamed(served, demo, effort, thinking):
    expected = demo.chat(HELLO, thinking=thinking, logprobs=3, **LIBRARY)
    options = GREEDY | {"messages": HELLO, "reasoning_effort": effort, "logprobs": True, "top_logprobs": 3}
    (choice,) = served.openai.chat.completions.create(**options).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert getattr(choice.message, "reasoning_content", "") == expected.reasoning
    within([each.logprob for each in choice.logprobs.content], expected.logprobs)
    within(
        [each.logprob for each in choice.logprobs.content[0].top_logprobs],
        [*expected.top_logprobs[0].values()],
    )
    deltas = [
        chunk.choices[0].delta for chunk in served.openai.chat.completions.create(stream=True, **options)
    ]
    assert "".join(delta.content or "" for delta in deltas) == expected.text
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == expected.reasoning


def test_images_as_data_urls(served, demo):
    images = [noise_image(0), noise_image(1)]
    messages = about_images(*map(data_url, images))
    (choice,) = served.openai.chat.completions.create(messages=messages, logprobs=True, **GREEDY).choices
    expected = demo.chat(
        [{"role": "user", "content": "What is this?"}], images=images, logprobs=True, **LIBRARY
    )
    within([each.logprob for each in choice.logprobs.content], expected.logprobs)


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 0.5, "temperature": 3.0, "seed": 1},
        {"repetition_penalty": 0.01},
        {"presence_penalty": -2.0, "frequency_penalty": -2.0},
        {"logit_bias": {"7": 100}},
    ],
    ids=str,
)
def test_sampling_options_give_the_librarys_tokens(served, demo, options):
    expected = demo.generate("abc", **options, **LIBRARY).tokens
    without = {key: options[key] for key in ("temperature", "seed") if key in options}
    assert served.tokens(prompt="abc", max_tokens=12, **options) == expected
    assert expected != demo.generate("abc", **without, **LIBRARY).tokens


def test_the_publishers_settings_fill_in_what_a_request_leaves_out(served, llm, demo, monkeypatch):
    published = {"temperature": 5.0, "top_k": 3}
    monkeypatch.setattr(type(llm), "sampling_defaults", published)
    for given, options in (({}, published), ({"top_k": -1}, {"temperature": 5.0})):
        tokens = served.tokens(prompt="abc", max_tokens=12, seed=1, temperature=None, **given)
        assert tokens == demo.generate("abc", seed=1, **options, **LIBRARY).tokens


@pytest.mark.parametrize(
    ("parameter", "text"),
    [
        ({"guided_regex": "ab"}, "ab"),
        ({"guided_choice": ["yes"]}, "yes"),
        ({"guided_json": '{"const": 12}'}, "12"),
        ({"guided_grammar": 'root ::= "go"'}, "go"),
        ({"structured_outputs": {"regex": "ab"}}, "ab"),
        ({"structured_outputs": {"choice": ["yes"]}}, "yes"),
        ({"structured_outputs": {"json": {"const": None}}}, "null"),
        ({"structured_outputs": {"grammar": 'start: "go"'}}, "go"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": {"const": 1}},
                }
            },
            "1",
        ),
        ({"structured_outputs": {"json_object": True}, "logit_bias": {"125": 100}}, "{}"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"125": 100}}, "{}"),
    ],
    ids=str,
)
def test_each_way_to_ask_for_a_format(served, parameter, text):
    (choice,) = served.post("/v1/completions", {"prompt": "a", "logprobs": 20} | parameter)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")


def test_a_format_that_max_tokens_cuts_says_length(served):
    body = {"prompt": "a", "guided_regex": "abcd", "max_tokens": 2}
    (choice,) = served.post("/v1/completions", body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "length")
    assert served.post("/v1/completions", body | {"max_tokens": 98_304})["choices"][0]["text"] == "abcd"


def test_usage_in_a_stream_where_moonshot_and_vllm_put_it(served):
    options = GREEDY | {"prompt": "abc", "max_tokens": 2, "stream": True}
    *_, last = served.openai.completions.create(**options)
    assert (last.choices[0].usage["prompt_tokens"], last.choices[0].usage["completion_tokens"]) == (3, 2)
    continuous = {"include_usage": True, "continuous_usage_stats": True}
    chunks = served.openai.completions.create(stream_options=continuous, **options)
    assert [each.usage.total_tokens for each in chunks] == [4, 5, 5]


def test_only_requests_with_the_same_salt_share_a_prefix(served):
    body = {"prompt": random_ids(9, 40), "max_tokens": 1}
    answers = [served.post("/v1/completions", body | {"cache_salt": salt}) for salt in "aba"]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in answers] == [0, 0, 32]


def test_the_golden_continuation_without_a_tokenizer():
    folder, expected = golden()
    with serving(load_small(folder)) as served:
        assert (
            served.tokens(prompt=expected["input_ids"].tolist(), max_tokens=12)
            == expected["greedy_ids"].tolist()
        )
        assert "needs a tokenizer" in served.post("/v1/completions", {"prompt": "a"}, 400)["message"]
