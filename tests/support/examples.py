"""Finds the notebooks and documented examples, in the checkout and in each release."""

import json
import re
import subprocess

import pytest

from support.checkpoints import ROOT

RELEASES = sorted({path.name[:7] for path in (ROOT / "tests/release").iterdir()})


def versions(pattern, code_of):
    """Each distinct program among the files that match, in the checkout and in the releases' commits."""
    programs = {code_of(path.read_text()): path.stem for path in sorted(ROOT.glob(pattern))}
    for release in RELEASES:
        for name in _git("ls-tree", "-r", "--name-only", release).splitlines():
            if (ROOT / name).match(str(ROOT / pattern)):
                programs.setdefault(code_of(_git("show", f"{release}:{name}")), f"{release}:{name}")
    return [pytest.param(program, id=name) for program, name in programs.items()]


def _git(*arguments):
    """Gives nothing in a copy that lacks the history."""
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout


def notebook_cells(notebook):
    return tuple("".join(c["source"]) for c in json.loads(notebook)["cells"] if c["cell_type"] == "code")


def first_example(page):
    return re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]


def examples_under(page, heading):
    return re.findall(r"```python\n(.*?)```", page.split(f"\n## {heading}\n")[1].split("\n## ")[0], re.DOTALL)
