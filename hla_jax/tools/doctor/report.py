"""The device report, which the owner of an accelerator can send in."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

from hla_jax.errors import ConfigError

FORMAT = 1


class Report:
    """Each `update` writes valid JSON atomically, so a crash keeps earlier results."""

    def __init__(self, path: Path | None) -> None:
        self.path = path or Path(time.strftime("hla-device-report-%Y%m%d-%H%M%S.json"))
        self.contents: dict[str, Any] = {"format": FORMAT, "finished": False}
        try:
            self.path.touch(exist_ok=False)
        except FileExistsError:
            raise ConfigError(f"{self.path} exists; remove it, or choose another --report") from None
        except OSError as error:
            raise self._unwritable(error) from None
        self.update()

    def update(self, **entries: Any) -> None:
        self.contents |= entries
        try:
            with tempfile.TemporaryDirectory(prefix=".hla-", dir=self.path.parent) as scratch:
                draft = Path(scratch, "report.json")
                draft.write_text(json.dumps(self.contents, indent=2, allow_nan=False) + "\n")
                draft.replace(self.path)
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> ConfigError:
        return ConfigError(f"cannot write {self.path}: {error.strerror}; choose another --report")
