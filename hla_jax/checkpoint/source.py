"""Resolves a checkpoint's path or Hugging Face id to a local folder."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from hla_jax.checkpoint import disk
from hla_jax.checkpoint.destination import PARTIAL
from hla_jax.checkpoint.shards import INDEX, filter_index, read_index
from hla_jax.errors import CheckpointError, brief
from hla_jax.files import expanded

DEMO, BUNDLED = "demo", Path(__file__).parents[1] / "demo"
# Code that comes with a checkpoint is never fetched or run.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
]
# We read none of these, but a converted checkpoint keeps them for other programs.
_ALSO_KEPT = [
    "added_tokens.json",
    "merges.txt",
    "tokenizer.model",
    "vocab.json",
    "video_preprocessor_config.json",
    "additional_chat_templates/*.jinja",
    "LICENSE*",
    "NOTICE*",
]
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)


@dataclass(frozen=True)
class Source:
    """A folder with the config and tokenizer files. Hub weights are fetched once they are known to fit."""

    folder: Path
    hub_id: str | None = None

    def fetch_index(self) -> None:
        if self.hub_id:
            _download(self.hub_id, self.folder.name, [INDEX])

    def fetch_weights(self, wanted: Callable[[str], bool] | None = None) -> None:
        if self.hub_id:
            commit = self.folder.name
            _download(self.hub_id, commit, [INDEX, "model.safetensors", *_ALSO_KEPT])
            if places := read_index(self.folder):
                _download(self.hub_id, commit, sorted(set(filter_index(places, wanted).values())))


@contextlib.contextmanager
def open_source(source: str | os.PathLike[str]) -> Iterator[Source]:
    if not isinstance(source, str | os.PathLike) or not str(source).strip() or "\0" in str(source):
        raise CheckpointError(
            f"the source must be a folder, a Hugging Face id or {DEMO!r}, not {brief(source)}"
        )
    if source == DEMO:
        yield Source(BUNDLED)
        return
    folder = expanded(source)
    hub = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if os.path.isdir(folder):  # noqa: PTH112 (Path's form raises on a name that is too long)
        yield Source(folder)
    elif os.path.lexists(folder):
        raise CheckpointError(f"{folder} is not a folder; name the checkpoint's folder")
    elif os.path.lexists(f"{os.path.realpath(folder)}{PARTIAL}"):
        raise CheckpointError(f"{folder} is not whole: the conversion or save that makes it has not finished")
    elif hub:
        yield Source(_download(hub[1], hub[2], _SMALL_FILES), hub[1])
    else:
        raise CheckpointError(f"there is no folder {folder}, and that is not a Hugging Face id (owner/name)")


@contextlib.contextmanager
def open_config(source: str | os.PathLike[str]) -> Iterator[tuple[Path, Source | None]]:
    """Takes a config file or a checkpoint. Yields the config's path, and the checkpoint if there is one."""
    if isinstance(source, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(source)):  # noqa: PTH111, PTH113
        yield Path(path), None
        return
    with open_source(source) as opened:
        yield opened.folder / "config.json", opened


def read_small_files(folder: Path) -> dict[str, bytes]:
    """Reads the files that go with the weights: config, tokenizer, processor, templates and licence."""
    paths = sorted({path for pattern in (*_SMALL_FILES, *_ALSO_KEPT) for path in folder.glob(pattern)})
    return {path.relative_to(folder).as_posix(): disk.read_bytes(path) for path in paths if path.is_file()}


def write_small_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes the config last, since nothing loads without it."""
    for name in sorted(files, key=lambda name: name == "config.json"):
        disk.write_file(folder / name, files[name])


def _download(hub_id: str, revision: str | None, files: list[str]) -> Path:
    import huggingface_hub  # slow to import

    try:
        return Path(huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=files))
    except Exception as cause:  # the hub's and its HTTP client's errors share no base
        reason = str(cause).strip().partition("\n")[0]
        raise CheckpointError(
            f"{hub_id} is not a folder here, and Hugging Face did not give it: {reason}"
        ) from cause
