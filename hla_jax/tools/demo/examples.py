"""Batches of generated examples. Each depends only on the seed, the stage and the step."""

import random
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hla_jax.evaluation import filler, retrieval
from hla_jax.prompts import kimi_chat
from hla_jax.prompts.inputs import PromptReader, Span, Tokens
from hla_jax.prompts.pictures import Picture
from hla_jax.tools.demo import drawings
from hla_jax.tools.demo.recipe import MAX_PATCHES, Stage

IMAGE = -2
NOTHING_FOUND = "I see no key and no image."
_IMAGE_PROMPTS = (
    "What is this?",
    "What is in the image?",
    "Name the colour and the shape.",
    "Describe it.",
    "",
)
_KEY = re.compile(r"The pass key is (\d{5})")
_DISTRACTORS = (
    *("The pass code is {}.", "The key is {}.", "the pass is {}", "The last key is {}.", "This key is {}."),
    *("The {word} is {}.", "The {word} key is {}.", "The pass {word} is {}.", "pass key", "is {}. ", "{}."),
    *("The pass key is {word}.", "There is a pass key in this text.", "key {}", "The password is {}."),
)


class Images(NamedTuple):
    patches: Float[np.ndarray, "images patches values"]
    grids: Int[np.ndarray, "images 3"]
    labels: Int[np.ndarray, "images 2"]  # the indices of the colour and the shape


class Text(NamedTuple):
    ids: Int[np.ndarray, "*batch tokens"]
    sources: Int[np.ndarray, "*batch tokens"]  # an image token's row in the image features, or -1
    rows: Int[np.ndarray, "*batch answers"]  # the positions that have a loss
    targets: Int[np.ndarray, "*batch answers"]  # their next tokens, padded with -1
    origins: Int[np.ndarray, "*batch answers"]
    """The position from which a target is copied; `IMAGE` if it is read from the image; otherwise -1."""


class _Example(NamedTuple):
    ids: list[int]
    labels: list[tuple[int, int, int]]  # (row, target, origin), as in `Text`


