"""`capture` and the logit lens, against the equations in NumPy and against `transformers`."""

import tracemalloc

import numpy as np
import pytest

import hla_jax
from hla_jax import plots

from support.caching import TIERS
from support.checkpoints import golden, load_small, random_ids, within
from support.equations import Equations
from support.family_cases import committed
from support.meshes import needs_devices

IDS = random_ids(0, 90)  # two steps, and more than the indexer selects
INNER = ["log_decay", "beta", "kda_state", "head_out", "router_logits", "index_scores", "attention_weights"]


@pytest.fixture(scope="module")
def expected(demo_folder):
    return Equations(demo_folder).points(IDS)


def assert_as_expected(captured, expected, rows=slice(None)):
    assert captured
    for name, values in captured.items():
        within(values, expected[name][rows])


def test_attention_weights_and_index_scores_of_some_positions(demo, expected):
    names, rows = ["layers.3.attention_weights", "layers.3.index_scores"], [-1, 3, 70, 3]
    captured = demo.capture(IDS, names, positions=rows)
    assert_as_expected(captured, expected, rows)
    top_k = demo.config.indexers[0].top_k
    assert ((captured[names[0]][0] > 0).sum(axis=-1) == top_k).all() and top_k < len(IDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "gpu:interpret"},
        TIERS,
        pytest.param({"mesh": "pp=2,sp=2,tp=2"}, marks=needs_devices),
    ],
    ids=str,
)
def test_every_inner_point_equals_the_equations(demo_folder, expected, options):
    captured = load_small(demo_folder, **options).capture(
        IDS, ["embedded", *(f"*.{x}" for x in INNER), "logits"]
    )
    assert {name.rpartition(".")[2] for name in captured} == {"embedded", *INNER, "logits"}
    assert_as_expected(captured, expected)


@pytest.mark.slow
def test_attention_weights_of_the_golden_k31():
    folder, outputs = golden()
    ids = outputs["input_ids"]
    assert_as_expected(
        load_small(folder).capture(ids, "layers.*.attention_weights"), Equations(folder).points(ids)
    )


@pytest.mark.slow
def test_pooled_and_shared_selections_follow_the_scores_and_the_trace():
    folder, outputs = committed("glm")
    llm, ids = load_small(folder), outputs["input_ids"]
    captured, trace = llm.capture(ids, ["*.index_*", "*.attention_weights"]), llm.trace(ids)
    for layer in (1, 2):  # the second reuses the selection of the first
        picks = captured[f"layers.{layer}.index_ids"]
        np.testing.assert_array_equal(picks, trace.layers[layer].index_ids)
        selected = (picks[..., None] == np.arange(len(ids))).any(axis=1)
        np.testing.assert_array_equal(captured[f"layers.{layer}.attention_weights"][:, 0] > 0, selected)
    scores = captured["layers.1.index_scores"][20:]
    lowest_in = np.where(selected[20:] & np.isfinite(scores), scores, np.inf).min(axis=1)
    assert (lowest_in >= np.where(selected[20:], -np.inf, scores).max(axis=1)).all()


def test_the_lens_mixes_attention_residuals_as_the_final_norm_does(demo, expected):
    lens = demo.logit_lens(IDS)
    within(lens, np.stack([expected[f"layers.{layer}.lens"] for layer in demo.config.numbers]))
    np.testing.assert_array_equal(lens[-1], demo.logits(IDS))
    np.testing.assert_array_equal(demo.logit_lens([IDS], positions=-2)[0], lens[:, -2:-1])


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, pytest.param("pp=2,tp=2", marks=needs_devices)])
def test_the_lens_of_hyper_connections_is_the_model_cut_short(mesh):
    folder, outputs = committed("glm")
    lens = load_small(folder, mesh=mesh).logit_lens(ids := outputs["input_ids"])
    for layers in (1, 3):
        within(lens[layers - 1], load_small(folder, layers=f"0:{layers}").logits(ids))


@pytest.mark.slow
def test_a_capture_of_one_position_keeps_no_square_of_the_length():
    llm, tokens = load_small("demo", step_tokens=256, device_tokens=8192), 8192
    ids, names = random_ids(0, tokens), ["layers.2.attention_weights", "layers.2.index_scores"]
    llm.capture(ids[:512], names, positions=-1)
    tracemalloc.start()
    captured = llm.capture(ids, names, positions=-1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    within(captured[names[0]].sum(axis=-1), np.ones((1, 4)))
    assert peak < 4 * tokens**2 / 16


@pytest.mark.parametrize(
    ("names", "positions", "message"),
    [
        ("layers.3.atention_weights", None, "nearest are layers.3.attention_weights"),
        ("layers.0.attention_weights", None, "nearest are .*layers.3.attention_weights"),
        ("layers.9.*", None, "no hook point 'layers.9."),
        ([], None, "at least one"),
        ([3], None, "a name such as"),
        ("logits", [90], "the prompt's 90"),
        ("logits", slice(5, 5), "positions must"),
        ("logits", [0.5], "positions must"),
    ],
)
def test_bad_names_and_positions(demo, names, positions, message):
    with pytest.raises(hla_jax.ConfigError, match=message):
        demo.capture(IDS, names, positions=positions)


def test_a_capture_that_cannot_fit_is_refused_before_it_runs(demo, monkeypatch):
    monkeypatch.setattr(hla_jax.memory, "host_bytes", lambda: 100_000)
    steps = demo.stats.steps
    for call in (lambda: demo.capture(IDS, "*.attention_weights"), lambda: demo.logit_lens(IDS)):
        with pytest.raises(hla_jax.CapacityError, match="fewer"):
            call()
    assert demo.stats.steps == steps


def test_plots_draw_the_values_and_keep_labels_as_text(expected):
    weights, labels = expected["layers.3.attention_weights"][-2:], ["$\\nonsense{$", "b"]
    figure = plots.attention(weights, [1], labels)
    within(figure.axes[0].images[0].get_array(), weights[:, 1])
    figure.draw_without_rendering()
    picks = plots.selection(np.array([[0, -1], [1, 7]])).axes[0].collections[0].get_offsets()
    assert picks.tolist() == [[0, 0], [1, 1], [7, 1]]
    bars = plots.routing(np.array([[0, 2], [1, 2]])).axes[0].patches
    assert [bar.get_height() for bar in bars] == [0.5, 0.5, 1]
    spans = (
        plots.memory_span(np.log(np.full((3, 1, 2), [0.5, 0.5**0.1]))).axes[0].collections[0].get_offsets()
    )
    within(spans[:, 1], [1, 10])
    with pytest.raises(hla_jax.ConfigError, match="index_ids"):
        plots.selection(weights)
