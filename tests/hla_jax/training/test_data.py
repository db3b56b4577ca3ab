"""Rows of training data, from lists and files, and their packing."""

import itertools
import json

import numpy as np
import pytest

import hla_jax
from hla_jax.training import Batches, Example, read_examples

from support.images import noise, saved

CHAT = [{"role": "user", "content": "Größe?"}, {"role": "assistant", "content": "Groß."}]
GOOD = [{"messages": CHAT}, {"text": "a\u2028b"}, {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}]


def listed(examples):
    return [(each.ids.tolist(), each.mask.tolist()) for each in examples]


def test_texts_and_ids_are_learnt_after_their_first_token(demo):
    padded = {"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}
    assert listed(read_examples(demo, ["ab", np.array([5, 6]), GOOD[2], padded])) == [
        ([97, 98, demo.tokenizer.special_ids["[EOS]"]], [False, True, True]),
        ([5, 6], [False, True]),
        ([5, 6, 7], [False, False, True]),
        ([5, 6], [False, True]),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_like_a_list_however_it_was_saved(demo, tmp_path, encoding):
    rows = [{f"{name.title()} ": value for name, value in row.items()} | {"tools": None} for row in GOOD]
    lines = "".join(f" {json.dumps(row, ensure_ascii=False)}\r\n\r\n" for row in rows)
    (file := tmp_path / "data.jsonl").write_bytes(lines.encode(encoding))
    assert listed(read_examples(demo, file)) == listed(read_examples(demo, GOOD))


BAD = {
    "needs one of messages, text and input_ids, and has ['prompt']": {"prompt": "a"},
    "and has ['text', 'messages']": {"text": "a", "messages": CHAT},
    "a chat is a list of messages": CHAT[0],
    "no reply of the assistant": CHAT[:1],
    "messages[1] has no content": [CHAT[0], {"role": "assistant", "contnet": "a"}],
    "has the role 'bot'": [CHAT[0], {"role": "bot", "content": "a"}],
    "not blank": " ",
    "id 999, at position 1, is outside": [1, 999],
    "2.5, at position 1, is not a token id": [1, 2.5],
    "no token to predict": [1],
    "is empty": [],
    "labels[0] is 2, but must be the token there": {"input_ids": [1, 2], "labels": [2, -100]},
    "labels must be 2 integers": {"input_ids": [1, 2], "labels": [2]},
    "attention_mask has 2, not 0 or 1": {"input_ids": [1, 2, 3, 4], "attention_mask": [1, 1, 2, 2]},
    "has 900 tokens, and sequence_length is 800": [1] * 900,
    "absent.png": {"messages": CHAT, "images": ["absent.png"]},
    "not None": None,
}


@pytest.mark.parametrize("problem", BAD)
def test_a_bad_row_is_named_by_its_index_or_line(demo, tmp_path, problem):
    rows, file = [GOOD[0], BAD[problem], GOOD[1]], tmp_path / "data.jsonl"
    file.write_text("\n\n".join(map(json.dumps, rows)))
    for source, name in ((rows, "examples[1]: "), (file, f"{file}, line 3: ")):
        with pytest.raises(hla_jax.PromptError) as caught:
            read_examples(demo, source, 800)
        assert str(caught.value).startswith(name) and problem in str(caught.value)


def test_broken_json_is_named_with_the_other_problems(demo, tmp_path):
    (file := tmp_path / "data.jsonl").write_text('{"text": "a"}\n{"text": \n' + "{}\n" * 12)
    with pytest.raises(hla_jax.PromptError, match=r"(?s)line 2: it is not valid JSON.*line 11.*and 3 more"):
        read_examples(demo, file)
    file.write_text('{"text": "a", "text": "b"}')
    with pytest.raises(hla_jax.PromptError, match="line 1: 'text' is given twice"):
        read_examples(demo, file)
    file.write_text(json.dumps(GOOD[0], indent=2))
    with pytest.raises(hla_jax.PromptError, match="has indented JSON"):
        read_examples(demo, file)
    for rows, indent in itertools.product((GOOD, [{"id": 1} | GOOD[0]], [CHAT], ["ab"]), (None, 2)):
        file.write_text(json.dumps(rows, indent=indent))
        with pytest.raises(hla_jax.PromptError, match="is a JSON list"):
            read_examples(demo, file)
    for examples in ("one text", GOOD[0], None, []):
        with pytest.raises(hla_jax.PromptError, match=r"examples (must be a list|has no rows)"):
            read_examples(demo, examples)


def test_a_line_may_be_a_bare_chat_and_a_row_a_range(demo, tmp_path):
    chat = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, CHAT[1]]
    (file := tmp_path / "data.jsonl").write_text(f"{json.dumps(chat)}\n[5, 6, 7]")
    assert listed(read_examples(demo, file)) == listed(read_examples(demo, [chat, range(5, 8)]))


def test_a_tables_column_names_and_unparsed_lines_are_not_learnt_unnoticed(demo, caplog):
    class Frame:
        columns = ("text",)

        def __iter__(self):
            return iter(self.columns)

    with pytest.raises(hla_jax.PromptError, match="examples is a table"):
        read_examples(demo, Frame())
    read_examples(demo, ["{a}", json.dumps(GOOD[0])])
    assert "examples[1] is a string that looks like JSON" in caplog.text


def test_a_messages_weight_has_any_case_and_its_unknown_fields_are_named(demo, caplog):
    def chat(**fields):
        return listed(read_examples(demo, [[CHAT[0], CHAT[1] | fields, *CHAT]]))

    assert chat(Weight=0) == chat(weight=0) != chat() and not caplog.text
    chat(train=False)
    assert "a message's train" in caplog.text


def test_an_image_is_found_beside_its_file_and_is_not_predicted(demo, tmp_path):
    (tmp_path / "a.png").write_bytes(saved(noise(0)))
    (file := tmp_path / "data.jsonl").write_text(json.dumps({"messages": CHAT, "images": ["a.png"]}))
    (shown,), (plain,) = read_examples(demo, file), read_examples(demo, [CHAT])
    prompt = demo.engine.prompts.read_chat(CHAT[:1], images=[noise(0)]).tokens
    assert shown.ids[~shown.mask].tolist() == prompt.ids and shown.images[0].start == prompt.images[0].start
    assert shown.ids[shown.mask].tolist() == plain.ids[plain.mask].tolist()


def test_an_epoch_has_each_example_once_in_rows_that_are_nearly_full():
    sizes = np.random.default_rng(0).integers(2, 90, 300)
    examples = [Example(1000 * n + np.arange(size), np.arange(size) % 3 > 0) for n, size in enumerate(sizes)]
    batches, orders = Batches(examples, 256), []
    assert sizes.sum() > 0.95 * 256 * batches.steps_per_epoch
    for epoch in range(2):
        seen = []
        for step in range(batches.steps_per_epoch):
            batch = batches[epoch * batches.steps_per_epoch + step]
            (ids,), (segments,), (learnt,) = batch.ids, batch.segment_ids, batch.weights > 0
            seen += [ids[segments == number].tolist() for number in range(1, segments.max() + 1)]
            assert (
                learnt == (segments > 0) & ((ids + 1) % 1000 % 3 > 0) & (np.roll(ids, -1) == ids + 1)
            ).all()
            assert (batch.targets[0] == ids + 1)[learnt].all() and batch.weights.sum() == pytest.approx(1)
            assert len(set(segments)) <= batch.max_segments
        assert sorted(seen) == [each.ids.tolist() for each in examples]
        orders.append(seen)
    assert orders[0] != orders[1]
    assert Batches(examples, packing=False, batch_size=7).steps_per_epoch == 43
