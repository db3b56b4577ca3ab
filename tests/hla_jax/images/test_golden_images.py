"""Images and clips against the outputs of Moonshot's code."""

import numpy as np
import pytest

from hla_jax.prompts.pictures import Picture

from support.checkpoints import golden, load_small, within
from support.images import noise, picture_of
from support.operators import every_engine_backend

pytestmark = pytest.mark.optimized
every_case = pytest.mark.parametrize(
    ("family", "kind"), [(f, k) for f in ("kimi-k3.1", "kimi-k3") for k in ("f32", "mxfp4")]
)


def in_tower_order(patches, grid):
    """The reference has them row by row."""
    frames, rows, columns = grid
    return patches.reshape(frames, rows // 2, 2, columns // 2, 2, -1).swapaxes(2, 3).reshape(len(patches), -1)


@every_case
def test_pixels(family, kind):
    folder, expected = golden(family, kind, "image")
    llm, start = load_small(folder), 0
    for name, grid in zip(("image_0", "image_1"), expected["grid_thws"], strict=True):
        picture = picture_of(llm, expected[name])
        assert picture.grid == tuple(grid)
        theirs = expected["pixel_values"][start : (start := start + grid.prod())]
        within(picture.patches(), in_tower_order(theirs, grid), 1e-6)


@every_engine_backend
@every_case
def test_features_of_images_and_of_a_clip_and_the_logits(family, kind, backend, monkeypatch):
    folder, expected = golden(family, kind, "image")
    llm, images = load_small(folder, backend, step_tokens=16), [expected["image_0"], expected["image_1"]]
    within(np.concatenate(list(map(llm.image_features, images))), expected["image_features"], 2e-5)
    assert llm.engine.prompts.read(expected["input_ids"], images).ids == expected["expanded_ids"].tolist()
    within(llm.logits(expected["input_ids"], images), expected["logits"])

    # The reference's clip is normalised noise, which no 8-bit frames give.
    (grid,), theirs = expected["clip_grid_thws"], expected["clip_pixel_values"]
    monkeypatch.setattr(Picture, "patches", lambda self: in_tower_order(theirs, grid))
    within(llm.image_features([noise(frame, 28, 56) for frame in range(3)]), expected["clip_features"], 2e-5)


def test_a_clips_patches_are_those_of_its_frames_in_order():
    llm, frames = load_small(golden()[0]), [noise(frame, 28, 56) for frame in range(3)]
    each = np.concatenate([picture_of(llm, frame).patches() for frame in frames])
    for clip in (frames, np.stack(frames)):
        np.testing.assert_array_equal(picture_of(llm, clip).patches(), each)
