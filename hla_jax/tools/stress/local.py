"""Starts and checks local servers. A load test may target no others."""

import contextlib
import ipaddress
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from hla_jax.errors import ConfigError, HlaError, brief

_STOP_SECONDS = 45


def require_local(url: str) -> str:
    """Checks that `url` is on loopback, and drops its path so that a client's base URL works too."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url.strip() if "//" in url else f"http://{url.strip()}")
        host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname or ""
        if parts.scheme == "http" and ipaddress.ip_address(host).is_loopback:
            return f"http://{f'[{host}]' if ':' in host else host}:{parts.port or 80}"
    raise ConfigError(f"--url must be on loopback, such as http://127.0.0.1:8000, not {brief(url)}")


@contextlib.contextmanager
def local_server(source: str, *options: str) -> Iterator[str]:
    """Runs `hla serve` on a free port, and yields its URL once it is ready."""
    command = [sys.executable, "-m", "hla_jax.cli", "serve", "--port", "0", *options, "--", source]
    without_keys = {name: value for name, value in os.environ.items() if name != "HLA_API_KEYS"}
    with tempfile.NamedTemporaryFile(prefix="hla-serve-", suffix=".log") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=without_keys)
        try:
            yield _url_when_ready(server, Path(log.name))
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)
            server.kill()
            server.wait()


def _url_when_ready(server: "subprocess.Popen[bytes]", log: Path) -> str:
    while server.poll() is None:
        if ready := re.search(r"Listening on (\S+).*Ready to serve", log.read_text(errors="replace"), re.S):
            return ready[1]
        time.sleep(0.2)
    raise HlaError(f"the server did not start: {log.read_text(errors='replace').strip()[-1000:]}")
