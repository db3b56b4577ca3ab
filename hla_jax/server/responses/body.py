"""The body of `/v1/responses`, and its translation to a chat completion's."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from hla_jax.server import settings
from hla_jax.server.bodies import ChatBody, Count, Sampling, Scheduling
from hla_jax.server.formats import JsonSchema, PlainFormat, Schema
from hla_jax.server.gate import Body, Many
from hla_jax.server.messages import DataUrl, Effort, FunctionName, Labelled

_BY_TYPE = Field(discriminator="type")


class Returned(Labelled):
    """An item or a part, which may come back just as a response gave it."""

    without_effect = Labelled.without_effect | {"encrypted_content", "logprobs", "phase", "status"}
    neutral_values: ClassVar = {"async": [False], "caller": [{"type": "direct"}]}


class InputText(Returned):
    type: Literal["input_text", "output_text"]
    text: str


class InputImage(Returned):
    type: Literal["input_image"]
    image_url: DataUrl


Content = str | Many[Annotated[InputText | InputImage, _BY_TYPE]]


class MessageItem(Returned):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Returned):
    type: Literal["function_call"]
    call_id: str
    name: Annotated[str, Field(max_length=settings.MAX_CALL_NAME)]
    arguments: str = ""


class CallOutputItem(Returned):
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None
    output: Content


class ReasoningText(Returned):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(Returned):
    type: Literal["reasoning"]
    content: Many[ReasoningText] | None = None
    summary: Many[ReasoningText] | None = None


def _typed(item: Any) -> Any:
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


Item = MessageItem | CallItem | CallOutputItem | ReasoningItem
Items = Annotated[Many[Annotated[Item, _BY_TYPE, BeforeValidator(_typed)]], Field(min_length=1)]


class FunctionTool(Body):
    without_effect = frozenset({"output_schema"})
    neutral_values: ClassVar = {"allowed_callers": [["direct"]], "async": [False], "defer_loading": [False]}
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def for_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": self.model_dump(exclude={"type"}, exclude_none=True)}


FunctionTools = Annotated[Many[Annotated[FunctionTool, _BY_TYPE]], Field(max_length=settings.MAX_TOOLS)]


class NamedFunction(FunctionName):
    type: Literal["function"]

    def for_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name}}


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: FunctionTools

    def for_chat(self) -> dict[str, Any]:
        allowed = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


class TextSchema(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Body):
    format: Annotated[PlainFormat | TextSchema, _BY_TYPE] = PlainFormat(type="text")

    def for_chat(self) -> dict[str, Any]:
        fields = self.format.model_dump(exclude={"type"}, by_alias=True)
        return {"type": self.format.type} | ({"json_schema": fields} if fields else {})


class ReasoningOptions(Body):
    without_effect = frozenset({"generate_summary", "summary"})  # the reasoning itself is returned
    neutral_values: ClassVar = {"context": ["auto"], "mode": ["standard"]}
    effort: Effort | None = None


# What `include` may name. The others add to hosted tools' items, or encrypt what is returned in plain text.
Includable = Literal[
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "reasoning.encrypted_content",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class ResponsesBody(Scheduling, Sampling):
    without_effect = frozenset({"client_metadata", "max_tool_calls", "stream_options", "user"})
    neutral_values: ClassVar = {"truncation": ["disabled"]}
    model: str | None = None
    input: str | Items
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: FunctionTools = Field(default_factory=list)
    tool_choice: (
        Literal["auto", "none", "required"] | Annotated[NamedFunction | AllowedFunctions, _BY_TYPE]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] | None = None
    include: Many[Includable] | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False

    def as_chat(self) -> ChatBody:
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        alike = {name: value for name, value in self if name in ChatBody.model_fields}
        translated = {
            "messages": system + _messages(items),
            "max_tokens": self.max_output_tokens,
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": choice if isinstance(choice := self.tool_choice, str) else choice.for_chat(),
            "response_format": self.text.for_chat(),
            "reasoning_effort": self.reasoning.effort,
        }
        return ChatBody.checked(alike | translated)


def _messages(items: Sequence[Item]) -> list[dict[str, Any]]:
    """Turns items into chat messages. The reasoning, text and calls of one turn make one message."""
    messages: list[dict[str, Any]] = []
    for item in items:
        if isinstance(item, CallOutputItem):
            result = {"tool_call_id": item.call_id, "name": item.name, "content": _parts(item.output)}
            messages.append({"role": "tool", **result})
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _parts(item.content)})
        else:
            if not messages or _ends_turn(messages[-1], item):
                messages.append(
                    {"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []}
                )
            _add(messages[-1], item)
    return messages


def _ends_turn(last: dict[str, Any], following: Item) -> bool:
    if last["role"] != "assistant":
        return True
    return bool(last["content"]) and not last["tool_calls"] and not isinstance(following, CallItem)


def _add(turn: dict[str, Any], item: MessageItem | CallItem | ReasoningItem) -> None:
    if isinstance(item, CallItem):
        function = {"name": item.name, "arguments": item.arguments}
        turn["tool_calls"].append({"id": item.call_id, "function": function})
    elif isinstance(item, ReasoningItem):
        turn["reasoning_content"] += "".join(part.text for part in item.content or item.summary or ())
    else:
        turn["content"] += _parts(item.content)


def _parts(content: str | Sequence[InputText | InputImage]) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, InputText)
        else {"type": "image_url", "image_url": part.image_url}
        for part in content
    ]
