"""Times a build of llama.cpp, or of a fork such as ik_llama.cpp, through its own `llama-bench` program."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

from hla_jax.errors import ConfigError, HlaError, brief
from hla_jax.tools.bench.contenders import threads


class LlamaBench:
    def __init__(self, command: str) -> None:
        """`command` is the program's path, which may be followed by its options."""
        try:
            self._command = [command] if shutil.which(command) else shlex.split(command)
        except ValueError as error:
            raise ConfigError(f"--llama-bench {brief(command)} cannot be read: {error}") from None
        if not self._command or not shutil.which(self._command[0]):
            raise ConfigError(f"--llama-bench {brief(command)} does not start with a program's path")
        usage = self._run("--help").stdout
        if "--n-prompt" not in usage:
            raise ConfigError(f"--llama-bench {brief(command)} is not a llama-bench program")
        self._has_depth = "--n-depth" in usage
        self.version = ""

    def speed(self, model: Path, prompt_tokens: int, steps: int) -> dict[str, float]:
        """Returns tokens per second. The program draws its own tokens, and samples none."""
        common = "-m", model, "-t", threads(), "-r", 1, "-o", "json"
        after_prompt: tuple[object, ...] = ("-n", steps, "-d", prompt_tokens)
        if not self._has_depth:  # as ik_llama.cpp spells it
            after_prompt = ("-n", 0, "-gp", f"{prompt_tokens},{steps}")
        phases = {"prefill": ("-p", prompt_tokens, "-n", 0), "decode": ("-p", 0, *after_prompt)}
        return {phase: self._rate(*common, *test) for phase, test in phases.items()}

    def _rate(self, *arguments: object) -> float:
        done = self._run(*arguments)
        try:
            results = json.loads(done.stdout[done.stdout.find("[") :])
        except ValueError:
            results = []
        if done.returncode or len(results) != 1:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise HlaError(
                f"it gave {len(results)} results, not 1, and status {done.returncode}: {last_line}"
            )
        self.version = results[0]["build_commit"]
        return results[0]["avg_ts"]

    def _run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [*self._command, *map(str, arguments)]
        try:
            return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            raise ConfigError(f"--llama-bench {self._command[0]} cannot be run: {error}") from None
