"""A reference's activations for one prompt, and their `.npz` file. docs/release-day.md has the format."""

import itertools
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hla_jax import memory, outline
from hla_jax.analysis.difference import changed_settings
from hla_jax.config import HyperConnections, ModelConfig
from hla_jax.display import format_ranges
from hla_jax.errors import CheckpointError, ConfigError, HlaError, brief
from hla_jax.families.settings import MAX_LAYERS
from hla_jax.files import refuse_lfs_pointer, replacing
from hla_jax.llm import LLM
from hla_jax.prompts.image_files import is_clip, read_image
from hla_jax.prompts.inputs import Prompt

FORMAT, GREEDY_TOKENS = 1, 12
Arrays = dict[str, np.ndarray]
_SELECTIONS = "index_ids", "expert_ids"
_DTYPES = dict.fromkeys(("float32", "fp32", "float64"), "float32")
_DTYPES |= dict.fromkeys(("bfloat16", "bf16", "float16", "fp16"), "bfloat16")
_NUMBERS = "layers.", "logits", "final_hidden", "embedded", "greedy_logits", "image_features"


@dataclass(frozen=True)
class Recording:
    name: str
    arrays: Mapping[str, np.ndarray]

    @property
    def prompt(self) -> list[int]:
        """The token ids, with one placeholder for each image."""
        return self.arrays["input_ids"].tolist()

    @property
    def images(self) -> list[Any]:
        keys = itertools.takewhile(self.arrays.__contains__, map("image_{}".format, itertools.count()))
        return [list(x) if x.ndim == 4 else x for x in map(self.arrays.__getitem__, keys)]

    @property
    def layers(self) -> list[int]:
        return sorted({int(match[1]) for key in self.arrays if (match := re.match(r"layers\.(\d+)\.", key))})

    @property
    def in_float32(self) -> bool:
        return str(self.arrays.get("dtype", "float32")) == "float32"

    def ran(self, whole: ModelConfig) -> range:
        """The layers that the reference had loaded."""
        bounds = self.arrays.get("loaded_layers")
        return whole.numbers if bounds is None else range(*bounds.tolist())

    def of_layer(self, number: int) -> Arrays:
        start = f"layers.{number}."
        return {key.removeprefix(start): x for key, x in self.arrays.items() if key.startswith(start)}

    def require_same_model(self, config: ModelConfig, whole: ModelConfig, tokens: int) -> None:
        """Raises if this is another model's recording. `config` has the loaded layers, and `whole` all."""
        refuse_differences(self.name, self._differences(config, whole, tokens))

    def _differences(self, config: ModelConfig, whole: ModelConfig, tokens: int) -> Iterator[str]:
        if "model" in self.arrays:
            yield from changed_parts(_saved_parts(self), architecture(whole))
        loaded, ran = config.numbers, self.ran(whole)
        if not set(loaded) <= set(ran) or not set(self.layers) <= set(whole.numbers):
            theirs = ran if "loaded_layers" in self.arrays else self.layers
            yield f"it has layers {format_ranges(theirs)}, and this model {format_ranges(loaded)}"
        shapes = dict(_shapes(whole, tokens))
        selects = any(key.endswith(_SELECTIONS) for key in self.arrays)
        required = {f"layers.{number}.{name}" for number in self.layers for name in _SELECTIONS if selects}
        for key, shape in shapes.items():
            if key in self.arrays and shape is None:
                yield f"it has {key}, which this model lacks"
            elif key in self.arrays and self.arrays[key].shape != shape:
                yield f"its {key} has shape {list(self.arrays[key].shape)}, not {list(shape or ())}"
            elif key not in self.arrays and shape and key in required:
                yield f"it lacks {key}, which this model has"


