"""Redacts text that would identify a person or a machine."""

import contextlib
import getpass
import os
import re
import socket
from pathlib import Path
from typing import Any

import jax

_SECRET_NAME = re.compile("TOKEN|SECRET|KEY|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_MIN_SECRET = 6  # shorter values are settings, such as 1 or false
_ADDRESS = re.compile(r"\b[a-z][a-z0-9+]*://\S+|\b\d{1,3}(?:\.\d{1,3}){3}\b")
_FOLDERS = re.compile(r"(?<![\w.])~?/(?:[^\s/'\"]+/)+|~/")


def redact(tree: Any) -> Any:
    """Redacts every string in nested lists and dicts. Only the last component of a path stays."""
    return jax.tree.map(lambda leaf: _redact(leaf) if isinstance(leaf, str) else leaf, tree)


def _redact(text: str) -> str:
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _MIN_SECRET:
            text = text.replace(value, "<secret>")
    text = _ADDRESS.sub("<address>", text)
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(RuntimeError):  # in a container, a user may have neither a home nor a name
        if (home := Path.home()).name:
            text = text.replace(str(home), "~")
    with contextlib.suppress(KeyError, OSError):
        names[getpass.getuser()] = "<user>"
    text = _FOLDERS.sub(".../", text)
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", names[name], text)
    return text
