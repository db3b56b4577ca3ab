"""The parameters that constrain a reply's text: OpenAI's `response_format`, and vLLM's."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hla_jax.prompts.output_format import OutputFormat
from hla_jax.server.gate import Body, Many

Schema = dict[str, Any]


class JsonSchema(Body):
    name: str
    description: str | None = None
    schema_: Schema = Field(alias="schema")
    strict: bool | None = None


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class StructuredOutputs(Body):
    json_: Schema | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None
    json_object: bool = False


class Formatted(Body):
    """A body that may ask for one format, in any of the three spellings."""

    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None

    @property
    def is_constrained(self) -> bool:
        """Whether a grammar may have to be compiled."""
        return bool(self._formats())

    def output_format(self) -> OutputFormat:
        """Returns the format that the body asks for, whichever parameter names it."""
        given = self.response_format
        is_lenient = isinstance(given, SchemaFormat) and given.json_schema.strict is False
        return OutputFormat(**dict(self._formats().values()), lenient=is_lenient)

    @model_validator(mode="after")
    def _has_one_format(self) -> Self:
        if len(given := self._formats()) > 1:
            raise ValueError(f"give one of {' and '.join(given)}")
        return self

    def _formats(self) -> dict[str, tuple[str, Any]]:
        """Each format that is given, by its parameter, as an option of `OutputFormat` and its value."""
        openai, vllm, any_object = self.response_format, self.structured_outputs, {"type": "object"}
        found: dict[str, tuple[str, Any]] = {
            "guided_json": ("json_schema", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choices", self.guided_choice),
            "guided_grammar": ("grammar", self.guided_grammar),
        }
        if openai and openai.type != "text":
            schema = openai.json_schema.schema_ if isinstance(openai, SchemaFormat) else any_object
            found["response_format"] = "json_schema", schema
        if vllm:
            found |= {
                "structured_outputs.json": ("json_schema", vllm.json_),
                "structured_outputs.json_object": ("json_schema", any_object if vllm.json_object else None),
                "structured_outputs.regex": ("regex", vllm.regex),
                "structured_outputs.choice": ("choices", vllm.choice),
                "structured_outputs.grammar": ("grammar", vllm.grammar),
            }
        return {name: each for name, each in found.items() if each[1] is not None}
