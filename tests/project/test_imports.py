import graphlib
import re
import subprocess
import sys

import grimp

from support.checkpoints import ROOT


def test_imports_go_one_way():
    # In a process of its own, since it turns off every other logger.
    program = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too."""
    graph = grimp.build_graph("pallas_kernels", "sharding", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "pallas_kernels.backends" in graphlib.TopologicalSorter(imports).static_order()


def test_no_layer_or_engine_file_knows_a_family():
    files = [
        path for part in ("layers", "engine", "cache") for path in (ROOT / "hla_jax" / part).glob("*.py")
    ]
    assert len(files) > 20
    assert [
        path.name
        for path in files
        if re.search(r"(?i)kimi|glm|qwen|llama|family|model_type", path.read_text())
    ] == []


def test_the_command_starts_without_the_peers_or_the_hub():
    program = "import sys, hla_jax.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "hla_jax.llm" in loaded
    assert not {"torch", "transformers", "llama_cpp", "huggingface_hub", "lm_eval", "matplotlib"} & set(
        loaded
    )
