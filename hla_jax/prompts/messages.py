"""Validates and normalises OpenAI-style messages."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hla_jax.errors import PromptError, brief
from hla_jax.prompts.calls.choice import ToolChoice
from hla_jax.prompts.output_format import ResponseFormat
from hla_jax.prompts.pictures import Outline
from hla_jax.prompts.thinking import read_thinking

ROLES = ("system", "user", "assistant", "tool")
PART_TYPES = ("text", "image", "image_url", "video")
_SET_BY_THE_CALL = "messages", "tools", "add_generation_prompt"

ReadImage = Callable[[Any, str], Outline]  # reads an image or a clip, given its name for errors
_EMPTY_PART = Outline((0, 0), 0)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any] | str  # a string if they are not a JSON object
    id: Any = None


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | Outline, ...]
    name: str | None = None
    tool: str | None = None  # in a tool result, the name of the tool that was called
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    tools: Sequence[Any] = ()
    call_id: Any = None


class Conversation(NamedTuple):
    messages: list[Message]
    tools: Sequence[Any]
    thinking: bool | str | None
    choice: ToolChoice  # among `tools` and those that messages declare
    response_format: ResponseFormat
    template_kwargs: Mapping[str, Any]
    add_generation_prompt: bool
    strict_thinking: bool  # a `thinking` that the format cannot express is an error, not a warning


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def listed_images(images: Any) -> Sequence[Any]:
    return () if images is None else images if is_list(images) else [images]


def read_conversation(
    messages: Any,
    tools: Any,
    thinking: Any,
    images: Any,
    read_image: ReadImage,
    *,
    tool_choice: Any = None,
    response_format: Any = None,
    parallel_tool_calls: Any = True,
    template_kwargs: Any = None,
    add_generation_prompt: bool = True,
    strict_thinking: bool = False,
) -> Conversation:
    variables = {} if template_kwargs is None else template_kwargs
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise PromptError(f"template_kwargs must map names to values, not {brief(variables)}")
    if taken := [name for name in variables if name in _SET_BY_THE_CALL]:
        raise PromptError(f"template_kwargs cannot set {taken[0]}, which comes from the call itself")
    thinking, variables = read_thinking(thinking, variables)
    read, tools = _messages(messages, listed_images(images), read_image), _tools(tools, "tools")
    declared = [*tools, *(tool for message in read for tool in message.tools)]
    choice, response = (
        ToolChoice.read(declared, tool_choice, parallel_tool_calls),
        ResponseFormat.read(response_format),
    )
    return Conversation(
        read, tools, thinking, choice, response, variables, add_generation_prompt, strict_thinking
    )


def _messages(messages: Any, images: Sequence[Any], read_image: ReadImage) -> list[Message]:
    """Reads the messages. Tool results are put in the order of their calls, and get their tools' names."""
    if not is_list(messages) or not messages:
        raise PromptError(f"messages must be a list of at least one message, not {brief(messages)}")
    read = [_message(message, f"messages[{index}]", read_image) for index, message in enumerate(messages)]
    read = _with_images(read, images, read_image)
    ordered: list[Message] = []
    calls: tuple[Call, ...] = ()
    answered = 0
    for are_results, group in itertools.groupby(read, lambda message: message.role == "tool"):
        run = list(group)
        if are_results:
            run = _match_results(run, calls, answered)
            answered += len(run)
        elif turns := [message for message in run if message.role == "assistant"]:
            calls, answered = turns[-1].calls, 0
        ordered += run
    return ordered


def _tools(tools: Any, where: str) -> Sequence[Any]:
    if tools is not None and not (is_list(tools) and all(isinstance(tool, Mapping) for tool in tools)):
        raise PromptError(f"{where} must be a list of tool descriptions (dicts), not {brief(tools)}")
    return tools or ()


