import json

import jax
import pytest

import hla_jax
from hla_jax import memory
from hla_jax.cli import main
from hla_jax.planning.chips import CHIPS, known_chip

from support.checkpoints import ROOT, load_small, random_ids, released, within
from support.equations import Equations
from support.meshes import needs_devices
from support.plans import PUBLISHED, chip_table, published_table

OWN = {"memory_gb": 0.0012, "bandwidth_gb_per_s": 100, "tflops": 1.5, "link_gb_per_s": 10}


@pytest.fixture
def own_chip(tmp_path):
    """It has room for little more than the demo model's weights."""
    (path := tmp_path / "<tiny>.json").write_text(json.dumps(OWN))
    return path


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(["plan", *map(str, arguments)])
    return end.value.code, *capsys.readouterr()


def test_the_fewest_chips_for_the_flagship():
    made = hla_jax.plan(released("kimi-k3.1-pro"), "TPU v5p")
    assert (made.chips, made.context, made.fits, len(made.meshes)) == (32, 1 << 20, True, 3)
    waits = [each.first_token_seconds + 1024 * each.token_seconds for each in made.meshes]
    assert waits == sorted(waits)
    assert "It would fit on 32 chips" in hla_jax.plan(released("kimi-k3.1-pro"), "v5p:16").verdict


def test_a_plan_that_does_not_fit_says_by_how_much_and_each_remedy_is_true(demo_folder, own_chip):
    options = {"chips": f"{own_chip}:4", "context": 3000, "batch": 3, "step_tokens": 16}

    def fits(**changes):
        return hla_jax.plan(demo_folder, **options | changes).fits

    made = hla_jax.plan(demo_folder, **options)
    assert not made.fits and made.excess_bytes == made.memory.total - 1_200_000 > 0
    assert memory.format_bytes(made.excess_bytes) in str(made)
    chips, context, batch = (int("".join(filter(str.isdigit, text))) for text in made.remedies)
    assert fits(chips=f"{own_chip}:{chips}") and fits(batch=batch) and fits(context=context)
    assert not fits(context=context + 1, mesh=made.mesh) and not fits(batch=batch + 1, mesh=made.mesh)


@pytest.mark.slow
def test_no_roofline_is_slower_than_what_was_published_and_the_docs_have_them():
    for case in PUBLISHED:
        assert 0.01 < case.estimate() / case.seconds < 1, case
    assert "\n".join(published_table()) in (ROOT / "docs/planning.md").read_text()


def test_the_docs_have_each_chips_figures():
    assert all(row in (ROOT / "docs/planning.md").read_text() for row in chip_table())


def test_a_roofline_by_hand(tmp_path):
    """One chip reads a dense model's weights and cache for a token, and multiplies for a prompt."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 1024}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2048}
    (path := tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **heads}))
    weights, (made,) = 32 * 4096 * (3 * 14336 + 2 * 4096 + 2 * 1024), hla_jax.plan(path, "h100:1").meshes
    assert made.token_seconds == pytest.approx(2 * (weights + 32 * 2048 * 2048) / 3.35e12, rel=0.01)
    assert made.first_token_seconds == pytest.approx(
        2 * 2048 * (weights + 32 * 1024 * 8192) / 990e12, rel=0.01
    )


def test_the_command_its_json_and_its_plot(capsys, demo_folder, own_chip, tmp_path):
    status, out, _ = run(capsys, demo_folder, "--chips", "H100:2", "--context", 500, "--batch", 2, "--json")
    assert status == 0 and json.loads(out) == hla_jax.plan(demo_folder, "h100:2", 500, 2).as_dict()
    status, out, _ = run(capsys, demo_folder / "config.json", "--chips", f"{own_chip}:1", "--context", 900)
    assert status == 1 and "does not fit" in out and "roofline estimates" in out
    made = hla_jax.plan(demo_folder, own_chip, 500, step_tokens=16)
    assert "&lt;tiny&gt;" in made._repr_html_() and "<tiny>" not in made._repr_html_()
    assert (
        made.by_context[500] == made.memory
        and made.by_context[max(made.by_context)].cache > made.memory.cache
    )
    pytest.importorskip("matplotlib")
    assert len(made.plot(tmp_path / "memory.png").axes[0].collections) == 4
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(hla_jax.ConfigError, match="cannot save the plot"):
        made.plot(tmp_path / "absent" / "memory.png")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--chips", "b200:8"], "choose from 910b, a3, 950, v5e, v5p, v6e, v7, h100, h200 and cpu"),
        (["--chips", "v5p:0"], "count of chips must be a whole number from 1 to 4,096"),
        (["--chips", "v5p:many"], "not 'many'"),
        (["--context", 2**21], "context must be a whole number from 1 to"),
        (["--batch", 0], "batch must be"),
        (["--chips", "v7:4", "--mesh", "tp=4"], "it has 4 devices, and 4 chips have 8"),
        (["--chips", "h100", "--mesh", "tp=3"], "does not divide the 4 heads"),
        (["--chips", "a3:1", "--compile"], "no compiler of whole models for a3"),
        (["--chips", "v5p:3", "--compile"], "needs a whole slice of v5p: 4, 8"),
    ],
)
def test_bad_input(capsys, demo_folder, arguments, message):
    status, _, error = run(capsys, demo_folder, *arguments)
    assert status == 2 and message in error


def test_a_chips_file_as_windows_saves_it_and_with_mistakes(demo_folder, own_chip):
    clean = hla_jax.plan(demo_folder, f"{own_chip}:2").as_dict()
    text = json.dumps({key.upper(): value for key, value in OWN.items()}, indent=1).replace("\n", "\r\n\r\n")
    own_chip.write_bytes(text.encode("utf-16"))
    assert hla_jax.plan(demo_folder, f" {own_chip} : 2 ").as_dict() == clean
    for changes, message in ({"tflops": None}, "tflops is missing"), ({"device": 2}, "device is 2"):
        own_chip.write_text(json.dumps(OWN | changes))
        with pytest.raises(hla_jax.ConfigError, match=message):
            hla_jax.plan(demo_folder, own_chip)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("TPU v5 lite", "v5e"),
        ("TPU v5", "v5p"),
        ("TPU v6 lite", "v6e"),
        ("TPU7x", "v7"),
        ("Ascend 910B", "910b"),
    ],
)
def test_jaxs_names_for_chips(kind, name):
    assert known_chip(kind) == CHIPS[name]


@needs_devices
def test_auto_takes_all_devices_and_gives_the_same_function(demo_folder):
    llm, ids = load_small(demo_folder, mesh="Auto"), random_ids(0, 4)
    assert {device for leaf in jax.tree.leaves(llm.model) for device in leaf.devices()} == set(jax.devices())
    within(llm.logits(ids), Equations(demo_folder)(ids)["logits"])


@needs_devices
def test_auto_follows_the_memory_there_is(demo_folder, monkeypatch):
    def mesh_with(free):
        monkeypatch.setattr(memory, "device_bytes", lambda *_: free)
        return load_small(demo_folder, mesh="auto", device_tokens=100_000).mesh

    assert mesh_with(1 << 30) != mesh_with(7_000_000)
    with pytest.raises(hla_jax.CapacityError, match=r"no mesh of these 8 devices .* short"):
        mesh_with(1_000_000)
