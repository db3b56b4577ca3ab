import json

import jax
import numpy as np
import pytest

import hla_jax
from hla_jax.checkpoint.description import describe_model
from hla_jax.checkpoint.source import BUNDLED
from hla_jax.families import read_release
from hla_jax.files import read_json
from hla_jax.tools.demo import losses, recipe, trainer, weights
from hla_jax.tools.demo.examples import Examples

from support.checkpoints import load_small, read_tensors, within


@pytest.fixture(scope="module")
def examples():
    return Examples(load_small("demo", device_tokens=2048).engine.prompts, 0)


def test_the_bundled_config_is_the_recipes():
    assert read_json(BUNDLED / "config.json") == recipe.demo_config()


def test_each_copied_target_is_at_its_origin(examples):
    copied = 0
    for stage in recipe.STAGES[1:]:
        for step in range(25):
            _, texts = examples.batch(stage, step)
            example, answer = np.nonzero(texts.origins >= 0)
            origins = texts.origins[example, answer]
            assert (texts.ids[example, origins] == texts.targets[example, answer]).all()
            assert (origins < texts.rows[example, answer]).all()
            copied += len(origins)
    assert copied > 10_000


def test_rounding_to_mxfp4_takes_the_nearest_code():
    matrix = np.random.default_rng(0).normal(size=(3, 4, 64)).astype(np.float32)
    packed = weights.to_mxfp4(matrix)
    scales = np.repeat(2.0 ** (np.asarray(packed.scale, int) - 127), 32, axis=-1)
    codes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nearest = np.abs(np.abs(matrix)[..., None] - scales[..., None] * codes).min(axis=-1)
    within(np.abs(packed.unpack() - matrix), nearest, 1e-6)
    assert (
        3
        < (np.abs(matrix) / scales).reshape(-1, 32).max(axis=1).min()
        <= (np.abs(matrix) / scales).max()
        <= 6
    )


@pytest.mark.slow
def test_training_computes_the_engines_function(examples, tmp_path):
    config = recipe.demo_config(quantised=False)
    config["text_config"]["dtype"] = "float32"
    model = describe_model(release := read_release(config))
    own = weights.init_weights(model, 0)
    for file in BUNDLED.glob("[tp]*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights.write_weights(tmp_path, release, own)
    llm, image = (
        load_small(tmp_path),
        np.random.default_rng(0).integers(256, size=(20, 36, 3), dtype=np.uint8),
    )
    trace, picture = (
        llm.trace("Which tokens does it read? " * 2, [image]),
        llm.engine.prompts.picture(image, ""),
    )

    @jax.jit
    def as_in_training(own):
        held, patches = weights.with_weights(model, own), np.pad(picture.patches(), [(0, 12), (0, 0)])
        logits, _ = losses.answer_logits(held, True, trace.embedded[:64], jax.numpy.arange(40, 64))
        return logits, losses._features(held, patches, jax.numpy.array(picture.grid))[: picture.tokens]

    logits, features = as_in_training(own)
    within(logits, trace.logits[40:64])
    within(features, llm.image_features(image))


@pytest.mark.slow
@pytest.mark.optimized
def test_a_stopped_run_gives_the_same_bits(tmp_path, monkeypatch):
    stages = [
        each._replace(steps=2, tokens=min(each.tokens, 256))
        for each in recipe.STAGES
        if each.name in ("tower", "indexer") or each.last
    ]
    monkeypatch.setattr(recipe, "STAGES", stages)
    monkeypatch.setattr(trainer, "_SAVED_EVERY", 1)
    seen = []

    def stop_twice(progress):
        seen.append(progress[:2])
        if seen[-1] in (("tower", 2), ("indexer", 1)):
            raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            hla_jax.train(tmp_path / "stopped", report=stop_twice)
    with pytest.raises(hla_jax.CheckpointError, match="is not whole"):
        hla_jax.load(tmp_path / "stopped")
    with pytest.raises(hla_jax.CheckpointError, match="unfinished run with other settings"):
        hla_jax.train(tmp_path / "stopped", seed=1)
    stopped, whole = hla_jax.train(tmp_path / "stopped", report=stop_twice), hla_jax.train(tmp_path / "whole")
    assert seen == [(stage.name, step) for stage in stages for step in (1, 2)]
    np.testing.assert_equal(
        *({name: x.tobytes() for name, x in read_tensors(each).items()} for each in (stopped, whole))
    )
    assert hla_jax.inspect(stopped).supported
    with pytest.raises(hla_jax.CheckpointError, match="exists"):
        hla_jax.train(whole)
