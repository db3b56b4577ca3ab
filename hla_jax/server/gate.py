"""Decides what happens to a parameter that a body does not declare.

One that cannot change the answer is dropped. Any other is refused by name.
"""

from typing import Annotated, Any, ClassVar, Self, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]

# Labels, and hints about storage, caching, billing and transport. They are taken at any level of a body.
WITHOUT_EFFECT = frozenset(
    {
        # OpenAI
        "include_obfuscation",
        "metadata",
        "prediction",
        "prompt_cache_breakpoint",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "storage_routing",
        "store",
        # vLLM
        "disable_fallback",
        "guided_decoding_backend",
        "request_id",
        "return_mm_kwargs",
        "return_token_offsets",
        "session_id",
        "stream_interval",
        # LiteLLM
        "cache_control",
        "litellm_metadata",
        "provider_specific_fields",
    }
)

# Parameters that are not supported, with the values at which they ask for nothing.
NEUTRAL_VALUES: dict[str, list[Any]] = {
    # OpenAI
    "annotations": [[]],
    "background": [False],
    "best_of": [1],
    "context_management": [[]],
    "detail": ["auto", "high", "original"],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "n": [1],
    "parallel_tool_calls": [True],
    "presence_penalty": [0],
    "refusal": [""],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    # vLLM
    "add_generation_prompt": [True],
    "bad_words": [[]],
    "continue_final_message": [False],
    "disable_additional_properties": [False],
    "disable_any_whitespace": [False],
    "documents": [[]],
    "early_stopping": [False],
    "echo": [False],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "kv_transfer_params": [{}],
    "length_penalty": [1],
    "logits_processors": [[]],
    "media_io_kwargs": [{}],
    "min_tokens": [0],
    "mm_processor_kwargs": [{}],
    "return_prompt_text": [False],
    "return_tokens_as_token_ids": [False],
    "routed_experts_prompt_start": [0],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True, False],  # special tokens are skipped
    "stop_token_ids": [[]],
    "truncation_side": ["left", "right"],  # nothing is truncated
    "use_beam_search": [False],
    "vllm_xargs": [{}],
    "watermarking": [False],
    # Moonshot
    "partial": [False],
    # LiteLLM
    "images": [[]],
    "prefix": [False],
    "reasoning_details": [[]],
    "reasoning_items": [[]],
    "thinking_blocks": [[]],
}


class Body(BaseModel):
    """A JSON object in a request. A null counts as left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    without_effect: ClassVar[frozenset[str]] = frozenset()
    """Adds to `WITHOUT_EFFECT`, for this kind of object."""
    neutral_values: ClassVar[dict[str, list[Any]]] = {}
    """Adds to `NEUTRAL_VALUES`, for this kind of object."""

    @classmethod
    def checked(cls, given: dict[str, Any]) -> Self:
        """Validates a body that the server has put together, and fails as a client's own would."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            faults = [fault | {"loc": ("body", *fault["loc"])} for fault in error.errors()]
            raise RequestValidationError(faults, body=given) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_no_ops(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        asked = {key: value for key, value in given.items() if key in declared and value is not None}
        refused = (key for key in given if key not in declared and not cls._is_no_op(key, given[key]))
        if (key := next(refused, None)) is not None:  # only one, so that only one error is built
            asked[key] = given[key]
        return asked

    @classmethod
    def _is_no_op(cls, key: str, value: Any) -> bool:
        neutral = None, *NEUTRAL_VALUES.get(key, ()), *cls.neutral_values.get(key, ())
        return key in WITHOUT_EFFECT or key in cls.without_effect or value in neutral
