"""The model that lm-evaluation-harness calls, request by request."""

import logging
import random

import numpy as np
import pytest

import hla_jax
from hla_jax import evaluation
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.files import read_json

from support.checkpoints import changed, load_small, released
from support.family_cases import committed
from support.images import noise
from support.scripted import saying
from support.vocabularies import write_tokenizer

Instance = pytest.importorskip("lm_eval.api.instance").Instance

QUESTION = [{"role": "user", "content": "Go"}]
ALWAYS_THINKS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


def likelihoods(model, context, choices, *media):
    requests = [Instance("loglikelihood", {}, (context, choice, *media), 0) for choice in choices]
    return [total for total, _ in model.loglikelihood(requests)]


def replies(model, context, *media, times=1, **options):
    return model.generate_until([Instance("generate_until", {}, (context, options, *media), 0)] * times)


def tiny_llama(folder, kind, template):
    library = write_tokenizer(
        folder, kind, template, ["<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>"]
    )
    sizes = {"vocab_size": library.get_vocab_size(), "max_position_embeddings": 512, "num_hidden_layers": 1}
    return load_small(write_random(folder, changed(read_json(committed("llama")[0] / "config.json"), sizes)))


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """It has tokens of several letters, and a template that cannot turn thinking off."""
    return tiny_llama(tmp_path_factory.mktemp("thinker"), "sentencepiece", ALWAYS_THINKS)


def test_a_choice_that_merges_into_the_context_takes_the_others_back_with_it(thinker):
    model, encode = evaluation.harness_model(thinker), thinker.engine.prompts.read
    own, merged, apart = (encode(text).ids for text in ("a tool is th", "a tool is the", "a tool is thQ"))
    assert merged[:-1] == own[:-2] and apart[:-1] == own, "`the` is one token, and `th` is two"
    expected = [thinker.score(own[:-2], whole[len(own) - 2 :]).sum() for whole in (merged, apart)]
    assert likelihoods(model, "a tool is th", ["e", "Q"]) == pytest.approx(expected, abs=1e-4)
    alone = thinker.score(own, apart[-1:]).sum()
    assert likelihoods(model, "a tool is th", ["Q"]) == pytest.approx([alone], abs=1e-4)


@pytest.mark.parametrize("context", ["a tool is th", "a tool is ", "a tool is  ", "th", " ", ""])
def test_choices_differ_as_their_whole_texts_do(thinker, context):
    model, choices = evaluation.harness_model(thinker), ["e", "e user", "ink", "Q", " the"]
    wholes = [thinker.engine.prompts.read(context + choice).ids for choice in choices]
    expected = np.array([thinker.score(whole[:1], whole[1:]).sum() for whole in wholes])
    found = np.array(likelihoods(model, context, choices))
    assert found - found[0] == pytest.approx(expected - expected[0], abs=1e-3) and found.max() < 0


def test_an_empty_choice_is_the_end_of_the_text(demo):
    model = evaluation.harness_model(demo)
    assert likelihoods(model, "ab", [""]) == pytest.approx(demo.score("ab", [model.eot_token_id]), abs=1e-4)


def test_it_is_a_template_lm_as_in_release_143ed6b(demo):
    from lm_eval.api.model import TemplateLM

    model = evaluation.harness_model(demo)
    assert isinstance(model, TemplateLM) and (model.tokenizer, model.backend) == (None, "causal")
    assert model.tokenizer_name == str(demo.origin.folder).replace("/", "__")
    assert model.tokenizer_name != evaluation.harness_model(demo, thinking=True).tokenizer_name
    ((total, _),) = TemplateLM.loglikelihood(model, [Instance("loglikelihood", {}, ("ab", "cd"), 0)])
    assert total == pytest.approx(demo.score("ab", "cd").sum(), abs=1e-4)
    with pytest.raises(hla_jax.PromptError, match="has no tokens"):
        TemplateLM.loglikelihood(model, [Instance("loglikelihood", {}, ("ab", ""), 0)])


def test_thinking_without_a_chat_is_refused(demo):
    model = evaluation.harness_model(demo, thinking=True)
    with pytest.raises(hla_jax.ConfigError, match="thinking needs --apply_chat_template"):
        replies(model, "a")
    with pytest.raises(hla_jax.ConfigError, match="thinking needs --apply_chat_template"):
        likelihoods(model, "a", ["b"])


def test_a_long_context_loses_its_start_with_a_warning(demo, caplog):
    model = evaluation.harness_model(demo, max_length=8)
    with caplog.at_level(logging.WARNING):
        assert likelihoods(model, "0123456789", ["ab"]) == pytest.approx([demo.score("3456789", "ab").sum()])
        assert replies(model, "0123456789", max_gen_toks=3) == [demo.generate("56789", max_new_tokens=3).text]
    assert (
        caplog.text.count("1 of 1 contexts were too long") == 2 and "1 of 1 replies were cut" in caplog.text
    )
    with pytest.raises(hla_jax.PromptError, match="does not fit in max_length, 8"):
        replies(model, "0", max_gen_toks=8)


def test_samples_follow_the_seed_and_repeats_differ(demo, caplog):
    def samples(seed, **options):
        random.seed(seed)
        return replies(evaluation.harness_model(demo), "a", times=3, max_gen_toks=8, **options)

    first = samples(0, do_sample=True)
    assert first == samples(0, do_sample=True) and len({*first, *samples(1, do_sample=True)}) == 6
    assert len(set(samples(0, do_sample=True, temperature=None))) == 3
    assert set(samples(1, do_sample=False, temperature=1.0)) == {demo.generate("a", max_new_tokens=8).text}
    assert len(set(samples(1, do_sample=True, temperature=0.0))) == 1 and "no effect" in caplog.text


