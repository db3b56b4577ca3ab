"""The native kernels' own tests, on their aarch64 build under qemu-user."""

import os
import re
import subprocess
import sys

import pytest

from support import aarch64
from support.checkpoints import ROOT

pytestmark = pytest.mark.slow


def test_the_kernels_pass_their_tests_on_aarch64(tmp_path, pytestconfig):
    if missing := aarch64.missing_tools():
        pytest.skip(f"not installed: {', '.join(missing)}")
    aarch64.build(ROOT, tmp_path)
    assert (tmp_path / "acl_launcher.so").read_bytes()[18] == 183  # ELF's number for the machine
    assert aarch64.instruction_sets(tmp_path, "cortex-a53") == ["scalar", "portable"]

    # The test that is left out would copy a pool of many gigabytes to the emulator.
    chosen = "(portable or dotprod) and not two_to_the_32"
    command = [sys.executable, "-m", "pytest", "-q", "-rA", "-p", "support.aarch64", "-k", chosen]
    command += ["tests/pallas_kernels", *["--sample"] * pytestconfig.getoption("sample")]
    variables = os.environ | {aarch64.FOLDER_VARIABLE: str(tmp_path), "PYTHONPATH": str(ROOT / "tests")}
    variables.pop("PYTEST_ADDOPTS", None)
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr
    assert re.search(r"^PASSED .*test_the_largest_integers.*dotprod", done.stdout, re.MULTILINE)
    for suite in ("attention", "kda", "matmul", "residual", "select", "step_operators"):
        assert f"PASSED tests/pallas_kernels/test_{suite}.py" in done.stdout
