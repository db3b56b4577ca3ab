"""The request body of each route. Any other parameter is rejected."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from hla_jax.engine.sampling_params import MAX_PRIORITY, MAX_TOP_LOGPROBS
from hla_jax.server import settings

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]
Ids = Many[int]
DataUrl = Annotated[str, Field(description="An image as a data URL in base64. No other URL is opened.")]
Stop = Annotated[str, Field(min_length=1, max_length=settings.MAX_STOP_CHARACTERS)]
Choices = Annotated[int, Field(ge=1, le=settings.MAX_CHOICES)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]

# The no-op values of OpenAI parameters that are not supported. Clients send them by default.
_NO_OPS: dict[str, list[Any]] = {
    "annotations": [[]],
    "best_of": [1],
    "detail": ["auto"],
    "frequency_penalty": [0],
    "include_obfuscation": [False],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "parallel_tool_calls": [True],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_no_ops(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        asked = {key: value for key, value in given.items() if value not in (None, *_NO_OPS.get(key, ()))}
        known = cls.model_fields
        for key in [key for key in asked if key not in known][1:]:  # build only one validation error
            del asked[key]
        return asked


class Scheduling(Body):
    priority: Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    timeout: Annotated[float, Field(gt=0, le=1e9)] | None = None


class StreamOptions(Body):
    include_usage: bool = False


class Generating(Scheduling):
    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Count | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=settings.MAX_STOPS)] | None = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    user: str | None = None  # OpenAI's label for the end user; ignored

    @model_validator(mode="after")
    def _options_need_stream(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream")
        return self


class CompletionBody(Generating):
    prompt: str | Ids | Many[str] | Many[Ids]
    n: Choices = 1
    echo: bool = False
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]


class AppendBody(Scheduling):
    prompt: str | Ids = ""
    images: Many[DataUrl] = Field(default_factory=list)


class AskBody(Generating, AppendBody):
    logprobs: Alternatives | None = None
    keep: bool = True


class TextPart(Body):
    type: Literal["text"]
    text: str


class ImageUrl(Body):
    url: DataUrl


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl


class Called(Body):
    name: str
    arguments: str


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called
    index: int | None = None  # left in by clients that assemble a call from streamed chunks


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None


class ChatBody(Generating):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=settings.MAX_MESSAGES)]
    n: Choices = 1
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    # Plain dicts, because the order of their keys shows in the prompt.
    tools: Annotated[Many[dict[str, Any]], Field(max_length=settings.MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none"] = "auto"
    reasoning_effort: Literal["none", "low", "medium", "high", "max"] | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; give one")
        for nth, tool in enumerate(self.tools or ()):
            function = tool.get("function") if tool.get("type") == "function" else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError(f"tools[{nth}] must have the type function, and a function with a name")
            if function.get("strict"):
                raise ValueError(f"tools[{nth}] is strict, but this server does not constrain sampling")
        return self


class OpenBody(Body):
    model: str | None = None


class ShareBody(Body):
    share: Annotated[float, Field(ge=0, le=1)]
