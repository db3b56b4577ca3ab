"""A machine with a platform named `npu`, for a subprocess: a PJRT plugin, ACL and `hivmc`, all stand-ins."""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import jax
import pytest

from pallas_kernels.ascend import handler, plugin, tools

HERE = Path(__file__).parent

PUBLISHED_PLUGIN = {
    "NPU_DOUBLE_SKIPS": "1",
    "NPU_DOUBLE_LACKS": "while,case,if,sort,scatter,dynamic_update_slice,reduce_window",
}
"""The settings under which the double fails where XLA-NPU would. See plugin.c."""

_PRELUDE = "import json\ndef report(**facts): print(json.dumps(facts))\n"


@functools.cache
def _built():
    package = importlib.util.find_spec("xla_plugins") and importlib.util.find_spec("xla_plugins.xla_cpu_pjrt")
    if not package:
        pytest.skip("xla-cpu-pjrt is not installed")
    if not (compiler := shutil.which("cc")) or not handler.path():
        pytest.skip("there is no C compiler, or the package was built without one")
    inner, scratch = Path(package.origin).parent, tempfile.TemporaryDirectory(prefix="hla-npu-")
    headers = "-I", inner / "include", "-I", jax.ffi.include_dir(), f'-DINNER="{inner}/xla_cpu_pjrt.so"'
    for source, library in (("plugin.c", f"plugin/{plugin.LIBRARY}"), ("acl.c", "acl/libascendcl.so")):
        (target := Path(scratch.name, library)).parent.mkdir()
        command = compiler, "-shared", "-fPIC", f"-Wl,-soname,{target.name}", *headers, HERE / source
        subprocess.run([*command, "-o", target, "-ldl"], check=True)
    return scratch


def folder(part):
    """Of "plugin" or "acl"."""
    return Path(_built().name, part)


def need_compiler():
    if problem := tools.problem():
        pytest.skip(problem)


def environment(**changes):
    """As after CANN's set_env.sh, with the plugin on the library path. None removes a variable."""
    variables = os.environ | {
        "ASCEND_HOME_PATH": str(folder("acl")),
        "SOC_VERSION": "Ascend910B3",
        "LD_LIBRARY_PATH": f"{folder('plugin')}:{folder('acl')}",
        "PATH": f"{HERE / 'bin'}:{os.defpath}",
        "PYTHONPATH": str(HERE.parents[1]),
        "TF_CPP_MIN_LOG_LEVEL": 3,  # the CPU plugin complains of a newer JAX's options at each compilation
        "JAX_PLATFORMS": None,
        "PJRT_NAMES_AND_LIBRARY_PATHS": None,
        "XLA_NPU_ROOT_DIR": None,
    }
    return {name: str(value) for name, value in (variables | changes).items() if value is not None}


def run(program, **changes):
    """Gives all that the program passed to `report`, and its standard error as "log"."""
    command = sys.executable, "-c", _PRELUDE + textwrap.dedent(program)
    done = subprocess.run(command, env=environment(**changes), capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    reports = map(json.loads, done.stdout.splitlines())
    return {"log": done.stderr} | {name: value for facts in reports for name, value in facts.items()}
