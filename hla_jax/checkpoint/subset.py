"""A release with only some of its layers."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from hla_jax.errors import ConfigError, brief
from hla_jax.families import Release


def with_layers(release: Release, layers: Any) -> Release:
    """Keeps only `layers`, a range or a slice such as "0:4", ":4" or "90:". Layers keep their numbers."""
    config, count = release.config, len(release.config.layers)
    if isinstance(layers, range) and layers.step == 1:
        layers = f"{layers.start}:{layers.stop}"
    text = layers.lstrip("\ufeff") if isinstance(layers, str) else ""
    match = re.fullmatch(r"\s*(\d{0,9})\s*:\s*(\d{0,9})\s*", text)
    kept = range(int(match[1] or 0), int(match[2] or count)) if match else range(0)
    if not kept or kept.stop > count:
        raise ConfigError(
            f'layers must be a run such as "0:{min(4, count)}" within 0:{count}, not {brief(layers)}'
        )
    if len(kept) == count:
        return release
    for index in kept:
        if (mixer := config.layers[index].mixer).indexer:
            break
        if mixer.reuses_selection:
            raise ConfigError(
                f"layer {index} reuses an earlier layer's selection, so layers must start earlier"
            )
    others = rf"(?!(?:{'|'.join(map(str, kept))})\D)\d+"
    unused = {others.join(map(re.escape, layout.layer_prefix.split("{}"))) for layout in release.layouts}
    part = dataclasses.replace(config, layers=config.layers[kept.start : kept.stop], first_layer=kept.start)
    return dataclasses.replace(release, config=part, unused=[*release.unused, *sorted(unused)])


def uses(release: Release) -> Callable[[str], bool]:
    """Returns a test of whether the tensor of a given name may be needed."""
    unused = re.compile("|".join(f"(?:{start})" for start in release.unused) or "(?!)")
    return lambda name: not unused.match(name)
