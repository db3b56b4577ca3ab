"""The notebooks and the README's example run as they stand."""

import re

import pytest

from support.checkpoints import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbclient.NotebookClient(nbformat.read(path, 4), timeout=600).execute(cwd=tmp_path)
    assert all(cell.outputs for cell in notebook.cells if cell.cell_type == "code")


def test_the_readmes_example_runs(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out