def changed_parts(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> Iterator[str]:
    for name in {**theirs, **ours}:
        if (name in theirs) != (name in ours):
            yield f"only {'it' if name in theirs else 'this model'} has: {name}"
        else:
            yield from (f"{name}: {each}" for each in changed_settings(theirs[name], ours[name]))


def refuse_differences(name: str, differences: Iterator[str]) -> None:
    if found := list(itertools.islice(differences, 8)):
        raise ConfigError("\n  ".join([f"{name} is from another model:", *found]))


def record(llm: LLM, prompt: Prompt, images: Sequence[Any] = ()) -> Arrays:
    read, config = llm.engine.prompts.read(prompt, images), llm.model.config
    repeats = {at for span in read.images for at in range(span.start + 1, span.stop)}
    ids = [token for at, token in enumerate(read.ids) if at not in repeats]
    trace = llm.trace(ids, images)
    arrays = {name: getattr(trace, name) for name in ("logits", "final_hidden", "embedded")}
    for number, layer in enumerate(trace.layers, config.first_layer):
        arrays |= {f"layers.{number}.{name}": x for name, x in vars(layer).items() if x is not None}
    count = min(GREEDY_TOKENS, llm.context_limit - len(read.ids))
    greedy = llm.generate(ids, images, count, ignore_eos=True).tokens
    if greedy and not (images and llm.engine.prompts.image_format.placeholder_id in greedy):  # type: ignore[union-attr]
        logits = llm.logits(ids + greedy[:-1], images)[-len(greedy) :]
        arrays |= {"greedy_ids": greedy, "greedy_logits": logits}
    arrays |= {f"image_{nth}": _pixels(image) for nth, image in enumerate(images)}
    header = {"format": FORMAT, "dtype": llm.model.dtype, "model": json.dumps(architecture(llm.origin.whole))}
    arrays["loaded_layers"] = config.numbers.start, config.numbers.stop
    return {key: np.asarray(x) for key, x in (arrays | header | {"input_ids": ids}).items()}


def save_trace(llm: LLM, path: str | os.PathLike[str], prompt: Prompt, images: Sequence[Any] = ()) -> None:
    """Writes everything that `verify` compares for this prompt to an `.npz` file."""
    with replacing(Path(path)) as file:
        np.savez(file, allow_pickle=False, **record(llm, prompt, images))


def read_recording(path: Path) -> Recording:
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        memory.require_room(f"the trace {path}", size, memory.host_bytes())
        with np.load(path, allow_pickle=False) as saved:
            return parse_recording(str(path), dict(saved))
    except HlaError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as cause:
        reason = getattr(cause, "strerror", "") or cause
        raise CheckpointError(f"cannot read {path} as a trace: {reason}") from None


def parse_recording(name: str, given: Mapping[str, Any]) -> Recording:
    arrays = {str(key).strip().lower(): np.asarray(x) for key, x in given.items()}
    version, dtype = (
        " ".join(arrays.get(key, np.array(default)).astype(str).ravel()).strip().lower()
        for key, default in (("format", FORMAT), ("dtype", "float32"))
    )
    if version.removesuffix(".0") != str(FORMAT):
        raise CheckpointError(f"{name} has format {version}, and this hla-jax reads {FORMAT}; upgrade it")
    if (known := _DTYPES.get(dtype.rpartition(".")[2])) is None:
        raise CheckpointError(f"in {name}, dtype must be float32 or bfloat16, not {brief(dtype)}")
    arrays["dtype"], run = np.array(known), arrays.get("loaded_layers", np.arange(2))
    if run.shape != (2,) or run.dtype.kind not in "iu" or not 0 <= run[0] < run[1] <= MAX_LAYERS:
        raise CheckpointError(f"in {name}, loaded_layers must be a start and a stop, such as [0, 4]")
    if "input_ids" not in arrays or not (ids := arrays["input_ids"]).size or ids.ndim != 1:
        raise CheckpointError(f"{name} needs input_ids: one sequence of token ids, with no batch axis")
    for key, x in arrays.items():
        if key.endswith("_ids") and x.dtype.kind not in "iu":
            raise CheckpointError(f"in {name}, {key} must be integers, not {x.dtype}")
        if key.startswith(_NUMBERS) and (x.dtype.kind not in "fiu" or np.isnan(x).any()):
            raise CheckpointError(f"in {name}, {key} must be numbers, with no NaN; save it as float32")
    return Recording(name, arrays)


def architecture(config: ModelConfig) -> dict[str, dict[str, Any]]:
    """Describes the model's parts as JSON values, without the weight format or the vision tower."""
    parts = json.loads(json.dumps(outline.parts(config)))
    parts.pop("vision tower", None)
    return {name: {key: x for key, x in part.items() if key != "mxfp4"} for name, part in parts.items()}


def _saved_parts(recording: Recording) -> dict[str, dict[str, Any]]:
    try:
        return {name: dict(part) for name, part in json.loads(str(recording.arrays["model"])).items()}
    except (ValueError, TypeError, AttributeError):
        raise CheckpointError(
            f"{recording.name} is damaged: its description of the model is not valid"
        ) from None


def _pixels(image: Any) -> np.ndarray:
    if is_clip(image):
        return np.stack(list(map(_pixels, image)))
    opened = read_image(image, "an image")
    return np.asarray(opened.convert("RGBA" if opened.has_transparency_data else "RGB"))


def _shapes(config: ModelConfig, tokens: int) -> Iterator[tuple[str, tuple[int, ...] | None]]:
    """Yields each array's name and expected shape, or None if the model has no such array."""
    rows = tokens, config.width
    yield from {"logits": (tokens, config.vocab_size), "final_hidden": rows, "embedded": rows}.items()
    streams = [config.residuals.streams] if isinstance(config.residuals, HyperConnections) else []
    selection = None
    for number, layer in enumerate(config.layers):
        mixer, part = layer.mixer, layer.feed_forward
        indexer, picks = mixer.indexer, (tokens, part.active) if part.active else None
        selection = (tokens, indexer.most_selected) if indexer else selection
        shapes = dict.fromkeys(("attn_in", "attn_out", "ffn_in", "ffn_out"), rows) | {
            "hidden": (tokens, *streams, config.width),
            "expert_ids": picks,
            "expert_weights": picks,
            "index_ids": selection if indexer or mixer.reuses_selection else None,
            "kda_state": mixer.state_shape,
        }
        yield from ((f"layers.{number}.{name}", shape) for name, shape in shapes.items())
