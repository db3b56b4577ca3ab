"""Grammars, without a model: random walks through them must give valid replies, and valid replies pass."""

import contextlib
import datetime
import decimal
import json
import pathlib
import random
import re

import pydantic
import pytest

import hla_jax
from hla_jax.prompts.output_format import OutputFormat, checked_schema

from support.chat_formats import TEMPLATES, Chat, calls_of, tool
from support.checkpoints import released
from support.schemas import SCHEMAS, TEXT, WHOLE, Owner, record, validate

TOOLS = [tool(f"f{nth}", schema, strict=True) for nth, schema in enumerate(SCHEMAS.values())]
ADD = [tool("add", record(a=WHOLE), strict=True), tool("say")]
OWN = [*TEMPLATES, "kimi"]
FEW_THEN_MANY = pytest.mark.parametrize("walks", [1, pytest.param(15, marks=pytest.mark.slow)])


def named(name):
    return {"type": "function", "function": {"name": name}}


def as_format(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, **more}}


@FEW_THEN_MANY
@pytest.mark.parametrize("name", OWN)
def test_forced_calls_are_valid(chats, name, walks):
    chat, rng = chats(name), random.Random(0)
    for each in TOOLS:
        function = each["function"]
        prompt = chat.prompt([each], rng.random() < 0.3, tool_choice=named(function["name"]))
        for _ in range(walks):
            reply = chat.walk(prompt, rng)
            ((called, arguments),) = calls_of(reply)
            assert (called, reply.joined("text")) == (function["name"], "")
            validate(arguments, function["parameters"])


@FEW_THEN_MANY
@pytest.mark.parametrize(
    ("name", "kind"), [("qwen", "byte-level"), ("llama", "sentencepiece"), ("kimi", "byte-level")]
)
def test_answers_are_valid(chats, name, kind, walks):
    chat, rng = chats(name, kind), random.Random(0)
    for schema in SCHEMAS.values():
        prompt = chat.prompt(None, rng.random() < 0.3, response_format=as_format(schema))
        for _ in range(walks):
            validate(json.loads(chat.walk(prompt, rng).joined("text")), schema)


@pytest.mark.slow
def test_forced_calls_are_valid_in_kimis_released_vocabulary():
    chat, rng = Chat(released("kimi-k3"), "kimi"), random.Random(0)
    for each in TOOLS:
        prompt = chat.prompt([each], tool_choice="required", parallel_tool_calls=False)
        ((_, arguments),) = calls_of(chat.walk(prompt, rng))
        validate(arguments, each["function"]["parameters"])


def test_the_grammar_allows_what_the_template_writes(chat):
    values = {
        "plain": {"name": 'a "b"\n<c> 12', "age": -3},
        "optional": {"b": True, "c": None},
        "no keys": {},
        "enums": {"a": "", "b": None, "c": [1]},
        "patterns": {"a": "AB-123", "b": "x/"},
        "nested": {"a": {"b": {"c": [{"d": 1}, {"d": 2}]}}},
        "nullable": {"a": None, "b": 5},
        "string or list": {"a": [1, 2]},
        "string or number": {"a": 12},
        "recursive": {"n": 1, "next": {"n": 2}},
        "either form": {"lat": 1, "lon": 2},
        "map": {"x": True, "y": False},
    }
    prompt = chat.prompt(TOOLS, tool_choice="required")
    for name, arguments in values.items():
        made = chat.written([(f"f{list(SCHEMAS).index(name)}", arguments)], TOOLS)
        if chat.name == "mistral":  # whose template adds an id, which its models do not write
            made = re.sub(r', "id": "\w+"', "", chat.tokenizer.decode(made))
        assert chat.allows(prompt, made), name


