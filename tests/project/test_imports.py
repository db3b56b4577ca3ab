import subprocess
import sys

from importlinter.cli import lint_imports

from support.checkpoints import ROOT


def test_imports_go_one_way():
    assert lint_imports(config_filename=str(ROOT / "pyproject.toml"), no_cache=True) == 0


def test_the_command_starts_without_the_peers_or_the_hub():
    program = "import sys, hla_jax.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "hla_jax.llm" in loaded
    assert not {"torch", "transformers", "llama_cpp", "huggingface_hub"} & set(loaded)
