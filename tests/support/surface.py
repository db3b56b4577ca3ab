"""The public surface of the installed hla-jax, as facts. A later release may add facts, and never lose one.

`python -m support.surface`, run in `tests/`, prints them for a new file in `tests/release/`.
"""

import dataclasses
import importlib
import inspect
import json
import re

import jax
import typer.main

import hla_jax
from hla_jax.cli import app

from support.checkpoints import golden, load_small
from support.serving import HELLO, NAME, serving

MODULES = ["hla_jax", "hla_jax.evaluation", "hla_jax.families", "pallas_kernels", "sharding"]
CONFIGS = [
    *("KdaConfig", "KeyPoolConfig", "IndexerConfig", "LatentAttentionConfig", "RotaryConfig"),
    *("AttentionConfig", "MlpConfig", "MoeConfig", "LayerConfig", "ModelConfig"),
    *("PlainResiduals", "AttentionResiduals", "HyperConnections"),
]
# Only `load` and the calls of `LLM` make these.
NOT_BUILT_BY_USERS = {"LLM", "Session", "Stream", "Tokenizer"}


def parameters(name, function):
    for place, (key, p) in enumerate(inspect.signature(function).parameters.items()):
        if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) or key in ("self", "cls"):
            continue
        yield f"{name}({key})"
        if p.kind is not p.KEYWORD_ONLY:
            yield f"{name}({key}) is argument {place}"
        if p.default is not p.empty:
            yield f"{name}({key}) is optional"


def members(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from parameters(name, thing)
    if not inspect.isclass(thing):
        return
    if issubclass(thing, Exception):
        yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:-3])
        return
    if thing.__name__ not in NOT_BUILT_BY_USERS:
        yield from parameters(name, thing)
    fields = [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    for key in {*fields, *dir(thing)} - {"count", "index"}:
        if not key.startswith("_"):
            yield f"{name}.{key}"
            if inspect.isfunction(method := getattr(thing, key, None)):
                yield from parameters(f"{name}.{key}", method)


def python_facts():
    for name in MODULES:
        module = importlib.import_module(name)
        for key in module.__all__:
            yield from members(f"{name}.{key}", getattr(module, key))
    for key in CONFIGS:
        yield from members(f"hla_jax.config.{key}", getattr(importlib.import_module("hla_jax.config"), key))
    yield from (f"backend {name}" for name in importlib.import_module("pallas_kernels").BACKENDS)
    for name, command in typer.main.get_command(app).commands.items():
        yield f"hla {name}"
        for p in command.params:
            yield from (f"hla {name} {flag}" for flag in (*p.opts, *p.secondary_opts) if flag.startswith("-"))


def weight_facts():
    """Notebooks reach weights by attribute, and `Layout` names them."""
    model = load_small(golden()[0]).model
    for path, _ in jax.tree.leaves_with_path(model, is_leaf=lambda x: hasattr(x, "get_value")):
        keys = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        if keys[0] != "vision" and (keys[0] != "layers" or keys[1] in ("0", "1", "3")):
            yield "weight " + ".".join(keys)


def field_paths(value, prefix):
    """The dotted path of everything in a JSON value."""
    if isinstance(value, list):
        for item in value:
            yield from field_paths(item, f"{prefix}[]")
    elif isinstance(value, dict) and not prefix.endswith("logprobs.top_logprobs[]"):  # its keys are tokens
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from field_paths(item, f"{prefix}.{key}")


def _accepted(schema, prefix, definitions):
    """The fields and the values that a JSON schema takes."""
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    yield from (f"{prefix} may be {value!r}" for value in schema.get("enum", ()))
    yield from [f"{prefix} may be {schema['type']}"] if "type" in schema else ()
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _accepted(option, prefix, definitions)
    if "items" in schema:
        yield from _accepted(schema["items"], f"{prefix}[]", definitions)
    for key, field in schema.get("properties", {}).items():
        yield from [f"{prefix}.{key} is optional"] * (key not in schema.get("required", ()))
        yield from _accepted(field, f"{prefix}.{key}", definitions)


def server_facts(served):
    """A server's routes, the fields that they take and give, and its metrics."""
    spec = served.call("GET", "/openapi.json")[1]
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            yield from (f"{route} takes {each['name']}" for each in operation.get("parameters", ()))
            for body in operation.get("requestBody", {}).get("content", {}).values():
                yield from _accepted(body["schema"], f"{route} body", spec["components"]["schemas"])
    short = {"max_tokens": 2, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    text = short | {"prompt": "a", "logprobs": 1}
    chat = short | {"messages": HELLO, "logprobs": True, "top_logprobs": 1}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    names = {"session": served.post("/v1/sessions")["id"], "name": NAME}
    for method, path, body in [
        *(("POST", "/v1/completions", body) for body in (text, text | streamed, {})),
        *(("POST", "/v1/chat/completions", body) for body in (chat, chat | streamed)),
        ("POST", "/v1/sessions", {}),
        ("POST", "/v1/sessions/{session}/append", {"prompt": "a"}),
        ("POST", "/v1/sessions/{session}/completions", text),
        *((method, "/v1/sessions/{session}", None) for method in ("GET", "DELETE")),
        *(
            ("GET", path, None)
            for path in ("/v1/models", "/v1/models/{name}", "/health/live", "/health/ready")
        ),
    ]:
        status, answer = served.call(method, path.format(**names), body)
        if isinstance(answer, str):
            answer = [json.loads(event) for event in re.findall(r"^data: (\{.*)", answer, re.MULTILINE)]
        yield from field_paths(answer, f"{method} {path} answers {status}")
    for name in re.findall(r"^# TYPE (hla_\w+)", served.call("GET", "/metrics")[1], re.MULTILINE):
        yield f"metric {name}"


if __name__ == "__main__":
    with serving(hla_jax.load("demo")) as served:
        print(*sorted({*python_facts(), *weight_facts(), *server_facts(served)}), sep="\n")
