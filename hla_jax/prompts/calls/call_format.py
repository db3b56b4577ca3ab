"""The base class of the forms in which templated models write tool calls."""

import abc
import re
from collections.abc import Sequence
from typing import Any

from hla_jax.prompts.calls.choice import Signature
from hla_jax.prompts.calls.collector import CallCollector
from hla_jax.prompts.lark import Lark
from hla_jax.prompts.scanner import PLAIN, SPACE, MalformedError, Parser, Scanner

BARE_NAME, BARE_NAME_START = f"({PLAIN}{{1,256}}?)", rf"{SPACE}(?![\s\[{{<]){PLAIN}"


def bare_name(text: str, calls: CallCollector) -> str:
    """Checks a tool's name that has no quotes. Only an identifier or a known name is told from prose."""
    if text not in calls.choice.tools and not re.fullmatch(r"[\w.:-]+", text, re.ASCII):
        raise MalformedError
    return text


class CallFormat(abc.ABC):
    """One family's way to write tool calls: its parser, and the grammar that enforces it."""

    opener: str  # the control token before a call
    signature: str  # a template that writes this format has this text in it
    start = ""  # a pattern that follows the opener, and tells formats with the same opener apart
    section: tuple[str, ...] = ()  # control tokens before the first call and after the last
    is_bare = False  # whether an answer can be a call without the opener

    @abc.abstractmethod
    def read(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        """Parses what follows the opener, or raises `MalformedError`."""

    @abc.abstractmethod
    def call_rule(self, lark: Lark, tools: Sequence[Signature]) -> str:
        """Returns the grammar of one call."""

    def rule(self, lark: Lark, tools: Sequence[Signature], parallel: bool) -> str:
        """Returns the grammar of all the calls in a reply."""
        call = lark.rule(self.call_rule(lark, tools))
        calls = call + f' ("\\n"? {call})*' * parallel
        around = [lark.tag(name) for name in self.section if name in lark.markers]
        return " ".join([*around[:1], calls, *around[1:]])

    def id_for_template(self, given: Any) -> Any:
        """Returns an earlier call's id in a form that the format's templates take."""
        return given