@pytest.mark.parametrize("name", [each for each in OWN if each != "mistral"])
def test_what_each_tool_choice_allows(chats, name):
    chat = chats(name)
    add, wrong, say = ([(tool_name, {"a": a})] for tool_name, a in (("add", 1), ("add", "x"), ("say", "x")))
    replies = {"text": "Hi", "json": '{"b": 1}'}
    replies |= {
        key: chat.written(calls, ADD) for key, calls in {"add": add, "wrong": wrong, "say": say}.items()
    }
    if name != "llama":
        replies["twice"] = chat.written(add * 2, ADD)

    def allowed(**options):
        prompt = chat.prompt(ADD, **options)
        return {key for key, made in replies.items() if chat.allows(prompt, made)}

    twice, json_as_text = {"twice"} & replies.keys(), set() if name == "llama" else {"json"}
    assert allowed() == {"text", "add", "say"} | twice | json_as_text
    assert allowed(tool_choice="required") == {"add"} | twice  # `say` has no parameters
    assert allowed(tool_choice="required", parallel_tool_calls=False) == {"add"}
    assert allowed(tool_choice=named("add")) == {"add"}
    assert allowed(response_format="json_object") >= {"json", "add", "say"}
    assert "text" not in allowed(response_format="json_object")
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("say")]}}
    assert allowed(tool_choice=subset) == {"text", "say"} | json_as_text
    assert chat.prompt(ADD, tool_choice="none").grammar is None
    assert not chat.read(replies["add"], ADD, tool_choice="none").tool_calls


def test_the_constraint_starts_after_the_reasoning(chats):
    chat, output = chats("qwen3.5-35b-a3b"), OutputFormat(choices=["yes", "no"])
    prompt = chat.prompt(None, True, output=output)
    assert chat.allows(prompt, "Any <|turn|> text.\n</think>\n\nyes")
    assert not chat.allows(prompt, "yes")
    assert not chat.allows(prompt, "Hm</think>maybe")
    assert not chat.allows(chat.prompt(None, False, output=output), "<think>Hm</think>yes")
    left_to_the_model = chats("qwen3-0.6b").prompt(None, None, output=output)
    assert all(chat.allows(left_to_the_model, made) for made in ("<think>Hm</think>\n\nyes", "no"))
    call = chat.written([("add", {"a": 1})], ADD)
    assert chat.allows(chat.prompt(ADD, True, tool_choice="required"), [*chat.tokens("Unclosed."), *call])
    assert not chat.allows(chat.prompt(ADD, True), 'Hm[TOOL_CALLS]add[ARGS]{"a": "x"}</think>Done')


@pytest.mark.parametrize(
    ("output", "valid"),
    [
        ({"regex": r"\d{2}/[a-c]+ ?é"}, r"[0-9]{2}/[a-c]+ ?é"),
        ({"regex": " ?(ab)?"}, " ?(ab)?"),
        ({"choices": ["", " a", '"\\\n', "<think>", "世"]}, '| a|"\\\\\n|<think>|世'),
        ({"grammar": 'start: "(" start ")" | "x"\n%ignore "_"'}, r"[(_]*x[)_]*"),
        ({"grammar": '?start: "x" | "(" start ")" -> group'}, r"\(*x\)*"),
        ({"choices": ["\x7f"]}, "\x7f"),
        ({"grammar": 'root ::= "a" [0-9] | "b"'}, "a[0-9]|b"),
        ({"json_schema": '{"type": "integer", "minimum": 1, "maximum": 9}'}, "[1-9]"),
        ({"json_schema": '\ufeff{\r\n"const": 1}\r\n'}, "1"),
        ({"grammar": '\ufeffstart: A\r\n\r\nA: "a"\r\n'}, "a"),
        ({"grammar": '\ufeffroot ::= a\r\n\r\na ::= "a"\r\n'}, "a"),
        ({"json_schema": Owner}, r'(?s)\{\s*"name".*\}'),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_each_kind_of_output_format(chats, kind, output, valid):
    chat, rng = chats("hermes", kind), random.Random(0)
    plain = chat.reader.prepare(chat.reader.read("a"), OutputFormat(**output))
    for prompt in plain, chat.prompt(output=OutputFormat(**output)):
        for _ in range(5):
            assert re.fullmatch(valid, chat.walk(prompt, rng).joined("text"))


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        (
            datetime.date,
            [f"{year:04}-02-{day}" for year in (0, 1, 4, 1900, 2000, 2023, 2024) for day in (28, 29)],
        ),
        (datetime.date, ["2024-04-31", "2024-12-31", "2024-02-30", "2024-13-01"]),
        (datetime.time, ["23:59:59.5Z", "10:20:60Z"]),
        (datetime.datetime, ["2024-02-29T10:00:00+01:00", "2023-02-29T10:00:00Z", "2024-01-01T10:00:60Z"]),
    ],
)
def test_dates_and_times_are_those_that_pydantic_reads(chats, kind, texts):
    model = pydantic.create_model("Event", default=kind)
    prompt = chats("hermes").prompt(response_format=model)
    for text in (json.dumps({"default": each}) for each in texts):
        is_valid = False
        with contextlib.suppress(pydantic.ValidationError):
            is_valid = bool(model.model_validate_json(text))
        assert chats("hermes").allows(prompt, text) == is_valid, text


