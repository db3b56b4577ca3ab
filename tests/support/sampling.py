"""Chooses the slow cases that CI runs: the suites that a change touches, and a rotating share of the rest."""

import os
import subprocess
import zlib
from collections import defaultdict
from fnmatch import fnmatch

ONE_IN = 4
# A change that touches a larger share of all cases runs half of them, and the usual share of `LONG_SUITES`.
# Tests with few cases then skip turns too. That keeps CI under 35 minutes.
WIDE_CHANGE = 1 / 3
RECENT_HOURS = 4

# Their tests take up to minutes each and have few cases, so they do not keep a case on every turn.
LONG_SUITES = [
    "hla_jax/mesh/test_*processes.py",
    "hla_jax/planning/test_compiling.py",
    "hla_jax/server/test_programs.py",
    "hla_jax/speculation/test_settings.py",
    "hla_jax/test_npu.py",
    "hla_jax/test_smollm2.py",
    "hla_jax/tools/*",
    "hla_jax/training/test_peft.py",
    "pallas_kernels/test_aarch64.py",
    "pallas_kernels/test_released_sizes.py",
    "project/test_install.py",
]

# Beside these, a source file has the tests in the folder of the same name under tests/.
SUITES_OF = {
    "hla_jax/layers/*": ["hla_jax/test_golden.py", "hla_jax/test_model.py", "hla_jax/test_transformers.py"],
    "hla_jax/layers/remat.py": ["hla_jax/test_gradients.py"],
    "hla_jax/families/quantised/*": ["hla_jax/checkpoint/quantised/*"],
    "hla_jax/layers/quantised.py": ["hla_jax/checkpoint/quantised/*"],
    "hla_jax/layers/*hook*": ["hla_jax/hooks/*"],
    "hla_jax/layers/derived_points.py": ["hla_jax/hooks/*"],
    "hla_jax/layers/packing.py": ["hla_jax/test_model_inputs.py"],
    "hla_jax/nn.py": ["hla_jax/test_model_inputs.py"],
    "hla_jax/*/lora.py": ["hla_jax/checkpoint/test_*lora.py", "hla_jax/checkpoint/test_peft.py"],
    "hla_jax/layers/experts.py": ["hla_jax/checkpoint/test_expert_lora.py"],
    "hla_jax/layers/initialisers.py": ["hla_jax/test_create.py"],
    "hla_jax/creating.py": ["hla_jax/test_create.py"],
    "hla_jax/layers/vision.py": ["hla_jax/images/*"],
    "hla_jax/layers/mesh_*": ["hla_jax/mesh/*"],
    "hla_jax/*draft*": ["hla_jax/speculation/*"],
    "hla_jax/*/mtp.py": ["hla_jax/speculation/*"],
    "hla_jax/engine/speculation/*": ["hla_jax/speculation/*"],
    "hla_jax/engine/images.py": ["hla_jax/images/*"],
    "hla_jax/cli/finetune.py": ["hla_jax/training/test_finetune.py"],
    "hla_jax/sessions/*": ["hla_jax/cache/*"],
    "hla_jax/cli/*": ["hla_jax/test_cli.py"],
    "hla_jax/demo/*": ["hla_jax/tools/test_bundled.py"],
    "hla_jax/demo_draft/*": ["hla_jax/speculation/test_demo_draft.py"],
    "hla_jax/tools/demo/*": ["hla_jax/speculation/test_demo_draft.py"],
    "hla_jax/config.py": ["hla_jax/test_shapes.py"],
    "hla_jax/l*.py": ["hla_jax/test_smollm2.py"],
    "sharding/*": ["hla_jax/mesh/*"],
    "pallas_kernels/*": ["pallas_kernels/test_backends.py", "pallas_kernels/test_released_sizes.py"],
    "pallas_kernels/*/backward.*": ["pallas_kernels/test_derivatives.py", "hla_jax/test_gradients.py"],
    "pallas_kernels/d*.py": ["pallas_kernels/test_derivatives.py"],
    "pallas_kernels/attention/*": ["pallas_kernels/test_*_pools.py"],
    "pallas_kernels/scaled_rows.py": ["pallas_kernels/test_scaled_pools.py", "hla_jax/cache/test_8_bits.py"],
    "pallas_kernels/sparse/*": ["pallas_kernels/test_select.py"],
    "pallas_kernels/tiles/*": ["pallas_kernels/*"],
    "pallas_kernels/ascend/*": ["pallas_kernels/*", "hla_jax/test_npu.py"],
    "pallas_kernels/*/*.cc": ["project/test_install.py", "pallas_kernels/test_aarch64.py"],
    "pallas_kernels/*/*.h": ["project/test_install.py", "pallas_kernels/test_aarch64.py"],
    "CMakeLists.txt": ["project/test_install.py"],
    "pyproject.toml": ["project/test_install.py"],
    "README.md": ["project/test_examples.py"],
    "notebooks/*": ["project/test_examples.py"],
}


def _git(root, *arguments):
    """The lines that git prints. There are none outside a repository."""
    return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True).stdout.splitlines()


def changed_files(root):
    """The files that differ from the commit `$CI_BASE`.

    A fresh clone does not say where a change began. So without that variable, the change is the work tree
    and the commits of the `RECENT_HOURS` before the last one.
    """
    if base := os.environ.get("CI_BASE"):
        assert _git(root, "rev-parse", "-q", "--verify", f"{base}^{{commit}}"), f"CI_BASE={base} is no commit"
        return set(_git(root, "diff", "--name-only", base))
    files = set(_git(root, "diff", "--name-only", "HEAD"))
    for last in _git(root, "log", "-1", "--format=%ct"):
        since = int(last) - RECENT_HOURS * 3600
        files.update(_git(root, "log", "--name-only", "--format=", f"--since=@{since}"))
    return files


def touched_suites(files):
    """Patterns of the test files that cover the changed files, relative to tests/."""
    suites = set()
    for file in files:
        package, _, rest = file.partition("/")
        folder = rest.split("/")[0]
        suites |= {rest} if package == "tests" else {f"{package}/{folder}/*", f"{package}/test_{folder}.py"}
        suites |= {suite for source, own in SUITES_OF.items() if fnmatch(file, source) for suite in own}
    return suites


def sample(node_ids, suites, turn):
    """Any `ONE_IN` turns in a row run all cases. A test keeps one, unless it is long or the change wide."""
    cases = defaultdict(list)
    for node_id in sorted(node_ids, key=lambda node_id: zlib.crc32(node_id.encode())):
        cases[node_id.partition("[")[0]].append(node_id)
    touched = {test for test in cases if _is_in(test, suites)}
    is_wide = sum(len(cases[test]) for test in touched) > WIDE_CHANGE * len(node_ids)
    kept = set()
    for test, own in cases.items():
        is_long = _is_in(test, LONG_SUITES)
        one_in = ONE_IN if test not in touched or (is_wide and is_long) else 2 if is_wide else 1
        step = one_in if is_long or is_wide else min(one_in, len(own))
        kept.update(own[(turn + zlib.crc32(test.encode())) % step :: step])
    return kept


def _is_in(test, suites):
    return any(fnmatch(test.partition("::")[0], f"tests/{suite}") for suite in suites)


def turn_of_head(root):
    """The commit's hash as a number. A count of commits would stand still if changes came in fours."""
    return int("".join(_git(root, "rev-parse", "HEAD")) or "0", 16)
