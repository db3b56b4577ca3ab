"""Clients that stall. Each function returns once the server has dropped its connection."""

import asyncio
import contextlib
import json
import socket
import urllib.parse
from collections.abc import AsyncIterator

from hla_jax.tools.stress.client import Refused

_POLL_SECONDS = 0.25
# About 400 KB of events, which is more than the kernel buffers.
_WORDY = {"prompt": [1], "n": 2, "max_tokens": 240, "logprobs": 20, "ignore_eos": True, "stream": True}


async def stay_silent(url: str, trickles: bool) -> None:
    """Sends nothing, or else headers that never end."""
    async with _connected(url) as client:
        with contextlib.suppress(ConnectionError):
            client.send(b"GET /" * trickles)
            while _peek(client) is None:
                client.send(b"a" * trickles)
                await asyncio.sleep(_POLL_SECONDS)


async def never_read(url: str, api_key: str | None) -> None:
    """Asks for a stream, and reads none of it."""
    body = json.dumps(_WORDY)
    headers = {"host": "localhost", "content-type": "application/json", "content-length": len(body)}
    headers |= {"authorization": f"Bearer {api_key}"} if api_key else {}
    lines = [
        "POST /v1/completions HTTP/1.1",
        *(f"{key}: {value}" for key, value in headers.items()),
        "",
        body,
    ]
    async with _connected(url) as client:
        with contextlib.suppress(ConnectionError):
            client.sendall("\r\n".join(lines).encode())
            while not client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                if (status := (_peek(client) or b"")[9:12]).isdigit() and status != b"200":
                    raise Refused(int(status), "to a stream that was not going to be read")
                await asyncio.sleep(_POLL_SECONDS)


def _peek(client: socket.socket) -> bytes | None:
    """Returns the start of what has come, b"" if the server has closed, or None."""
    try:
        return client.recv(16, socket.MSG_PEEK)
    except BlockingIOError:
        return None


@contextlib.asynccontextmanager
async def _connected(url: str) -> AsyncIterator[socket.socket]:
    address = urllib.parse.urlsplit(url)
    with contextlib.ExitStack() as stack:
        try:
            client = stack.enter_context(socket.socket(socket.AF_INET6 if "[" in url else socket.AF_INET))
            client.setblocking(False)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            await asyncio.get_running_loop().sock_connect(client, (address.hostname, address.port))
        except OSError as cause:
            raise Refused(0, f"the connection to {url} failed: {cause}") from None
        yield client
