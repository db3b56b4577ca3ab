"""Decides from the names of a file's columns, and the user's `columns`, which role each one has."""

import itertools
import string
from collections.abc import Mapping, Sequence

from hla_jax.errors import ConfigError, PromptError, brief
from hla_jax.evaluation.tables.records import plain_name

Roles = dict[str, tuple[str, ...]]  # the columns of each role

PROMPT_ROLES = ("prompt", "messages")
ANSWER_ROLES = ("answer", "answer_text", "all_of", "any_of")
ROLES = (*PROMPT_ROLES, *ANSWER_ROLES, "answer_prefix", "choices", "hint", "image", "match", "tolerance")
_JOINED_ROLES = ("prompt", "choices", "image", "all_of", "any_of")  # these may have several columns
_ALIASES = {"question": "prompt", "answers": "any_of", "images": "image", "options": "choices"}


def parse_columns(columns: Mapping[str, str | Sequence[str]] | str | None) -> Roles:
    """Reads a mapping, or "prompt=text,choices=a|b|c". A role that is given no column is not looked for."""
    wrong = ConfigError(
        f"--columns (columns= in Python) must be like prompt=text,answer=label, not {brief(columns)}. "
        f"Before each = stands one of {', '.join(ROLES)}, once"
    )
    if isinstance(columns, str):
        pairs = [tuple(pair.split("=", 1)) for pair in columns.split(",") if pair.strip()]
    elif isinstance(columns, Mapping | None):
        pairs = list((columns or {}).items())  # type: ignore[arg-type]
    else:
        raise wrong
    given: Roles = {}
    for role, *rest in pairs:
        role = _ALIASES.get(plain_name(role), plain_name(role))
        if not rest or role not in ROLES or role in given:
            raise wrong
        names = rest[0] if isinstance(rest[0], list | tuple) else str(rest[0] or "").split("|")
        given[role] = tuple(filter(None, map(plain_name, names)))
        if given[role][1:] and role not in _JOINED_ROLES:
            raise ConfigError(f"--columns can give {role} one column, not {brief(rest[0])}")
    return given


def is_header(names: Sequence[str], given: Roles) -> bool:
    present = set(map(plain_name, names))
    found = {role for role, columns in _candidates(present, given).items() if present.intersection(columns)}
    return bool(found.intersection(PROMPT_ROLES) and found.intersection(ANSWER_ROLES))


def find_roles(names: Sequence[str], given: Roles) -> Roles:
    """Returns the columns of each role that has any. `names` are in lower case."""
    roles = {}
    for role, candidates in _candidates(set(names), given).items():
        columns = tuple(name for name in candidates if name in names)
        if twice := [name for name in columns if names.count(name) > 1]:
            raise PromptError(f"it gives the {role} twice, in columns named {twice[0]}; rename one")
        if role in ("prompt", "answer") and role not in given and columns[1:]:
            raise PromptError(
                f"it gives the {role} twice, as {' and '.join(columns)}; "
                f"choose with --columns {role}={columns[0]} (columns= in Python)"
            )
        if columns:
            roles[role] = columns
    return roles


def find_layout(roles: Roles, names: Sequence[str]) -> str | None:
    if roles.get("prompt") == ("input",) and "outputs" in roles.get("all_of", ()):
        return "ruler"
    is_indexed = "index" in names and roles.get("prompt") == ("question",)
    return "vlmevalkit" if is_indexed and ("image" in roles or "a" in roles.get("choices", ())) else None


def _candidates(present: set[str], given: Roles) -> Roles:
    free = present.difference(*given.values())

    def first(*groups: Sequence[str]) -> tuple[str, ...]:
        """Returns the columns of the first group that has any, so that a lesser name never competes."""
        return next((found for group in groups if (found := tuple(x for x in group if x in free))), ())

    letters = tuple(itertools.takewhile(free.__contains__, string.ascii_lowercase))
    numbered_images = itertools.takewhile(free.__contains__, map("image_{}".format, itertools.count(1)))
    roles = {
        "choices": first(["choices"], ["options"], letters if letters[1:] else ()),
        "image": first(["image", "images", "image_path"], list(numbered_images)),
        "match": first(["match"]),
        "tolerance": first(["tolerance"]),
    }
    if not any(given.get(role) for role in PROMPT_ROLES):
        roles["prompt"] = first(["prompt", "question"], ["problem"], () if "messages" in free else ["input"])
        roles["messages"] = first(["messages"])
    if not any(given.get(role) for role in ANSWER_ROLES):
        roles["answer"] = first(["answer", "answers"], ["answerkey"], ["target"], ["ideal"], ["solution"])
        roles["all_of"] = first(["all_of"], () if roles["answer"] else ["outputs"])
        roles["any_of"] = first(["any_of"])
    layout = find_layout({role: each for role, each in (roles | given).items() if each}, list(present))
    if layout == "ruler":
        roles["answer_prefix"] = first(["answer_prefix"])
    if layout == "vlmevalkit" and given.get("choices", roles["choices"]):
        roles["hint"] = first(["hint"])
    return roles | given
