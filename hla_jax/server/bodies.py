"""The request body of each route."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from hla_jax.engine.sampling_params import MAX_PRIORITY, MAX_TOP_LOGPROBS
from hla_jax.server import settings
from hla_jax.server.formats import Formatted
from hla_jax.server.gate import Body, Many
from hla_jax.server.messages import ChatPrompt, DataUrl

Ids = Many[int]
Stop = Annotated[str, Field(min_length=1, max_length=settings.MAX_STOP_CHARACTERS)]
Choices = Annotated[int, Field(ge=1, le=settings.MAX_CHOICES)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]]


class Scheduling(Body):
    priority: Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    timeout: Annotated[float, Field(gt=0, le=1e9)] | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""


class Sampling(Body):
    """Options of `LLM.generate`, by the same names."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Bias | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=settings.MAX_STOPS)] | None = None
    ignore_eos: bool = False

    def sampling_options(self) -> dict[str, Any]:
        """Returns those that the request gives, as the library takes them."""
        given = self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        if self.top_k == -1:  # vLLM's way to turn it off
            given["top_k"] = 0
        if self.logit_bias is not None:
            given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return given


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generating(Scheduling, Sampling, Formatted):
    model: str | None = None
    max_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    user: str | None = None  # OpenAI's label for the end user; ignored


class CompletionBody(Generating):
    neutral_values: ClassVar = {"add_special_tokens": [True]}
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


class ChatBody(Generating, ChatPrompt):
    neutral_values: ClassVar = {"add_special_tokens": [False]}
    n: Choices = 1
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; give one")
        return self


class SessionChatBody(ChatBody):
    n: Annotated[int, Field(ge=1, le=1)] = 1
    keep: bool = True


class OpenBody(Body):
    model: str | None = None


class ShareBody(Body):
    share: Annotated[float, Field(ge=0, le=1)]
