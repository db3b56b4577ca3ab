"""Reads a cell's images: paths, base64, data URLs, bytes, or the structs of Hugging Face datasets."""

import base64
import os
import re
from pathlib import Path
from typing import Any

from hla_jax.errors import PromptError, brief
from hla_jax.evaluation.tables.cells import literal, text
from hla_jax.evaluation.tables.records import is_blank
from hla_jax.prompts.image_files import data_url_bytes

_MAX_PATH = 4096
_BASE64 = re.compile(r"[A-Za-z0-9+/\n]{32,}+=*")


def cell_images(value: Any, folder: Path) -> list[Path | bytes]:
    value = literal(value)
    if is_blank(value):
        return []
    if isinstance(value, list):
        return [image for item in value for image in cell_images(item, folder)]
    if isinstance(value, bytes):
        return [value]
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        return cell_images(value.get("bytes") or value.get("path"), folder)
    names = (name.strip() for name in text(value, "image").split("|"))
    return [_image(name, folder) for name in names if name]


def with_image_paths(messages: list[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
    """Makes the paths in the messages' image parts start from `folder`, like those of the image column."""

    def located(part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") not in ("image", "image_url"):
            return part
        source = next((part[key] for key in (part["type"], "url", "path") if key in part), None)
        source = source.get("url", source) if isinstance(source, dict) else source
        if not (images := cell_images(source, folder)):
            return part
        image = images[0]
        url = str(image) if isinstance(image, Path) else f"data:;base64,{base64.b64encode(image).decode()}"
        return {"type": "image", "image": url}

    return [
        each | {"content": list(map(located, each["content"]))}
        if isinstance(each.get("content"), list)
        else each
        for each in messages
    ]


def message_images(messages: list[dict[str, Any]]) -> list[Path | bytes]:
    """Returns the images of messages that `with_image_paths` has read."""
    parts = (part for each in messages if isinstance(each.get("content"), list) for part in each["content"])
    sources = [part.get("image") for part in parts if isinstance(part, dict) and part.get("type") == "image"]
    return cell_images(sources, Path())


def _image(name: str, folder: Path) -> Path | bytes:
    if len(name) < _MAX_PATH and os.path.exists(folder / name):  # noqa: PTH110 (Path.exists may raise)
        return folder / name
    if name[:5].lower() == "data:":
        return data_url_bytes(name, "the image")
    if re.match("(?i)https?://", name):
        raise PromptError(
            f"the image {brief(name)} is a URL, and hla-jax fetches none; give a path or base64"
        )
    if _BASE64.fullmatch(name):
        try:
            return base64.b64decode(name + "==")
        except ValueError:
            raise PromptError(f"the image {brief(name, 40)} is neither a file nor whole base64") from None
    return folder / name.replace("\\", "/")
