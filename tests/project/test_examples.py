"""The notebooks and the documented examples run: today's, and those of each release."""

import re

import pytest

import hla_jax

from support.checkpoints import ROOT
from support.examples import first_example, notebook_cells, versions


@pytest.mark.slow
@pytest.mark.parametrize("cells", versions("notebooks/*.ipynb", notebook_cells))
def test_a_notebook_runs(cells, tmp_path):
    nbclient, v4 = pytest.importorskip("nbclient"), pytest.importorskip("nbformat.v4")
    notebook = v4.new_notebook(cells=list(map(v4.new_code_cell, cells)))
    assert all(
        cell.outputs for cell in nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path).cells
    )


@pytest.mark.slow
@pytest.mark.parametrize("example", versions("README.md", first_example))
def test_the_readmes_example_runs(example, capsys):
    exec(example, {})
    assert "48213" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("page", ["interpretability", "own-models", "speculation"])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert len(examples) > 1
    exec("".join(examples), {"hla_jax": hla_jax})
