"""tokenizer.json, against the library that wrote it."""

import codecs
import random

import pytest

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.files import read_json

from support.checkpoints import editing_json, load_small, within
from support.family_cases import committed
from support.vocabularies import KINDS, SPECIAL, UNFLAGGED, write_tokenizer

every_kind = pytest.mark.parametrize("kind", KINDS)
WORDS = ["the", " user", "  ", "\n", "think", "é", "jaxjax", "<", "|>", "s>", "a,", " 42"]


@every_kind
def test_ids_and_text_equal_the_librarys(tmp_path, kind):
    library, rng = write_tokenizer(tmp_path, kind), random.Random(0)
    ours = hla_jax.load_tokenizer(tmp_path)
    assert ours.vocab_size == library.get_vocab_size()
    words = WORDS + SPECIAL + UNFLAGGED + (["日本", "😀"] if kind != "unigram" else [])
    for _ in range(200):
        text = "".join(rng.choices(words, k=rng.randrange(8)))
        ids = library.encode(text, add_special_tokens=False).ids
        assert ours.encode(text, allow_special=True) == ids
        for skip in (False, True):
            assert ours.decode(ids, skip_special=skip) == library.decode(ids, skip_special_tokens=skip)


@every_kind
def test_text_that_spells_a_marker_stays_text(tmp_path, kind):
    library = write_tokenizer(tmp_path, kind)
    ours, text = hla_jax.load_tokenizer(tmp_path), "a" + "".join(SPECIAL + UNFLAGGED) + "jaxjax"
    assert ours.special_ids == {name: library.token_to_id(name) for name in SPECIAL + UNFLAGGED}
    ids = ours.encode(text)
    assert set(ours.special_ids.values()).isdisjoint(ids)
    assert ids[-1] == library.token_to_id("jaxjax")
    assert ours.decode(ids, skip_special=True) == text


def test_gaps_between_special_ids_are_kept_and_the_config_may_add_more(tmp_path):
    write_tokenizer(tmp_path)
    with editing_json(tmp_path / "tokenizer.json") as definition:
        next(token for token in definition["added_tokens"] if token["content"] == "<|image|>")["id"] = 400
        definition["truncation"] = {"max_length": 2, "stride": 0, "strategy": "LongestFirst"}
    with editing_json(tmp_path / "tokenizer_config.json") as config:
        config["added_tokens_decoder"] = {"450": {"content": "<|audio|>", "special": True}}
    ours = hla_jax.load_tokenizer(tmp_path)
    assert ours.encode("<|image|><|audio|><|image|>", allow_special=True) == [400, 450, 400]
    assert ours.decode([400, 420, 450]) == "<|image|><|audio|>"


def test_markers_are_found_whatever_their_flags_and_the_normaliser(tmp_path):
    library = write_tokenizer(tmp_path, "sentencepiece")
    with editing_json(tmp_path / "tokenizer.json") as definition:
        definition["normalizer"] = {"type": "Prepend", "prepend": "▁"}
        for token in definition["added_tokens"]:
            token |= {"normalized": True, "single_word": True}
    ids = hla_jax.load_tokenizer(tmp_path).encode("the</s>the", allow_special=True)
    assert ids == [
        *library.encode("the").ids[1:],
        library.token_to_id("</s>"),
        *library.encode("the").ids[1:],
    ]


def test_a_word_that_serves_as_padding_stays_usable_in_text(tmp_path):
    library = write_tokenizer(tmp_path)
    with editing_json(tmp_path / "tokenizer_config.json") as config:
        config["pad_token"] = "!"
        config["added_tokens_decoder"] = {library.token_to_id("?"): {"content": "?", "special": True}}
    ours = hla_jax.load_tokenizer(tmp_path)
    assert ours.decode(ours.encode("a != b?"), skip_special=True) == "a != b?"


def test_a_lone_surrogate_is_replaced(tmp_path):
    write_tokenizer(tmp_path)
    ours = hla_jax.load_tokenizer(tmp_path)
    assert ours.decode(ours.encode("a\udc80b")) == "a\ufffdb"


def test_a_text_prompt_starts_as_the_tokenizer_says_and_a_continuation_does_not(tmp_path):
    folder = write_random(tmp_path, read_json(committed("llama")[0] / "config.json") | {"vocab_size": 330})
    library, llm = write_tokenizer(folder, "sentencepiece"), load_small(folder)
    ids = library.encode("the user").ids
    assert llm.tokenizer.start_ids == ids[:1] == [library.token_to_id("<s>")]
    assert llm.trace("the user").tokens == ids
    within(llm.score("the", " user"), llm.score(library.encode("the").ids, library.encode("user").ids[1:]))
    assert llm.tokenizer.stop_ids == {library.token_to_id("<|end|>")}
    with pytest.raises(hla_jax.PromptError, match="empty"):
        llm.generate("")


def test_files_as_editors_save_them(tmp_path):
    write_tokenizer(tmp_path)
    messages = [{"role": "user", "content": "the weather"}]
    expected = hla_jax.load_tokenizer(tmp_path).encode_chat(messages)
    for path in tmp_path.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert hla_jax.load_tokenizer(tmp_path).encode_chat(messages) == expected


@pytest.mark.parametrize(
    "content",
    [
        "{",
        "{}",
        '{"model": {"type": "BPE", "vocab": 3}}',
        '{"added_tokens": [{"id": -1}]}',
        "version https://git-lfs",
    ],
)
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(hla_jax.CheckpointError, match=r"tokenizer\.json"):
        hla_jax.load_tokenizer(tmp_path)
