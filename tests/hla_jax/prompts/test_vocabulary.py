import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import hla_jax
from hla_jax.prompts.tiktoken_vocabulary import _cuts

from support.checkpoints import editing_json, released


@pytest.fixture(scope="module")
def kimi():
    return hla_jax.load_tokenizer(released("kimi-k3"))


def said(text):
    return [{"role": "user", "content": text}]


def test_the_published_vectors(kimi):
    turn = [163587, 2778, 6244, 878, 2482, 1, 163589, 18699, 163588, 2778, 163589, 163586]
    opening = [163587, 2778, 6244, 878, 69702, 1, 163589, 163587, 12092, 163589]
    assert kimi.encode_chat(said("Hi"), thinking=False) == turn + opening
    ids = kimi.encode_chat(said("Reply with exactly five words."))
    assert (ids.index(163586) + 1, len(ids)) == (67, 94)


def test_special_ids_of_the_release(kimi):
    assert kimi.vocab_size == 163840
    assert kimi.stop_ids == {163585, 163586}
    assert kimi.special_ids["<|media_pad|>"] == 163605
    assert kimi.decode([163584, 163587, 163592]) == "[BOS]<|open|><|reserved_token_163592|>"
    assert kimi.decode([163584, 163587, 163592], skip_special=True) == "<|open|>"


@pytest.mark.parametrize(
    ("text", "words"),
    [("1234567", ["123", "456", "7"]), ("I'll go", ["I'll", " go"]), ("你好Hi", ["你好", "Hi"])],
)
def test_text_is_split_into_words_first(kimi, text, words):
    assert [kimi.decode([token]) for token in kimi.encode(text)] == words


@pytest.mark.parametrize("text", ["naïve 🙂 世界\r\n\t x ", "\0", " " * 60_000, "ab" * 30_000])
def test_any_text_comes_back(kimi, text):
    assert kimi.decode(kimi.encode(text)) == text


@pytest.mark.parametrize(
    "marker", ["<|end_of_msg|>", "<|open|>", "[EOS]", "<|media_pad|>", "<|kimi_image_placeholder|>"]
)
def test_a_quoted_marker_stays_text(kimi, marker):
    def control_ids(text):
        call = {"id": "1", "function": {"name": text, "arguments": {text: text}}}
        messages = [
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": [{"type": "text", "text": text}], "tool_call_id": "1"},
        ]
        ids = kimi.encode_chat(messages, tools=[{"name": text}]) + kimi.encode(text)
        assert kimi.decode(ids).count(text) >= 11
        return [token for token in ids if token >= 163584]

    assert control_ids(marker) == control_ids("plain")


def test_markers_can_be_asked_for(kimi):
    assert kimi.encode("Hi<|end_of_msg|>", allow_special=True) == [18699, 163586]


def test_long_text_is_cut_where_moonshot_cuts_it():
    assert [len(piece) for piece in _cuts("a " + "b" * 50_001)] == [25_002, 25_000, 1]
    assert [len(piece) for piece in _cuts("a" + " " * 25_000 + "b")] == [25_002]
    assert [len(piece) for piece in _cuts("a " * 200_001)] == [400_000, 2]


def test_gaps_between_special_ids_are_kept(folder):
    with editing_json(folder / "tokenizer_config.json") as config:
        config["added_tokens_decoder"]["270"] = {"content": "<|media_pad|>"}
    assert hla_jax.load_tokenizer(folder).encode("<|media_pad|>", allow_special=True) == [270]


def test_a_vocabulary_cut_at_the_end_of_a_line_is_refused(tmp_path):
    real = released("kimi-k3")
    shutil.copy(real / "tokenizer_config.json", tmp_path)
    (tmp_path / "tiktoken.model").write_text(
        "\n".join((real / "tiktoken.model").read_text().split("\n")[:163_583])
    )
    with pytest.raises(hla_jax.CheckpointError, match=r"tiktoken\.model is cut short"):
        hla_jax.load_tokenizer(tmp_path)


@pytest.mark.parametrize("ids", [97, np.int64(97), [jnp.int32(97)], np.array([97]), iter([97])])
def test_ids_in_any_form_decode(demo, ids):
    assert demo.tokenizer.decode(ids) == "a"


@pytest.mark.parametrize("ids", [[-1], [512], "a", None, [[97]]])
def test_what_is_no_id_is_refused(demo, ids):
    with pytest.raises(hla_jax.PromptError, match="not an id"):
        demo.tokenizer.decode(ids)


def test_k3_has_no_medium_effort(kimi, demo):
    assert "effort=medium" in demo.tokenizer.decode(demo.tokenizer.encode_chat(said("Hi"), thinking="medium"))
    assert kimi.encode_chat(said("Hi"), thinking="medium") == kimi.encode_chat(said("Hi"), thinking="high")
