"""Builds the Python source of a unit's program, and leaves out what is constant, repeated or unused."""

import contextlib
import itertools
import re
from collections import ChainMap
from collections.abc import Iterator
from typing import Any, NamedTuple

Scalar = int | str  # a constant, or the name of a variable

_VARIABLE = re.compile(r"\bv\d+\b")


class _Line(NamedTuple):
    depth: int
    text: str
    defines: str = ""  # the variable's name, if the line only defines one


class Source:
    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}  # the generated source's globals
        self._object_names: dict[int, str] = {}
        self._setup: dict[str, str] = {}
        self._lines: list[_Line] = []
        self._computed: ChainMap[str, str] = ChainMap()
        self._numbers = itertools.count()

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def refer(self, thing: Any) -> str:
        name = self._object_names.setdefault(id(thing), f"object{len(self.objects)}")
        self.objects[name] = thing
        return name

    def once(self, expression: str) -> str:
        """Names an expression that is evaluated once, before the first launch."""
        return self._setup.setdefault(expression, f"fixed{len(self._setup)}")

    def do(self, statement: str) -> None:
        self._lines.append(_Line(len(self._computed.maps), statement))

    def read(self, expression: str) -> str:
        """Assigns an expression that reads memory to a new variable. It is never reused or dropped."""
        self.do(f"{(name := self.variable())} = {expression}")
        return name

    def compute(self, expression: str) -> str:
        """Assigns a pure expression to a variable, or reuses the one that holds it."""
        if expression not in self._computed:
            name = self._computed[expression] = self.variable()
            self._lines.append(_Line(len(self._computed.maps), f"{name} = {expression}", name))
        return self._computed[expression]

    def sum(self, *terms: Scalar) -> Scalar:
        known = sum(term for term in terms if isinstance(term, int))
        names = [term for term in terms if isinstance(term, str)]
        if not names or (len(names) == 1 and not known):
            return names[0] if names else known
        return self.compute(" + ".join(names + [str(known)] * bool(known)))

    def product(self, *factors: Scalar) -> Scalar:
        result: Scalar = 1
        for factor in factors:
            if isinstance(result, int) and isinstance(factor, int):
                result *= factor
            elif 0 in (result, factor):
                return 0
            elif factor != 1:
                result = factor if result == 1 else self.compute(f"{result} * {factor}")
        return result

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.do(f"{header}:")
        self._computed = self._computed.new_child()
        self.do("pass")
        yield
        self._computed = self._computed.parents

    def text(self, header: str) -> str:
        needed: set[str] = set()
        body = []
        for depth, text, defines in reversed(self._lines):
            if not defines or defines in needed:
                needed.update(_VARIABLE.findall(text))
                body.append("    " * depth + text)
        setup = [f"{name} = {expression}" for expression, name in self._setup.items()]
        return "\n".join([*setup, f"{header}:", *reversed(body)])


def variables_in(expression: str) -> list[str]:
    return list(dict.fromkeys(_VARIABLE.findall(expression)))
