"""Reads `tools`, `tool_choice` and `parallel_tool_calls`: which calls a reply may make, and must."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hla_jax.errors import ConfigError, PromptError, brief
from hla_jax.prompts.output_format import MAX_ALTERNATIVES, checked_schema

_MODES = "auto", "required", "none"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(NamedTuple):
    name: str
    parameters: Any
    strict: Any


class Signature(NamedTuple):
    """A tool as a grammar enforces it."""

    name: str
    schema: dict[str, Any]
    lenient: bool


class ToolChoice(NamedTuple):
    mode: str  # one of "auto", "required" and "none"
    tools: Mapping[str, Tool]
    allowed: Sequence[str] | None = None  # None allows all
    parallel: bool = True
    has_tools: bool = False  # they may lack names, and still go into the prompt

    @classmethod
    def read(cls, tools: Sequence[Mapping[str, Any]], given: Any, parallel: Any = True) -> "ToolChoice":
        if not isinstance(parallel, bool | None):
            raise PromptError(f"parallel_tool_calls must be True or False, not {brief(parallel)}")
        known = {tool.name: tool for tool in map(_tool, tools) if tool}
        mode, allowed, parallel = "auto" if given is None else given, None, parallel is not False
        if isinstance(given, Mapping) and given.get("type") == "allowed_tools":
            subset = given.get("allowed_tools", given)
            if isinstance(subset, Mapping) and isinstance(listed := subset.get("tools"), list | tuple):
                mode, allowed = subset.get("mode", "auto"), [_name(each, known) for each in listed]
        elif isinstance(given, Mapping):
            mode, allowed, parallel = "required", [_name(given, known)], False
        if not isinstance(mode, str) or mode not in _MODES:
            raise PromptError(
                f"tool_choice must be {', '.join(_MODES)}, a function or allowed_tools, not {brief(given)}"
            )
        return cls(mode, known, allowed, parallel, bool(tools))

    @property
    def may_call(self) -> bool:
        return self.has_tools and self.mode != "none" and self.allowed != []

    @property
    def must_call(self) -> bool:
        return self.mode == "required"

    @property
    def needs_grammar(self) -> bool:
        is_limited = self.allowed is not None or any(tool.strict for tool in self.tools.values())
        return self.must_call or (self.may_call and is_limited)

    def signatures(self) -> list[Signature]:
        """Returns the callable tools. Arguments are free unless a call is forced or a tool is strict."""
        names = dict.fromkeys(self.tools if self.allowed is None else self.allowed) if self.may_call else {}
        if self.must_call and not names:
            raise PromptError('tool_choice is "required", but there is no tool with a name to call')
        if len(names) > MAX_ALTERNATIVES:
            raise ConfigError(
                f"{len(names):,} tools are past the limit of {MAX_ALTERNATIVES} for a constrained call"
            )
        signatures = []
        for name, parameters, strict in map(self.tools.__getitem__, names):
            schema: dict[str, Any] = {"type": "object"}
            if strict or self.must_call:
                where = f"the parameters of {brief(name)}"
                schema |= checked_schema(parameters or _NO_ARGUMENTS, where)
                if schema["type"] not in ("object", ["object"]):
                    raise ConfigError(f"{where} must have the type object, not {brief(schema['type'])}")
            signatures.append(Signature(name, schema, lenient=not strict))
        return signatures


def _tool(description: Any) -> Tool | None:
    function = description.get("function", description) if isinstance(description, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str) or not name:
        return None
    return Tool(name, function.get("parameters"), function.get("strict", description.get("strict")))


def _name(reference: Any, known: Mapping[str, Tool]) -> str:
    if not (tool := _tool(reference)):
        raise PromptError(f"tool_choice must name a function, but has {brief(reference)}")
    if tool.name not in known:
        raise PromptError(f"tool_choice names {brief(tool.name)}, and the tools are {brief(list(known))}")
    return tool.name