@pytest.mark.parametrize(("low", "high"), [(0, 0.5), (-1.5, -1), (-0.25, 0), (0, 1), (-1, 10**6)])
@pytest.mark.parametrize("bounds", [("gt", "le"), ("ge", "lt"), ("gt", "lt")], ids="-".join)
def test_numbers_are_within_the_bounds_that_pydantic_checks(chats, bounds, low, high):
    field = pydantic.Field(**dict(zip(bounds, (low, high), strict=True)))
    model = pydantic.create_model("Rate", value=(float, field))
    prompt = chats("hermes").prompt(response_format=model)
    steps = [decimal.Decimal(step) for step in ("0", "0.1", "-0.1", "0.000001", "-0.000001")]
    for text in (f'{{"value": {decimal.Decimal(at) + step:f}}}' for at in (low, high) for step in steps):
        is_valid = False
        with contextlib.suppress(pydantic.ValidationError):
            is_valid = bool(model.model_validate_json(text))
        assert chats("hermes").allows(prompt, text) == is_valid, text


@pytest.mark.parametrize("limit", [1000, 65_536])
def test_a_string_can_end_long_before_its_max_length(chats, limit):
    chat, tools = chats("qwen"), [tool("f", record(a=TEXT | {"maxLength": limit}), strict=True)]
    assert chat.allows(chat.prompt(tools), chat.written([("f", {"a": "<b>Hi</b>"})], tools))


@pytest.mark.parametrize("name", ["hermes", "qwen", "kimi"])
def test_what_pydantic_and_zod_write_is_enforced(chats, name):
    model = pydantic.create_model("M", a=pathlib.Path, b=bytes, c=pydantic.SecretStr, d=pydantic.UUID4)
    zod = record(
        a={"type": "object", "propertyNames": TEXT, "additionalProperties": False},
        b={"anyOf": [{"not": {}}, WHOLE]},
        c={"type": "array", "uniqueItems": False, "items": {"const": {"$ref": "#/data"}}, "minItems": 1},
    ) | {"propertyNames": TEXT}
    chat, rng = chats(name), random.Random(0)
    for schema, check in (model, model.model_validate), (zod, lambda value: validate(value, zod)):
        prompt = chat.prompt([tool("f", checked_schema(schema, "it"))], tool_choice=named("f"))
        for _ in range(2):
            ((_, arguments),) = calls_of(chat.walk(prompt, rng))
            check(arguments)


def test_a_name_that_would_be_read_back_as_another_is_refused(chats):
    for each in tool("a>b", record()), tool("f", record(**{"a>b": TEXT})):
        with pytest.raises(hla_jax.ConfigError, match="cannot write the name 'a>b'"):
            chats("qwen").prompt([each], tool_choice="required")


def test_a_grammar_is_compiled_once(chats):
    first, second = (chats("qwen").prompt(response_format=Owner).grammar.matcher for _ in range(2))
    assert first is second


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN)
def test_a_call_can_be_made_at_the_limits_of_tools_and_optional_keys(chats, name):
    wide = record([], **{f"k{nth}": WHOLE for nth in range(400)})
    tools = [tool("wide", wide), *(tool(f"f{nth}", record(a=WHOLE)) for nth in range(399))]
    chat = chats(name)
    made = chat.tokenizer.decode(chat.written([("wide", {"k1": 1, "k399": 2})], tools[:1]))
    assert chat.allows(chat.prompt(tools, tool_choice="required"), re.sub(r', "id": "\w+"', "", made))


