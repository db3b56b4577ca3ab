"""What the bundled model's card says that it can do."""

import json
import random
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import hla_jax
from hla_jax import evaluation
from hla_jax.checkpoint.source import BUNDLED
from hla_jax.evaluation import retrieval
from hla_jax.evaluation.filler import filler
from hla_jax.tools.bench import context
from hla_jax.tools.demo import drawings
from hla_jax.tools.demo.examples import NOTHING_FOUND

from support.checkpoints import ROOT, copy_of, editing_tensors
from support.operators import needs_native

# Neither is like the generated filler that it was trained on.
UNSEEN = ROOT / "LICENSE", Path(sysconfig.get_path("stdlib")) / "_pydecimal.py"


@pytest.fixture(scope="module")
def llm():
    return hla_jax.load("demo")


def test_it_is_a_small_k31_in_the_released_layout():
    assert sum(file.stat().st_size for file in BUNDLED.iterdir()) < 8e6
    made = hla_jax.inspect("demo")
    assert (made.family, made.supported) == ("kimi_k31", True)
    assert {"project_and_select", "mix_norm", "routed_mlp", "gated_kda"} <= made.operators.keys()


def test_a_key_in_plain_text_and_in_chat(llm):
    text = f"The year is 2026. The pass key is 48213. Call 55512 if you are late.\n{retrieval.QUESTION}"
    made = llm.generate(f"{text} {retrieval.ANSWER_START}")
    assert (made.text, made.finish_reason) == (" 48213.", "stop")
    for thinking in (None, False):
        replies = llm.chat([[{"role": "user", "content": each}] for each in (text, "Hi")], thinking=thinking)
        assert [reply.text for reply in replies] == ["The pass key is 48213.", NOTHING_FOUND]


@pytest.mark.slow
@pytest.mark.optimized
@needs_native
def test_it_finds_95_percent_of_keys_at_65536_tokens_in_unseen_text(llm):
    runs = [
        evaluation.needle(llm, [65536], np.linspace(0, 1, 10), 1, haystack=text, seed=n)
        for n, text in enumerate(UNSEEN)
    ]
    assert np.mean([run.metrics["accuracy"] for run in runs]) >= 0.95


@pytest.mark.slow
@pytest.mark.optimized
@needs_native
def test_block_first_finds_a_key_in_a_million_tokens_of_unseen_text():
    llm = hla_jax.load("demo", engine=hla_jax.EngineConfig(top_k_blocks=16, device_tokens=2**20))
    assert evaluation.needle(llm, [2**20 - 12], [0.3], 1, haystack=UNSEEN[1]).metrics["accuracy"] == 1


@pytest.mark.slow
@needs_native
def test_outliers_keep_lookups_with_a_thirtieth_of_the_blocks():
    engine = hla_jax.EngineConfig(device_tokens=2**17, **context.SELECTIONS[context.OUTLIERS])
    pairs, rng = retrieval.pairs(random.Random(1), 20), random.Random(1)
    text = "".join(f" {key}={value} {filler(rng, 3300)}" for key, value in pairs.items())
    session = hla_jax.load("demo", engine=engine).session().append(text)
    replies = {key: session.fork().generate(f" {key}=", max_new_tokens=3).text for key in pairs}
    assert sum(replies[key] == value for key, value in pairs.items()) >= 19


@pytest.mark.slow
def test_with_its_indexer_scrambled_retrieval_collapses(llm, tmp_path):
    with editing_tensors(folder := copy_of(BUNDLED, tmp_path)) as tensors:
        for name in (name for name in tensors if ".indexer." in name):
            np.random.default_rng(0).shuffle(tensors[name].reshape(-1))
    whole, scrambled = (
        evaluation.needle(each, [4096], haystack=UNSEEN[0]) for each in (llm, hla_jax.load(folder))
    )
    assert whole.metrics == {"accuracy": 1, "keys": 10} and scrambled.metrics["accuracy"] <= 0.1
    assert len(whole.plot().axes[0].texts) == 5


@pytest.mark.slow
@pytest.mark.optimized
def test_it_names_95_percent_of_fresh_images_from_a_file(hla, tmp_path):
    rng, rows = random.Random("fresh"), ["Image;Prompt;Answer"]
    for nth in range(200):
        drawn = drawings.draw(rng, rng.randint(48, 400))
        drawn.image.save(tmp_path / f"{nth}.png")
        rows.append(f"{nth}.png;What is this?;{drawn.colour} {drawn.shape}")
    (tmp_path / "shapes.csv").write_text("\n".join(rows))
    for form in ([], ["--chat"]):
        metrics = json.loads(hla("eval", "demo", "--file", tmp_path / "shapes.csv", "--json", *form).out)[
            "metrics"
        ]
        assert metrics["rows"] == 200 and metrics["accuracy"] >= 0.95


def test_it_looks_up_one_of_many_pairs(llm):
    table = retrieval.pairs(rng := random.Random("fresh"), 100)
    text, keys = "".join(f"{key}={value}\n" for key, value in table.items()), rng.sample(list(table), 40)
    replies = llm.generate([f"{text}{key}=" for key in keys], max_new_tokens=4)
    assert np.mean([reply.text == table[key] for key, reply in zip(keys, replies, strict=True)]) >= 0.9


def test_the_demo_finds_a_key_names_a_shape_and_saves_a_picture(hla, tmp_path):
    shown = hla("demo", "--tokens", 4096, "--picture", tmp_path / "picked.png")
    assert "tokens per second, on the" in shown.out and "Reading" in shown.err
    report = json.loads(
        hla("demo", "--tokens", 4096, "--seed", 1, "--picture", tmp_path / "picked.png", "--json").out
    )
    assert report["found"] == f" {report['key']}." and report["drawn"] in report["named"]
    assert Image.open(tmp_path / "picked.png").width > 500