def _message(message: Any, where: str, read_image: ReadImage) -> Message:
    if not isinstance(message, Mapping):
        raise PromptError(f"{where} must be a dict with a role and content, not {brief(message)}")
    role = str(message.get("role")).strip().lower()
    role = "system" if role == "developer" else role
    if role not in ROLES:
        raise PromptError(
            f"{where} has the role {brief(message.get('role'))}; choose from {', '.join(ROLES)}"
        )
    tools = _tools(message.get("tools"), f"{where}.tools") if role == "system" else ()
    if message.get("content") is None and role != "assistant" and not tools:
        raise PromptError(f"{where} has no content")
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    calls = message.get("tool_calls") or ()
    if not is_list(calls):
        raise PromptError(f"{where}.tool_calls must be a list, not {brief(calls)}")
    return Message(
        role=role,
        parts=_parts(message.get("content"), f"{where}.content", read_image),
        name=_text(message.get("tool") or message.get("name") or "", f"{where}.name") or None,
        reasoning=_text(reasoning, f"{where}.reasoning"),
        calls=tuple(_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)),
        tools=tools,
        call_id=message.get("tool_call_id"),
    )


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise PromptError(f"{where} must be text, not {brief(value)}")
    return value


def _parts(content: Any, where: str, read_image: ReadImage) -> tuple[Any, ...]:
    if not is_list(content):
        return () if content is None else (_text(content, where),)
    return tuple(_part(part, f"{where}[{index}]", read_image) for index, part in enumerate(content))


def _part(part: Any, where: str, read_image: ReadImage) -> Any:
    kind = part.get("type") if isinstance(part, Mapping) else part
    if not isinstance(part, Mapping) or kind not in PART_TYPES:
        raise PromptError(f"{where} is a part of type {brief(kind)}; choose from {', '.join(PART_TYPES)}")
    if kind == "text":
        return _text(part.get("text"), f"{where}.text")
    source = next((part[key] for key in (kind, "url", "path") if part.get(key) is not None), None)
    if isinstance(source, Mapping):
        source = _text(source.get("url"), f"{where}.{kind}.url")
    return _EMPTY_PART if source is None else read_image(source, where)


def _with_images(messages: list[Message], images: Sequence[Any], read_image: ReadImage) -> list[Message]:
    """Puts `images` into the empty image parts, or else at the start of the last user message."""
    empty = sum(part is _EMPTY_PART for message in messages for part in message.parts)
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    if images and users and not empty:
        last, empty = messages[users[-1]], len(images)
        messages[users[-1]] = dataclasses.replace(last, parts=(*[_EMPTY_PART] * empty, *last.parts))
    if empty != len(images):
        raise PromptError(f"the messages have places for {empty} images, but `images` has {len(images)}")
    given = (read_image(image, f"images[{index}]") for index, image in enumerate(images))
    for index, message in enumerate(messages):
        parts = tuple(next(given) if part is _EMPTY_PART else part for part in message.parts)
        messages[index] = dataclasses.replace(message, parts=parts)
    return messages


def _call(call: Any, where: str) -> Call:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise PromptError(f"{where} must name a function, but is {brief(call)}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, Mapping):
        arguments = dict(arguments)
    else:
        arguments = _parsed(arguments if isinstance(arguments, str) else json.dumps(arguments, default=str))
    return Call(_text(function["name"], f"{where}.name"), arguments, call.get("id"))


def _parsed(arguments: str) -> dict[str, Any] | str:
    try:
        parsed = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments
    return parsed if isinstance(parsed, dict) else {} if parsed is None else arguments


def _match_results(results: list[Message], calls: Sequence[Call], answered: int) -> list[Message]:
    """Matches results to calls by id if every id is known, and otherwise by position."""
    ids = [call.id for call in calls]
    if all(result.call_id is not None and result.call_id in ids for result in results):
        results = sorted(results, key=lambda result: ids.index(result.call_id))
        return [dataclasses.replace(result, tool=calls[ids.index(result.call_id)].name) for result in results]
    named = []
    for position, result in enumerate(results, answered):
        if result.name is None and position >= len(calls):
            raise PromptError(f"a tool result (tool_call_id {brief(result.call_id)}) answers no earlier call")
        named.append(dataclasses.replace(result, tool=result.name or calls[position].name))
    return named
