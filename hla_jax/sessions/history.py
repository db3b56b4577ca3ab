"""A session's chat messages. Their images are kept as `Picture`s, since a file may change or be read once."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hla_jax.errors import CheckpointError, PromptError, brief
from hla_jax.prompts.inputs import Span
from hla_jax.prompts.messages import is_list, listed_images
from hla_jax.prompts.pictures import Picture

History = Sequence[dict[str, Any]]
ReadPicture = Callable[[Any, str], Picture]
_IMAGE_TYPES = "image", "image_url", "video"


def copy_messages(value: Any) -> Any:
    """Copies the dicts and lists of messages, so that a caller's later changes do not reach a session."""
    if isinstance(value, Mapping):
        return {key: copy_messages(each) for key, each in value.items()}
    return list(map(copy_messages, value)) if is_list(value) else value


def whole_conversation(history: History, messages: Any, images: Any, read: ReadPicture) -> list[Any]:
    """Returns the whole conversation, with every image in its message. `messages` may include `history`."""
    if not is_list(messages) or not messages or not all(isinstance(each, Mapping) for each in messages):
        raise PromptError(f"messages must be a list of at least one message (a dict), not {brief(messages)}")
    is_whole = list(map(_gist, messages[: len(history)])) == list(map(_gist, history))
    conversation = copy_messages(messages if is_whole else [*history, *messages])
    _place_images(conversation, listed_images(images), read)
    return conversation


def _gist(message: Mapping[str, Any]) -> tuple[Any, ...]:
    """Returns a message's role and text. Clients often send a turn back without its reasoning or ids."""
    texts = (part.get("text") for part in _parts(message) if part.get("type") == "text")
    text = "".join(map(str, texts)) if is_list(content := message.get("content")) else str(content or "")
    return message.get("role"), text.strip()


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message["content"] if is_list(message.get("content")) else ()
    return [part for part in content if isinstance(part, Mapping)]


def _image_parts(conversation: History) -> Iterator[tuple[dict[str, Any], str]]:
    for index, message in enumerate(conversation):
        for part in _parts(message):
            if part.get("type") in _IMAGE_TYPES:
                yield part, f"an image of messages[{index}]"


def _source(part: Mapping[str, Any]) -> Any:
    source = next((part[key] for key in (part["type"], "url", "path") if part.get(key) is not None), None)
    return source.get("url", source) if isinstance(source, Mapping) else source


def _place_images(conversation: History, images: Sequence[Any], read: ReadPicture) -> None:
    """Puts `images` where `LLM.chat` does: in the empty image parts, or before the last user message."""
    empty = [part for part, _ in _image_parts(conversation) if _source(part) is None]
    users = [message for message in conversation if str(message.get("role")).strip().lower() == "user"]
    if images and users and not empty:
        empty, content = [{"type": "image"} for _ in images], users[-1].get("content")
        parts: Any = content if is_list(content) else [{"type": "text", "text": content}]
        users[-1]["content"] = [*empty, *parts]
    if len(empty) != len(images):
        raise PromptError(f"the messages have places for {len(empty)} images, but `images` has {len(images)}")
    for index, (part, image) in enumerate(zip(empty, images, strict=True)):
        part[part["type"]] = read(image, f"images[{index}]")
    for part, where in _image_parts(conversation):
        picture = read(_source(part), where)
        part.clear()
        part.update(type="image", image=picture)


def to_json(history: History, images: Sequence[Span]) -> bytes:
    """Writes each picture as its index among `images`."""
    numbers = {(each.size, each.digest): nth for nth, (_, each) in enumerate(images)}
    messages = copy_messages(history)
    for part, _ in _image_parts(messages):
        part["image"] = numbers[part["image"].size, part["image"].digest]
    try:
        return json.dumps(messages).encode()
    except (TypeError, ValueError) as cause:
        raise CheckpointError(f"the session's messages cannot be saved as JSON: {cause}") from None


def from_json(data: bytes, images: Sequence[Span]) -> History:
    messages = json.loads(data)
    if not is_list(messages) or not all(isinstance(each, dict) for each in messages):
        raise ValueError("its messages are not a list of objects")
    pictures = {nth: span.picture for nth, span in enumerate(images)}
    for part, _ in _image_parts(messages):
        part["image"] = pictures[part["image"]]
    return messages