def test_a_long_chain_of_references_does_not_overflow_the_stack(chats):
    links = {str(nth): {"items": {"$ref": f"#/$defs/{nth + 1}"}} for nth in range(4000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"4000": WHOLE}}
    assert chats("hermes").allows(chats("hermes").prompt(output=OutputFormat(schema)), "[[1]]")


@pytest.mark.slow
def test_too_many_arguments_in_all_are_refused_in_plain_words(chats):
    wide = record(**{f"k{nth}": WHOLE for nth in range(60)})
    with pytest.raises(hla_jax.ConfigError, match=r"it has too many rules$"):
        chats("hermes").prompt([tool(f"f{nth}", wide, strict=True) for nth in range(400)])


def nested(depth):
    return record(a=nested(depth - 1)) if depth else TEXT


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"json_schema": {"type": "text"}}, "Invalid type: text"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": TEXT | {"format": "colour"}}, "colour"),
        ({"json_schema": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#"}}, "no text satisfies it$"),
        ({"json_schema": {"oneOf": [WHOLE, {"type": "number"}]}}, "overlap; use anyOf"),
        ({"json_schema": {"propertyNames": {"maxLength": 1}}}, "propertyNames"),
        ({"json_schema": WHOLE | {"minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": "{oops"}, "not a JSON schema"),
        ({"json_schema": {"const": float("nan")}}, "not a JSON schema"),
        ({"json_schema": int}, "not a JSON schema"),
        ({"json_schema": [1]}, "must be a JSON schema"),
        ({"json_schema": nested(40)}, "limit of 64 levels"),
        ({"json_schema": {"const": "x" * 200_000}}, "limit of 200,000"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a?" * 5000}, "limit of 8,192"),
        ({"json_schema": record(a=TEXT | {"pattern": "a?" * 5000})}, "limit of 8,192"),
        ({"regex": "(" * 4000 + ")" * 4000}, "nested"),
        ({"regex": 5}, "must be a string"),
        ({"choices": []}, "at least one"),
        ({"choices": "ab"}, "list"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: " + "(" * 20_000}, "cannot be enforced"),
        ({"regex": "a", "choices": ["a"]}, "regex and choices"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_output_format_is_refused_with_its_cause(chats, options, phrase):
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        chats("hermes").prompt(output=OutputFormat(**options))


@pytest.mark.parametrize("name", ["hermes", "qwen", "kimi"])
def test_a_bad_tool_is_refused_only_if_it_would_be_enforced(chats, name):
    chat, unique = chats(name), record(a={"type": "array", "uniqueItems": True})
    assert chat.prompt([tool("f", unique)]).grammar is None
    assert chat.prompt([tool("f", unique)], tool_choice="required").grammar
    assert chat.prompt(response_format=as_format(unique, strict=False)).grammar
    for tools, options, phrase in [
        ([tool("f", unique, strict=True)], {}, "uniqueItems"),
        ([tool("f", record(a={"type": "text"}))], {"tool_choice": "required"}, "Invalid type: text"),
        ([tool("f", record(a=TEXT) | {"not": record()}, strict=True)], {}, '"not"'),
        ([tool("f", {"required": "a"}, strict=True)], {}, "'required'"),
        ([tool(f"f{nth}") for nth in range(401)], {"tool_choice": "required"}, "limit of 400"),
        ([tool("f", record([], **{f"k{n}": TEXT for n in range(401)}), strict=True)], {}, "401 optional"),
        ([tool("f", TEXT, strict=True)], {}, "must have the type object"),
        ([tool("f")], {"tool_choice": named("g")}, "names 'g'"),
        (None, {"tool_choice": "required"}, "no tool"),
        (None, {"response_format": "json_object", "output": OutputFormat(regex="a")}, "cannot be combined"),
    ]:
        with pytest.raises(hla_jax.HlaError, match=phrase):
            chat.prompt(tools, **options)
