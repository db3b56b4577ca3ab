"""The chat format that a checkpoint defines by a Jinja template."""

import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hla_jax.errors import CheckpointError, PromptError, brief
from hla_jax.files import read_json, read_text
from hla_jax.prompts.escaping import MarkerEscaper
from hla_jax.prompts.messages import Conversation, Message
from hla_jax.prompts.replies import Reply
from hla_jax.prompts.sandbox import Template
from hla_jax.prompts.template_reply import TemplateReply, starts_in_reasoning
from hla_jax.prompts.vocabulary import CONFIG_FILE, Marker, Vocabulary

TEMPLATE_FILE = "chat_template.jinja"
_THINKING_FLAGS = ("enable_thinking", "thinking")
_log = logging.getLogger("hla_jax")
_template = functools.lru_cache(maxsize=8)(Template)


def find_templates(folder: Path, config: dict[str, Any]) -> tuple[Path, Any]:
    """Returns the template's file and its content: a template, a list of named ones, or None."""
    if (path := folder / TEMPLATE_FILE).exists():
        files = {"default": path, "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
        return path, [
            {"name": name, "template": read_text(file)} for name, file in files.items() if file.exists()
        ]
    if not config.get("chat_template") and (path := folder / "chat_template.json").exists():
        return path, read_json(path).get("chat_template")
    return folder / CONFIG_FILE, config.get("chat_template")


class TemplateChat:
    def __init__(self, vocabulary: Vocabulary, path: Path, templates: Any) -> None:
        self._vocabulary, self._path, self._templates = vocabulary, path, templates
        self._reported: set[str] = set()

    def encode(self, conversation: Conversation) -> list[int]:
        source = self._source(bool(conversation.tools))
        template = _template(source, self._path)
        _require_support(conversation, template)
        messages = list(map(_for_template, conversation.messages))
        given = {"messages": messages, "tools": conversation.tools or None}
        named = self._vocabulary.named_tokens
        escaper = MarkerEscaper(self._vocabulary.markers, [given, source, named])
        variables = {**named, **escaper.escape(given), "documents": None, "add_generation_prompt": True}
        for message, original in zip(variables["messages"], conversation.messages, strict=True):
            message["role"] = original.role
        if conversation.thinking is not None:
            variables |= dict.fromkeys(_THINKING_FLAGS, conversation.thinking is not False)
        if isinstance(conversation.thinking, str):
            variables["reasoning_effort"] = conversation.thinking
        try:
            text = template.render(variables, escaper.to_json)
        except PromptError as error:
            raise PromptError(escaper.unescape(str(error))) from None
        pieces = self._vocabulary.with_markers(text)
        ids = self._vocabulary.encode(
            piece if isinstance(piece, Marker) else escaper.unescape(piece) for piece in pieces
        )
        ignored = self._ignored(conversation.thinking, template, source, text, ids)
        if ignored and conversation.strict_thinking:
            raise PromptError(f"this model's chat template {ignored}")
        if ignored and ignored not in self._reported:
            self._reported.add(ignored)
            _log.warning("This model's chat template %s.", ignored)
        return ids

    def reply(self, conversation: Conversation, prompt: Sequence[int], stop: Sequence[str]) -> Reply:
        reasoning = starts_in_reasoning(self._vocabulary, prompt)
        return TemplateReply(self._vocabulary, stop, reasoning, conversation.tools)

    def _source(self, has_tools: bool) -> str:
        source = self._templates
        if isinstance(source, list):
            named = {str(each.get("name")): each.get("template") for each in source if isinstance(each, dict)}
            source = named.get("tool_use" if has_tools and "tool_use" in named else "default")
        if not isinstance(source, str) or not source.strip():
            raise CheckpointError(f"{self._path} must hold a chat template, not {brief(self._templates)}")
        return source

    def _ignored(
        self, thinking: bool | str | None, template: Template, source: str, text: str, ids: Sequence[int]
    ) -> str:
        """Says why the template cannot honour this `thinking`, or returns "" if it can."""
        has_efforts = "reasoning_effort" in template.variables
        if isinstance(thinking, str):
            is_known = re.search(f"['\"]{thinking}['\"]", source) or re.search(rf"(?i)\b{thinking}\b", text)
            return "" if has_efforts and is_known else f"has no thinking effort {thinking!r}"
        if thinking is None or not template.variables.isdisjoint(_THINKING_FLAGS):
            return ""
        thinks = starts_in_reasoning(self._vocabulary, ids)
        return "" if thinks == thinking else f"cannot turn thinking {'on' if thinking else 'off'}"


def _require_support(conversation: Conversation, template: Template) -> None:
    if conversation.tools and "tools" not in template.variables:
        raise PromptError("this model's chat template has no place for tools")
    if any(message.tools for message in conversation.messages):
        raise PromptError("only Kimi K3's chat format takes tools in a message; pass them as `tools`")
    for name, plain in (("tool_choice", ["auto"]), ("response_format", ["text", {"type": "text"}])):
        if (value := getattr(conversation, name)) not in (None, *plain):
            raise PromptError(f"{name}={brief(value)} is implemented only for Kimi K3's chat format")


def _for_template(message: Message) -> dict[str, Any]:
    texts = [part for part in message.parts if isinstance(part, str)]
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in message.parts
    ]
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | ({"id": call.id} if call.id else {})
        for call in message.calls
    ]
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.call_id,
    }
    content = "".join(texts) if len(texts) == len(parts) else parts
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": content, **present}
