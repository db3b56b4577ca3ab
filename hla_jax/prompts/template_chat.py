"""The chat format that a checkpoint defines by a Jinja template."""

import functools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hla_jax.errors import CheckpointError, PromptError, brief
from hla_jax.files import read_json, read_text
from hla_jax.prompts.calls.call_format import CallFormat
from hla_jax.prompts.chat_format import ChatFormat
from hla_jax.prompts.constraints import Reasoning
from hla_jax.prompts.escaping import MarkerEscaper
from hla_jax.prompts.messages import Conversation, Message
from hla_jax.prompts.output_format import OutputFormat
from hla_jax.prompts.replies import Reply
from hla_jax.prompts.sandbox import Template
from hla_jax.prompts.template_grammar import reply_grammar
from hla_jax.prompts.template_messages import (
    for_template,
    with_object_arguments,
    with_one_system_message,
    with_single_calls,
)
from hla_jax.prompts.template_reply import END_THINK, THINK, TemplateReply, call_format_of, last_marker
from hla_jax.prompts.thinking import EFFORTS, THINKING_FLAGS, nearest_effort
from hla_jax.prompts.vocabulary import CONFIG_FILE, Marker, Vocabulary

TEMPLATE_FILE = "chat_template.jinja"
_USUAL_EFFORTS = "low", "medium", "high"  # of a template that passes on any word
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


