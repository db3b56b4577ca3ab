"""Text that is tokenised in pieces, and tokens that have no text of their own."""

import numpy as np
import pytest

from hla_jax.checkpoint.synthetic import write_random
from hla_jax.files import read_json

from support.checkpoints import changed, load_small
from support.family_cases import committed
from support.scripted import saying
from support.vocabularies import write_tokenizer

VOCAB_SIZE = 384  # more than the tokenizers have


@pytest.fixture(scope="module", params=["sentencepiece", "unigram"])
def llm(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    write_tokenizer(folder, request.param)
    config = read_json(committed("llama")[0] / "config.json")
    return load_small(write_random(folder, changed(config, {"vocab_size": VOCAB_SIZE})))


def ids_of(llm, text):
    return llm.engine.prompts.read(text).ids


@pytest.mark.parametrize("ending", [",", " about", "\nit"])
def test_a_continuation_has_the_whole_texts_tokens(llm, ending):
    start, whole = ids_of(llm, "the user"), ids_of(llm, f"the user{ending}")
    assert list(llm.session().append("the user").append(ending).tokens) == whole
    np.testing.assert_array_equal(llm.score("the user", ending), llm.score(start, whole[len(start) :]))


def test_generated_text_keeps_its_first_space(llm):
    start = ids_of(llm, "the")
    with saying(made := ids_of(llm, "the user asks")[len(start) :]):
        assert llm.generate("the", max_new_tokens=len(made)).text == " user asks"


def test_a_stop_string_may_be_a_special_token(llm):
    made = [*ids_of(llm, "it")[-1:], llm.tokenizer.special_ids["<|turn|>"], *ids_of(llm, "the user")]
    with saying(made):
        for reply in (
            llm.generate("a", stop="<|turn|>", max_new_tokens=4),
            llm.chat([{"role": "user", "content": "a"}], stop="<|turn|>", max_new_tokens=4),
        ):
            assert (reply.tokens, reply.finish_reason) == (made[:2], "stop")
            assert "<" not in reply.text


def test_an_id_in_the_padding_decodes_to_nothing(llm):
    ids = llm.tokenizer.encode("the user")
    assert llm.tokenizer.vocab_size < VOCAB_SIZE
    assert llm.tokenizer.decode([*ids, VOCAB_SIZE - 1]) == llm.tokenizer.decode(ids)


def test_an_array_of_strings_is_a_batch(llm):
    as_array, as_list = (llm.generate(kind(["a b", "c"]), max_new_tokens=2) for kind in (np.array, list))
    assert [each.tokens for each in as_array] == [each.tokens for each in as_list]
