"""Server settings and request limits."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field

from hla_jax.errors import ConfigError, brief, require_above, require_integer, require_share

MAIN, CANARY = "main", "canary"

MAX_BODY_BYTES = 32 << 20
MAX_NESTING, MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES = 32, 50_000, 200_000, 5_000_000
BODY_SILENCE_SECONDS, MIN_BODY_BYTES_PER_SECOND = 60, 1024
MAX_CONNECTIONS = 4096
MAX_IMAGES, MAX_IMAGE_PIXELS = 16, 50_000_000
MAX_CHOICES = 128
MAX_REQUEST_TOKENS = 1 << 22  # prompt tokens over all choices; also log-probabilities in one response
MAX_MESSAGES, MAX_TOOLS = 4096, 128
MAX_CALL_NAME = 1024  # a chat format may repeat it for each result
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_NEW_TOKENS, DEFAULT_CHAT_TOKENS = 1 << 20, 32_768  # without --max-new-tokens, which sets both
MAX_TOKENIZED = 1 << 18  # for /tokenize and /detokenize, if the context is shorter
MAX_SESSIONS = 64  # per API key


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class CanarySettings:
    share: float = 0.05
    max_errors: float = 0.05
    max_slowdown: float = 2.0
    max_wait_seconds: float = 60

    def __post_init__(self) -> None:
        require_share("--canary-share", self.share)
        require_share("--canary-max-errors", self.max_errors)
        require_above("--canary-max-slowdown", self.max_slowdown, 0)
        require_above("--canary-max-wait", self.max_wait_seconds, 0)


@dataclass(frozen=True)
class Settings:
    name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Sequence[str] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    allow_open: bool = False
    max_open: int = 272  # POST requests that are being read, queued or running
    max_new_tokens: int | None = None
    session_seconds: float = 600
    drain_seconds: float = 30
    canary: CanarySettings | None = None
    stall_seconds: float = 30  # for a request's headers to come, and for a response to be read further

    def __post_init__(self) -> None:
        require_integer("--port", self.port, 0, 65_535)
        if self.max_new_tokens is not None:
            require_integer("--max-new-tokens", self.max_new_tokens, 1)
        require_above("--session-seconds", self.session_seconds, 0)
        require_above("--drain-seconds", self.drain_seconds, 0)
        require_above("--stall-seconds", self.stall_seconds, 0)
        for key in (*self.api_keys, *([] if self.admin_key is None else [self.admin_key])):
            if not key or not all("!" <= character <= "~" for character in key):
                raise ConfigError("a key must be visible ASCII characters, at least one, without spaces")
        if not (is_loopback(self.host) or self.api_keys or self.allow_open):
            raise ConfigError(
                f"other machines could reach --host {brief(self.host)}; give --api-key, or --allow-open"
            )
