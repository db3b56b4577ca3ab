"""That the benchmarks of fine-tuning compare equal work."""

import contextlib
import types

import jax
import pytest

from hla_jax.cli.tables.training import show_backward, show_lora
from hla_jax.tools.bench import finetuning
from hla_jax.tools.bench.settings import Settings

from support.family_cases import committed

pytestmark = pytest.mark.slow


class InThisProcess(contextlib.nullcontext):
    """Stands in for a `Worker`, since each new process would import torch again."""

    def __init__(self, log, build, *arguments):
        held = build(*arguments)
        super().__init__(types.SimpleNamespace(call=lambda function: function(held)))


def test_all_contenders_train_as_many_weights_from_the_same_loss(tmp_path, capsys, monkeypatch, request):
    pytest.importorskip("peft")
    monkeypatch.setattr(finetuning, "Worker", InThisProcess)
    cached = jax.config.jax_enable_compilation_cache
    request.addfinalizer(lambda: jax.config.update("jax_enable_compilation_cache", cached))
    settings = Settings(prompt_tokens=24, rounds=1)
    report = finetuning.measure_lora(settings, tmp_path, print, str(committed("llama")[0]))
    ours, *peers = report["contenders"].values()
    assert len(peers) == 2
    for peer in peers:
        assert peer["trained"] == ours["trained"]
        assert peer["losses"][0] == pytest.approx(ours["losses"][0], abs=1e-4)
    assert all(each["losses"][1] < each["losses"][0] for each in (ours, *peers))
    show_lora("lora", report)
    assert f"{ours['losses'][0]:.4f}" in capsys.readouterr().out


def test_the_table_of_backward_memory_divides_by_the_tokens(capsys):
    show_backward(
        "backward", {"steps": [{"tokens": 1000, "seconds": 1, "peak_bytes": 9e8, "step_bytes": 2e7}]}
    )
    assert "20.00 kB" in capsys.readouterr().out
