"""Turns prompts into the arrays that `Model.__call__` takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hla_jax.errors import PromptError
from hla_jax.layers.forward_pass import ImagePatches
from hla_jax.prompts.inputs import Tokens


def model_inputs(prompts: Sequence[Tokens]) -> dict[str, Any]:
    if not prompts:
        raise PromptError("there are no prompts")
    ids, images = np.zeros((len(prompts), max(len(each.ids) for each in prompts)), np.int32), []
    for row, prompt in enumerate(prompts):
        ids[row, : len(prompt.ids)] = prompt.ids
        for span in prompt.images:
            grid, columns = (
                np.array(span.picture.grid, np.int32),
                np.arange(span.start, span.stop, dtype=np.int32),
            )
            images.append(ImagePatches(span.picture.patches(), grid, np.int32(row), columns))
    return {"ids": ids, "images": images}
