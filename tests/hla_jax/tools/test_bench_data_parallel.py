"""The benchmark of two data-parallel processes, on a tiny model. Its speeds are not checked."""

import os

import pytest

from hla_jax.cli.tables.speed import show_data_parallel
from hla_jax.families.presets import tiny_config
from hla_jax.tools.bench import data_parallel, speed
from hla_jax.tools.bench.settings import Settings


@pytest.mark.slow
@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="it needs two cores")
def test_each_contender_has_its_cores_and_gives_the_same_replies(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(speed.SHAPES, data_parallel.SHAPE, speed.Shape(tiny_config(2), ()))
    monkeypatch.setattr(data_parallel, "BATCHES", (2,))
    cores, settings = os.sched_getaffinity(0), Settings(decode_tokens=3, rounds=1)
    report = data_parallel.measure_data_parallel(settings, tmp_path, lambda text: None)
    rows = report["batches"][2].values()
    assert [(row["cores"], row["same_replies"]) for row in rows] == [(1, 1), (1, 1), (2, 1)]
    assert os.sched_getaffinity(0) == cores
    show_data_parallel("dp", report)
    assert data_parallel.TWO_RANKS in capsys.readouterr().out


def test_it_is_skipped_on_one_core(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    report = data_parallel.measure_data_parallel(Settings(), tmp_path, lambda text: None)
    assert not report["batches"] and "two cores" in report["skipped"][data_parallel.TWO_RANKS]
