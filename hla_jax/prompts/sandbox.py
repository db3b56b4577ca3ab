"""Renders a checkpoint's Jinja template as `transformers` would, without trusting it."""

import datetime
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, visitor
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from hla_jax.errors import CheckpointError, PromptError

MAX_STEPS = 5_000_000  # loop iterations and calls
MAX_CHARACTERS = 1 << 27

_steps: ContextVar[Iterator[int]] = ContextVar("steps")
_to_json: ContextVar[Callable[..., str]] = ContextVar("to_json")


def _take_step() -> None:
    if next(_steps.get()) > MAX_STEPS:
        raise SecurityError(f"it takes more than {MAX_STEPS:,} steps")


def _require_size(size: float) -> None:
    if size > MAX_CHARACTERS:
        raise SecurityError(f"it makes more than {MAX_CHARACTERS:,} characters")


@jinja2.pass_context  # which keeps Jinja from evaluating it while it compiles
def _counted(context: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _take_step()
        yield item


def _bounded(value: Any) -> Any:
    if isinstance(value, Sized):
        _require_size(len(value))
    elif isinstance(value, int):
        _require_size(value.bit_length() << 10)
    return value


class _Limits(visitor.NodeTransformer):
    def visit_For(self, node: nodes.For) -> nodes.Node:
        node.iter = nodes.Filter(node.iter, "_counted", [], [], None, None)
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_bounded", [], [], None, None)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**"])

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _take_step()
        return _bounded(super().call(context, function, *arguments, **keywords))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        for one, other in ((left, right), (right, left)):
            if operator == "*" and isinstance(one, Sized) and isinstance(other, int):
                _require_size(len(one) * other)
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _require_size(left.bit_length() * right << 10)
        return _bounded(super().call_binop(context, operator, left, right))


def _refuse(message: Any) -> NoReturn:
    raise PromptError(f"the chat template refuses this conversation: {message}")


class Template:
    def __init__(self, source: str, name: object) -> None:
        self._name = name
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        sandbox.filters |= {"_counted": _counted, "_bounded": _bounded}
        sandbox.filters["tojson"] = jinja2.pass_context(
            lambda _, *values, **style: _to_json.get()(*values, **style)
        )
        sandbox.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.datetime.now().strftime(form),
        }
        try:
            tree = _Limits().visit(sandbox.parse(source)).set_environment(sandbox)
            self._template = sandbox.from_string(tree)
            self.variables = meta.find_undeclared_variables(tree)
        except (jinja2.TemplateError, SyntaxError, ValueError, RecursionError) as cause:
            line = f", line {cause.lineno}" if isinstance(cause, jinja2.TemplateSyntaxError) else ""
            raise CheckpointError(f"the chat template in {name}{line} is not valid Jinja: {cause}") from None

    def render(self, variables: dict[str, Any], to_json: Callable[..., str]) -> str:
        tokens = _steps.set(itertools.count(1)), _to_json.set(to_json)
        try:
            pieces, size = [], 0
            for piece in self._template.generate(variables):
                _require_size(size := size + len(piece))
                pieces.append(piece)
            return "".join(pieces)
        except PromptError:
            raise
        except (SecurityError, RecursionError, OverflowError, MemoryError) as cause:
            raise CheckpointError(f"the chat template in {self._name} was stopped: {cause}") from None
        except Exception as cause:  # a template can make any operation fail
            raise PromptError(
                f"the chat template in {self._name} fails on this conversation: {cause}"
            ) from None
        finally:
            _steps.reset(tokens[0])
            _to_json.reset(tokens[1])