class Examples:
    def __init__(self, prompts: PromptReader, seed: int) -> None:
        self._prompts, self._seed = prompts, seed
        self._tokenizer = prompts.require_tokenizer("training")
        self._end = self._tokenizer.special_ids["[EOS]"]
        rng = random.Random(seed)
        self._corpus = [filler.filler(rng, 400_000, style).encode() for style in ("prose", *filler.STYLES)]

    def batch(self, stage: Stage, step: int) -> tuple[Images, Text | None]:
        rng = random.Random(f"{self._seed} {stage.name} {step}")
        if stage.name == "tower":
            return self._images([drawings.draw(rng, rng.randint(36, 96)) for _ in stage.tasks])[1], None
        tasks = stage.tasks
        drawn = [drawings.draw(rng, rng.randint(36, 160)) for task in tasks if "image" in task]
        pictures, images = self._images(drawn)
        ids = np.zeros((len(tasks), stage.tokens), np.int32)
        sources, labels = np.full_like(ids, -1), np.full((3, len(tasks), stage.answer_rows), -1, np.int32)
        numbers = iter(range(len(drawn)))
        for nth, task in enumerate(tasks):
            if "image" in task:
                number = next(numbers)
                example = self._caption(rng, drawn[number], pictures[number], "chat" in task, stage.tokens)
                places = np.flatnonzero(np.equal(example.ids, self._tokenizer.special_ids[kimi_chat.IMAGE]))
                sources[nth, places] = number * MAX_PATCHES // 4 + np.arange(len(places))
            elif task == "lookup":
                example = self._lookup(rng, stage.answer_rows, stage.tokens)
            else:
                example = self._pass_key(rng, task, stage.tokens)
            ids[nth, : len(example.ids)] = example.ids
            labels[:, nth, : len(example.labels)] = np.transpose(example.labels)
        return images, Text(ids, sources, np.maximum(labels[0], 0), *labels[1:])

    def prompt(self, rng: random.Random, task: str, tokens: int) -> tuple[Tokens, dict[int, int]]:
        """Returns an example without its last answer, and the origin of each row that predicts any answer."""
        spans = []
        if "image" in task:
            drawn = drawings.draw(rng, rng.randint(36, 160))
            picture = self._prompts.picture(drawn.image, "a drawing")
            ids, labels = self._caption(rng, drawn, picture, "chat" in task, tokens)
            spans.append(Span(ids.index(self._tokenizer.special_ids[kimi_chat.IMAGE]), picture))
        elif task == "lookup":
            ids, labels = self._lookup(rng, tokens, tokens)
        else:
            ids, labels = self._pass_key(rng, task, tokens)
        origins = {row: origin for row, _, origin in labels}
        last = max(row for row in origins if row - 1 not in origins)
        return Tokens(ids[: last + 1], spans), origins

    def _images(self, drawn: Sequence[drawings.Drawing]) -> tuple[list[Picture], Images]:
        pictures = [self._prompts.picture(each.image, "a drawing") for each in drawn]
        patches = np.zeros((len(drawn), MAX_PATCHES, pictures[0].format.vision.patch_values), np.float32)
        for padded, own in zip(patches, map(Picture.patches, pictures), strict=True):
            padded[: len(own)] = own
        classes = [
            (list(drawings.COLOURS).index(each.colour), drawings.SHAPES.index(each.shape)) for each in drawn
        ]
        return pictures, Images(patches, np.array([each.grid for each in pictures]), np.array(classes))

    def _filler(self, rng: random.Random, size: int) -> str:
        """Returns at most `size` bytes of filler, with distractors."""
        text = b""
        while len(text) < size:
            corpus, length = rng.choice(self._corpus), rng.randint(8, 160)
            start = rng.randrange(len(corpus) - length)
            text += corpus[start : start + length]
            if rng.random() < 0.35:
                miss = rng.choice(_DISTRACTORS).format(retrieval.pass_key(rng), word=filler.word(rng))
                text += f" {miss} ".encode()
        return re.sub(r"(?<=ss key is )\d", "x", text[: max(size, 0)].decode(errors="ignore"))

    def _pass_key(self, rng: random.Random, task: str, tokens: int) -> _Example:
        key, in_chat = retrieval.pass_key(rng), "chat" in task
        if "none" in task and rng.random() < 0.4:
            text = self._filler(rng, rng.choice([12, 40, tokens - 150]))
            text += rng.choice(["", retrieval.QUESTION])
            return self._chat(rng, text, (), NOTHING_FOUND, tokens)
        needle = retrieval.NEEDLE.format(key) + rng.choice([" ", " ", "\n", ""])
        if not in_chat and rng.random() < 0.1:
            needle += f" Remember it. {key} is the pass key. "
        needle = rng.choice([" ", " ", "\n", ""]) + needle
        question = rng.choice([" ", "\n", "\n\n", ""]) + retrieval.QUESTION
        room = tokens - len(needle + question) - (130 if in_chat else 24)
        text = self._filler(rng, rng.choice([room] * 5 + [rng.randint(0, room), rng.randint(0, 8)]))
        cut = rng.choice([0, len(text), *[rng.randint(0, len(text))] * 10])
        text = text[:cut] + needle + text[cut:] + question
        if in_chat:
            return self._chat(rng, text, (), retrieval.NEEDLE.format(key), tokens)
        prompt = text + rng.choice("   \n") + retrieval.ANSWER_START
        return _example(list(prompt.encode()), [*f" {key}.".encode(), self._end], tokens)

    def _lookup(self, rng: random.Random, rows: int, tokens: int) -> _Example:
        """A small alphabet gives keys that differ in one letter."""
        letters = "".join(rng.sample(string.ascii_lowercase, rng.choice([4, 6, 10, 26, 26])))
        asked, gap = min(rows // 4, tokens // 20), rng.choice(["\n", "\n", " ", ", ", "; "])
        room = tokens - asked * (7 + len(gap))
        count = rng.choice([1, 1, 1, rng.random()]) * room // (7 + len(gap))
        table = retrieval.pairs(rng, min(max(2, int(count)), len(letters) ** 3), letters)
        text = "".join(f"{key}={value}{gap}" for key, value in table.items())
        ids = list((text + self._filler(rng, room - len(text) - 1) + "\n"[: room - len(text)]).encode())
        labels = []
        for key in rng.sample(list(table), min(asked, len(table))):
            origin = text.index(f"{key}=") + 4
            labels += [(len(ids) + 3 + nth, ord(digit), origin + nth) for nth, digit in enumerate(table[key])]
            labels.append((len(ids) + 6, self._end, -1))
            ids += f"{key}={table[key]}{gap}".encode()
        return _Example(ids, labels)

    def _caption(
        self, rng: random.Random, drawn: drawings.Drawing, picture: Picture, in_chat: bool, tokens: int
    ) -> _Example:
        answer = f"{'An' if drawn.colour == 'orange' else 'A'} {drawn.colour} {drawn.shape}."
        any_question = filler.sentence(rng).strip()[-40:]
        question = rng.choice([*_IMAGE_PROMPTS, *[any_question] * 4]) + rng.choice(["", "", "", "\n"])
        size = rng.choice([rng.randint(30, 999), 224, rng.randint(1000, 4000)])  # the prompt states it
        stated = Picture((size, size * picture.size[1] // picture.size[0]), 1, picture.pixels, picture.format)
        if in_chat:
            ids, labels = self._chat(rng, question, [stated], answer, tokens)
        else:
            before = self._filler(rng, rng.choice([0, 0, tokens - 110]))
            prompt = self._prompts.read(before + picture.format.spellings[-1] + question, [stated]).ids
            ids, labels = _example(prompt, [*f" {answer}".encode(), self._end], tokens)
        start = "".join(map(chr, ids)).rindex(answer) - 1
        labels = [(row, target, IMAGE if 0 <= row - start < len(answer) else -1) for row, target, _ in labels]
        return _Example(ids, labels)

    def _chat(self, rng: random.Random, text: str, images: Any, answer: str, tokens: int) -> _Example:
        thinking = rng.choice([False, None])
        prompt = self._prompts.read_chat([{"role": "user", "content": text}], None, thinking, images).tokens
        opening = "" if thinking is False else "<|close|>think<|sep|><|open|>response<|sep|>"
        reply = f"{opening}{answer}<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"
        return _example(prompt.ids, self._tokenizer.encode(reply, allow_special=True), tokens)


def _example(prompt: list[int], answer: list[int], tokens: int) -> _Example:
    """Joins a prompt and its answer, truncating on the left to `tokens`."""
    ids = (prompt + answer[:-1])[-tokens:]
    origins, start = [-1] * len(answer), len(ids) - len(answer)
    places = [match.start(1) for match in _KEY.finditer("".join(map(chr, ids)))]
    if len(places) > 1:  # the needle, and the answer
        origins[places[-1] - start - 1 : places[-1] - start + 4] = range(places[0], places[0] + 5)
    return _Example(ids, list(zip(range(start, len(ids)), answer, origins, strict=True)))