class TemplateChat(ChatFormat):
    def __init__(self, vocabulary: Vocabulary, path: Path, templates: Any) -> None:
        self._vocabulary, self._path, self._templates = vocabulary, path, templates
        self._reported: set[str] = set()
        self._probe = functools.lru_cache(64)(self._render_probe)

    def encode(self, conversation: Conversation) -> list[int]:
        source, tools = self._source(conversation), _shown_tools(conversation)
        template, call_format = _template(source, self._path), self._call_format(conversation)
        if tools and "tools" not in template.variables:
            raise PromptError("this model's chat template has no place for tools")
        messages = self._with_system_messages_placed(source, conversation.messages)
        variables = {"tools": tools or None, **self._thinking_variables(source, conversation.thinking)}
        variables |= {
            "add_generation_prompt": conversation.add_generation_prompt,
            **conversation.template_kwargs,
        }
        # What a model or a client wrote earlier must not make every later turn fail.
        forms = messages, with_object_arguments(messages), with_single_calls(with_object_arguments(messages))
        for form in forms:
            try:
                pieces = self._render(source, [for_template(each, call_format) for each in form], variables)
                break
            except PromptError:
                if form == forms[-1]:
                    raise
        ids = self._vocabulary.encode(pieces)
        if isinstance(conversation.thinking, bool) and conversation.add_generation_prompt:
            self._require_switch(conversation, template, ids)
        return ids

    def reply(self, conversation: Conversation, prompt: Sequence[int], stop: Sequence[str]) -> Reply:
        is_reasoning = last_marker(self._vocabulary, prompt) == THINK
        call_format = self._call_format(conversation)
        return TemplateReply(self._vocabulary, stop, conversation.choice, call_format, is_reasoning)

    def grammar(
        self, conversation: Conversation, prompt: Sequence[int], output: OutputFormat
    ) -> tuple[str, Reasoning]:
        last, has_reasoning = last_marker(self._vocabulary, prompt), END_THINK in self._source(conversation)
        may_open = has_reasoning and last != END_THINK and conversation.thinking not in (False, "none")
        call_format = self._call_format(conversation)
        return reply_grammar(
            self._vocabulary, conversation.choice, call_format, output, last == THINK, may_open
        )

    def _source(self, conversation: Conversation) -> str:
        source = self._templates
        if isinstance(source, list):
            named = {str(each.get("name")): each.get("template") for each in source if isinstance(each, dict)}
            source = named.get(
                "tool_use" if _shown_tools(conversation) and "tool_use" in named else "default"
            )
        if not isinstance(source, str) or not source.strip():
            raise CheckpointError(f"{self._path} must hold a chat template, not {brief(self._templates)}")
        return source

    def _call_format(self, conversation: Conversation) -> CallFormat:
        return call_format_of(self._source(conversation), self._vocabulary)

    def _render(self, source: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> list[str]:
        """Returns the prompt in pieces, of which only those that the template itself wrote are markers."""
        given, named = {"documents": None, **variables, "messages": messages}, self._vocabulary.named_tokens
        escaper = MarkerEscaper(self._vocabulary.markers, [given, source, named])
        escaped = {name: escaper.escape(value) for name, value in given.items()}
        for message, original in zip(escaped["messages"], messages, strict=True):
            message["role"] = original["role"]
        try:
            text = _template(source, self._path).render(named | escaped, escaper.to_json)
        except PromptError as error:
            raise PromptError(escaper.unescape(str(error))) from None
        pieces = self._vocabulary.with_markers(text)
        return [piece if isinstance(piece, Marker) else escaper.unescape(piece) for piece in pieces]

    def _render_probe(self, source: str, roles: tuple[str, ...], **variables: Any) -> str:
        """Renders a conversation in which message n says "probe n". Returns "" if the template refuses it."""
        messages = [{"role": role, "content": f"probe {nth}"} for nth, role in enumerate(roles)]
        try:
            return "".join(self._render(source, messages, {"add_generation_prompt": True, **variables}))
        except PromptError:
            return ""

    def _with_system_messages_placed(self, source: str, messages: list[Message]) -> list[Message]:
        """Joins the system messages, if the template would refuse or drop one that does not come first."""
        messages = [each for each in messages if not each.tools or any(each.parts)]
        if all(each.role != "system" for each in messages[1:]):
            return messages
        shown = self._probe(source, ("system", "system", "user", "assistant", "system", "user"))
        return messages if "probe 1" in shown and "probe 4" in shown else with_one_system_message(messages)

    def _thinking_variables(self, source: str, thinking: bool | str | None) -> dict[str, Any]:
        variables: dict[str, Any] = dict.fromkeys(THINKING_FLAGS, thinking not in (False, "none"))
        known = _template(source, self._path).variables
        is_switched_off = thinking == "none" and not known.isdisjoint(THINKING_FLAGS)
        if isinstance(thinking, str) and "reasoning_effort" in known and not is_switched_off:
            efforts = [effort for effort in EFFORTS if self._has_effort(source, effort)]
            variables["reasoning_effort"] = nearest_effort(thinking, efforts or EFFORTS)
        return {} if thinking is None else variables

    def _has_effort(self, source: str, effort: str) -> bool:
        """Whether the template names this effort, or writes it into the prompt when it is given."""
        if not (shown := self._probe(source, ("user",), reasoning_effort=effort).lower()):
            return False
        writes_any = "unheard" in self._probe(source, ("user",), reasoning_effort="unheard").lower()
        is_named = f"'{effort}'" in source or f'"{effort}"' in source
        return is_named or (effort in _USUAL_EFFORTS if writes_any else effort in re.findall("[a-z]+", shown))

    def _require_switch(self, conversation: Conversation, template: Template, ids: Sequence[int]) -> None:
        thinks = last_marker(self._vocabulary, ids) == THINK
        if thinks == conversation.thinking or not template.variables.isdisjoint(THINKING_FLAGS):
            return
        problem = f"chat template cannot turn thinking {'on' if conversation.thinking else 'off'}"
        if conversation.strict_thinking:
            raise PromptError(f"this model's {problem}")
        if problem not in self._reported:
            self._reported.add(problem)
            _log.warning("This model's %s.", problem)


def _shown_tools(conversation: Conversation) -> list[Any]:
    """A template has one place for all tools, and no way to say that none may be called."""
    declared = [*conversation.tools, *(tool for message in conversation.messages for tool in message.tools)]
    return [] if conversation.choice.mode == "none" else declared
