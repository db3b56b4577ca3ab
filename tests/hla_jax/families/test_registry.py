"""A family from a user's own code."""

import dataclasses
import re

import pytest

import hla_jax
from hla_jax.families import llama, registry

from support.checkpoints import ROOT, copy_of, editing_json, load_small, within
from support.family_cases import committed


@pytest.fixture
def foreign(tmp_path, monkeypatch):
    """The tiny Llama under a `model_type` that we do not know."""
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    with editing_json((folder := copy_of(committed("llama")[0], tmp_path)) / "config.json") as config:
        config["model_type"] = "my_llama"
    return folder


@pytest.fixture
def example():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/adding-a-family.md").read_text(), re.DOTALL)[0]


def assert_loads(folder):
    llm, expected = load_small(folder, step_tokens=16), committed("llama")[1]
    assert llm.family == "my_llama"
    within(llm.logits(expected["input_ids"]), expected["logits"])


def test_the_manuals_example(foreign, example):
    with pytest.raises(hla_jax.ConfigError, match=r"my_llama.*glm5_next"):
        load_small(foreign)
    exec(example, {})
    assert_loads(foreign)


def test_a_family_from_an_installed_package(foreign, example, tmp_path, monkeypatch):
    (tmp_path / "my_family.py").write_text(example.replace("hla_jax.register_family", "print"))
    (about := tmp_path / "my_family-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: my-family\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[hla_jax.families]\nmy_llama = my_family:read\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert_loads(foreign)


def test_mistakes_in_a_family_are_named(foreign):
    def without_layer_rules(fields):
        release = llama.read(
            hla_jax.families.Fields({**fields._values, "model_type": "llama"}, "config.json")
        )
        return dataclasses.replace(release, layouts=[dataclasses.replace(release.layouts[0], layer={})])

    for read, phrase in (
        (lambda fields: None, "must return a Release"),
        (without_layer_rules, "no rule .*'mlp.down'"),
    ):
        hla_jax.register_family("My_Llama", read)
        with pytest.raises(hla_jax.ConfigError, match=phrase):
            load_small(foreign)
    with pytest.raises(hla_jax.ConfigError, match="a model_type and a function"):
        hla_jax.register_family(llama.read, "my_llama")


def test_a_familys_file_is_small():
    lengths = {
        path.name: len(path.read_text().splitlines()) for path in (ROOT / "hla_jax/families").glob("*.py")
    }
    assert max(lengths.values()) <= 200, lengths
