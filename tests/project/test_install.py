"""Ways to install, each used from outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from support.checkpoints import ROOT, golden

pytestmark = pytest.mark.slow

SLOWER_PATH = "slower `xla` path"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def install(tmp_path, source, **variables):
    """Into a new environment that sees this one's packages, but not its editable hla-jax."""
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    pip = sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python"
    run(*pip, "install", "--no-deps", source, env=os.environ | variables)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


def generate(tmp_path):
    """Checks the golden continuation, and gives the command's remarks."""
    folder, expected = golden()
    ids = ",".join(map(str, expected["input_ids"]))
    done = run(tmp_path / "venv/bin/hla", "generate", folder, "--ids", ids, "-n", 12, cwd=tmp_path)
    assert done.stdout.split() == [str(token) for token in expected["greedy_ids"]]
    return done.stderr


def test_a_wheel_from_a_git_url_with_only_its_declared_dependencies(tmp_path):
    source = f"git+{ROOT.as_uri()}" if (ROOT / ".git").exists() else ROOT
    # All other tests use the optimised kernels, which take three times as long to build.
    unoptimised = "--config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", unoptimised, "-w", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert tops == {"hla_jax", "hla_jax_plugin", "pallas_kernels", "sharding"}
    draft = {f"hla_jax/demo_draft/{file.name}" for file in (ROOT / "hla_jax/demo_draft").iterdir()}
    assert draft <= set(zipfile.ZipFile(wheel).namelist())
    venv.create(tmp_path / "venv", symlinks=True, with_pip=True)
    run(tmp_path / "venv/bin/pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", wheel)
    (ascend,) = tmp_path.glob("venv/lib/python*/site-packages/pallas_kernels/ascend")
    libraries = {"pjrt_plugin.so", "libascendcl.so", "libruntime.so", "libhccl.so"}
    assert {file.name for file in ascend.rglob("*.so")} == (libraries if sys.platform == "linux" else set())
    assert all(os.access(ascend / "emulator/bin" / name, os.X_OK) for name in ("hivmc", "hivmc-a5"))
    remarks = generate(tmp_path)
    assert "native backend" in remarks and SLOWER_PATH not in remarks
    assert (
        "hla-demo.png shows" in run(tmp_path / "venv/bin/hla", "demo", "--tokens", 500, cwd=tmp_path).stdout
    )


def test_without_a_compiler_it_installs_and_says_so_once(tmp_path):
    install(tmp_path, ROOT, CXX="/no/such/compiler")
    remarks = generate(tmp_path)
    assert "xla backend" in remarks
    assert remarks.count(SLOWER_PATH) == 1