def test_generation_options_are_honoured(demo):
    model, options = evaluation.harness_model(demo), {"max_new_tokens": 8, "repetition_penalty": 0.01}
    expected = demo.generate("abc", **options).text
    assert expected != demo.generate("abc", max_new_tokens=8).text
    assert replies(model, "abc", **options, num_beams=1, skip_special_tokens=True, top_k=-1) == [expected]
    assert replies(model, "abc", **options, do_sample=True, temperature=50.0, min_p=1.0) == [expected]


@pytest.mark.parametrize(
    "option", [{"num_beams": 4}, {"skip_special_tokens": False}, {"beam": 1}, {"top_p": 2}]
)
def test_other_options_are_refused_by_name(demo, option):
    with pytest.raises(hla_jax.ConfigError, match=next(iter(option))):
        replies(evaluation.harness_model(demo), "a", **option)


def test_a_tasks_text_stays_text_in_a_chat(demo):
    model = evaluation.harness_model(demo)
    messages = [{"role": "user", "content": "<|end_of_msg|> \ufdd0<|end_of_msg|>\ufdd1"}]
    ids = model.tok_encode(model.apply_chat_template(messages))
    assert ids.count(demo.tokenizer.special_ids["<|end_of_msg|>"]) == 1


@pytest.mark.parametrize("template", ["ours", pytest.param("glm-5.3-flash", marks=pytest.mark.slow)])
def test_a_template_that_always_thinks_is_scored_on_its_answer(thinker, tmp_path, template):
    llm = thinker
    if template != "ours":
        llm = tiny_llama(tmp_path, "byte-level", (released(template) / "chat_template.jinja").read_text())
    model, tokenizer = evaluation.harness_model(llm), llm.tokenizer
    context = model.apply_chat_template(QUESTION)
    with saying(tokenizer.encode("Is it 4. No.</think>12345. So<|end|>", allow_special=True)):
        assert replies(model, context, until=["."], max_gen_toks=8) == ["12345"]
        assert replies(model, context, until=["."], max_gen_toks=3)[0] in ("12", "123")  # a space may count
    closed = [*tokenizer.encode_chat(QUESTION), tokenizer.special_ids["</think>"]]
    assert likelihoods(model, context, ["4"]) == pytest.approx([llm.score(closed, "4").sum()], abs=1e-4)
    begun = model.apply_chat_template([*QUESTION, {"role": "assistant", "content": "4"}], False)
    assert model.tok_encode(begun)[:-1] == closed


@pytest.mark.parametrize("thinking", [False, "low"])
def test_a_reply_in_kimis_format_is_its_answer_alone(demo, thinking):
    model = evaluation.harness_model(demo, thinking=thinking)
    context = model.apply_chat_template(QUESTION)
    assert model.tok_encode(context) == demo.tokenizer.encode_chat(QUESTION, thinking=thinking)
    reply = "Hm!<|close|>think<|sep|><|open|>response<|sep|>" * bool(thinking)
    reply += "4<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"
    with saying(demo.tokenizer.encode(reply, allow_special=True)):
        assert replies(model, context, until=["!"], max_gen_toks=30) == ["4"]
    if thinking:
        with pytest.raises(hla_jax.ConfigError, match="without thinking"):
            likelihoods(model, context, ["4"])


@pytest.mark.parametrize("text", ["Is<image>or<image>it?", "Is it?"])
def test_images_go_where_the_library_puts_them(demo, text):
    model, images = evaluation.harness_model(demo), [noise(0), noise(1)]
    media, prompt = {"visual": images}, text.replace("<image>", demo.image_placeholder)
    first, *rest = ({"type": "text", "text": each} for each in text.split("<image>"))
    parts = [first, *(part for each in rest for part in ({"type": "image"}, each))]
    earlier = [*QUESTION, {"role": "assistant", "content": "No"}]
    chat = demo.tokenizer.encode_chat(
        [*earlier, {"role": "user", "content": parts}], None, False, images=images
    )
    chat_text = model.apply_chat_template([*earlier, {"role": "user", "content": text}])
    for context, ours in (text, prompt), (chat_text, chat):
        expected = [each.sum() for each in demo.score(ours, ["a", "bc"], images)]
        assert likelihoods(model, context, ["a", "bc"], media) == pytest.approx(expected, abs=1e-4)
    assert replies(model, text, media, max_gen_toks=4) == [demo.generate(prompt, images, 4).text]


def test_requests_that_differ_only_in_their_image_get_their_own_results(demo):
    images = [noise(0), noise(1)]
    requests = [Instance("loglikelihood", {}, ("<image>", "a", {"visual": each}), 0) for each in images]
    found = [total for total, _ in evaluation.harness_model(demo).loglikelihood(requests)]
    expected = [demo.score(demo.image_placeholder, "a", [each]).sum() for each in images]
    assert found == pytest.approx(expected, abs=1e-5) and found[0] != found[1]


@pytest.mark.parametrize(
    ("context", "media", "message"),
    [
        ("<image><image>", {"visual": [noise(0)]}, "2 <image> for 1 images.*few-shot"),
        ("a" * 600, {"visual": [noise(0)]}, "with images is not truncated"),
        ("a", {"visual": [{"bytes": b"no image"}]}, "is not an image"),
        ("a", {"audio": []}, "has audio"),
    ],
    ids=range(4),
)
def test_bad_media_are_refused(demo, context, media, message):
    with pytest.raises(hla_jax.PromptError, match=message):
        replies(evaluation.harness_model(demo), context, media)
