"""The parameters that make up a chat's prompt: messages, tools and thinking."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from hla_jax.errors import brief
from hla_jax.prompts.calls.choice import ToolChoice as CallChoice
from hla_jax.server import settings
from hla_jax.server.formats import Formatted
from hla_jax.server.gate import WITHOUT_EFFECT, Body, Many

DataUrl = Annotated[str, Field(description="An image as a data URL in base64. No other URL is opened.")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_MOONSHOT_NAME = re.compile(r"(?a)[A-Za-z_][\w-]{0,255}")


def _function_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") != "function":
        raise ValueError(
            f"this server runs no tools; the type must be function, not {brief(tool.get('type'))}"
        )
    if not isinstance(function := tool.get("function"), dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool must have a function with a name")
    return _without_hints(tool) | {"function": _without_hints(function)}


def _without_hints(given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key not in WITHOUT_EFFECT}


# Plain dicts, because the order of their keys shows in the prompt.
Tool = Annotated[dict[str, Any], AfterValidator(_function_tool)]
Tools = Annotated[Many[Tool], Field(max_length=settings.MAX_TOOLS)]


class Labelled(Body):
    """A piece of an earlier turn, which clients send back with their own labels and parsed copies."""

    without_effect = frozenset(
        {"annotations", "extra_content", "extras", "id", "index", "parsed", "parsed_arguments", "uuid"}
    )


class TextPart(Labelled):
    type: Literal["text"]
    text: str


class ImageUrl(Labelled):
    without_effect = Labelled.without_effect | {"format"}
    url: DataUrl


class ImagePart(Labelled):
    type: Literal["image_url"]
    image_url: ImageUrl | DataUrl

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class Called(Labelled):
    name: Annotated[str, Field(max_length=settings.MAX_CALL_NAME)]
    arguments: str | dict[str, Any] = ""


class ToolCall(Labelled):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called
    index: int | None = None  # left in by clients that assemble a call from streamed chunks


class Message(Labelled):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    tools: Tools | None = None

    @model_validator(mode="after")
    def _follows_moonshots_rules_for_tools(self) -> Self:
        if self.tools and (self.role not in ("system", "developer") or self.content):
            raise ValueError("a message with tools must be a system message without content")
        for name in (tool["function"]["name"] for tool in self.tools or ()):
            if not _MOONSHOT_NAME.fullmatch(name):
                raise ValueError(f"the tool's name {brief(name)} must match {_MOONSHOT_NAME.pattern[4:]}")
        return self


class FunctionName(Body):
    without_effect = frozenset({"description", "parameters", "strict"})  # a whole tool may stand for its name
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Tools


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Thinking(Body):
    """Moonshot's parameter."""

    type: Literal["enabled", "disabled"] = "enabled"
    keep: str | None = None
    effort: Effort | None = None

    @property
    def keeps_all(self) -> bool:
        return self.type == "enabled" and self.keep is not None

    @model_validator(mode="after")
    def _keeps_all_or_as_the_model_does(self) -> Self:
        if self.keeps_all and self.keep != "all":
            raise ValueError(f"keep must be 'all' or left out, not {brief(self.keep)}")
        return self


Messages = Annotated[Many[Message], Field(min_length=1, max_length=settings.MAX_MESSAGES)]
ToolChoice = (
    Literal["auto", "none", "required"] | Annotated[NamedTool | AllowedChoice, Field(discriminator="type")]
)


class ChatPrompt(Formatted):
    messages: Messages
    tools: Tools | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking: Thinking | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def is_constrained(self) -> bool:
        choice = self.model_dump(include={"tool_choice"})["tool_choice"]
        return super().is_constrained or CallChoice.read(self._all_tools(), choice).needs_grammar

    @property
    def effort(self) -> bool | str | None:
        """The library's `thinking`."""
        if self.thinking is None:
            return self.reasoning_effort
        return self.thinking.type == "enabled" and (self.thinking.effort or self.reasoning_effort or True)

    @model_validator(mode="after")
    def _adds_only_new_tools(self) -> Self:
        counts = Counter(self._tool_names())
        if counts.total() > settings.MAX_TOOLS:
            raise ValueError(f"there are {counts.total():,} tools, past the limit of {settings.MAX_TOOLS}")
        for name in self._tool_names()[len(self.tools or ()) :]:
            if counts[name] > 1:
                raise ValueError(
                    f"a message declares the tool {brief(name)}, which is declared elsewhere too"
                )
        return self

    def _tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self._all_tools()]

    def _all_tools(self) -> list[dict[str, Any]]:
        lists = self.tools, *(message.tools for message in self.messages)
        return [tool for tools in lists for tool in tools or ()]
