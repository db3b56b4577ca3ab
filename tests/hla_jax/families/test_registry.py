"""A family from a user's own code."""

import dataclasses
import importlib

import pytest

import hla_jax
from hla_jax.families import Layout, llama, registry

from support.checkpoints import ROOT, copy_of, editing_json, load_small, within
from support.examples import first_example, versions
from support.family_cases import committed


@pytest.fixture
def foreign(tmp_path, monkeypatch):
    """The tiny Llama under a `model_type` that we do not know."""
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    with editing_json((folder := copy_of(committed("llama")[0], tmp_path)) / "config.json") as config:
        config["model_type"] = "my_llama"
    return folder


@pytest.fixture(params=versions("docs/adding-a-family.md", first_example))
def example(request):
    return request.param


def assert_loads(folder, family="my_llama"):
    llm, expected = load_small(folder, step_tokens=16), committed("llama")[1]
    assert llm.family == family
    within(llm.logits(expected["input_ids"]), expected["logits"])


def test_the_manuals_example(foreign, example):
    with pytest.raises(hla_jax.ConfigError, match=r"my_llama.*glm5_next"):
        load_small(foreign)
    exec(example, {})
    assert_loads(foreign)


def test_a_family_from_an_installed_package(foreign, example, tmp_path, monkeypatch):
    (about := tmp_path / "my_family-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: my-family\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[hla_jax.families]\nmy_llama = my_family:read\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(hla_jax.ConfigError, match="cannot be imported from my_family:read"):
        load_small(foreign)
    (tmp_path / "my_family.py").write_text(example.replace("hla_jax.register_family", "print"))
    importlib.invalidate_caches()
    assert_loads(foreign)


def test_another_name_for_a_family_of_ours(foreign):
    hla_jax.register_family("My_Llama", "llama")
    assert_loads(foreign, "llama")
    with pytest.raises(hla_jax.ConfigError, match="a function or a known model_type"):
        hla_jax.register_family("my_llama", "alpaca")


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        (None, "must return a Release"),
        ({"layouts": [Layout({}, "", {})]}, "no rule for the weight 'embedding'"),
        ({"layouts": Layout({}, "", {})}, "layouts must be a list"),
        ({"layouts": []}, "at least one"),
        ({"unused": r".*inv_freq"}, "unused must be a list"),
    ],
)
def test_mistakes_in_a_family_are_named(foreign, changes, phrase):
    def read(fields):
        return changes and dataclasses.replace(llama.read(fields.replacing(model_type="llama")), **changes)

    hla_jax.register_family("my_llama", read)
    with pytest.raises(hla_jax.ConfigError, match=phrase):
        load_small(foreign)


def test_a_familys_file_is_small():
    lengths = {
        path.name: len(path.read_text().splitlines()) for path in (ROOT / "hla_jax/families").glob("*.py")
    }
    assert max(lengths.values()) <= 200, lengths
