"""Puts messages into the form that Jinja templates read, and into the simpler ones that some insist on."""

import dataclasses
from typing import Any

from hla_jax.prompts.calls.call_format import CallFormat
from hla_jax.prompts.messages import Message


def for_template(message: Message, call_format: CallFormat) -> dict[str, Any]:
    """Returns a message as the dict that a chat template reads."""
    texts = [part for part in message.parts if isinstance(part, str)]
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in message.parts
    ]
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | ({"id": call_id} if (call_id := call_format.id_for_template(call.id)) else {})
        for call in message.calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": call_format.id_for_template(message.call_id) if message.role == "tool" else None,
    }
    content = "".join(texts) if len(texts) == len(parts) else parts
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": content, **present}


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins all system messages into a first one, with blank lines between them."""
    parts = [part for each in messages if each.role == "system" for part in ("\n\n", *each.parts)]
    return [Message("system", tuple(parts[1:])), *(each for each in messages if each.role != "system")]


def with_object_arguments(messages: list[Message]) -> list[Message]:
    """Empties the arguments that are not a JSON object, such as those of a call that was cut off."""

    def mended(message: Message) -> Message:
        calls = (
            dataclasses.replace(c, arguments={}) if isinstance(c.arguments, str) else c for c in message.calls
        )
        return dataclasses.replace(message, calls=tuple(calls))

    return list(map(mended, messages))


def with_single_calls(messages: list[Message]) -> list[Message]:
    """Gives each call a turn of its own, which its result follows, as Llama 3's templates need."""
    split: list[Message] = []
    later: list[Message] = []
    for message in messages:
        if message.role != "tool":
            split += later
            later = [Message("assistant", (), calls=(call,)) for call in message.calls[1:]]
        elif later and split[-1].role == "tool":
            split.append(later.pop(0))
        split.append(dataclasses.replace(message, calls=message.calls[:1]))
    return split + later
