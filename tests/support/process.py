"""One of several processes with CPU devices of its own, joined on loopback. Run it as a program."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
from jax._src.lib import _jax

HEARTBEAT_SECONDS = 10


@contextlib.contextmanager
def two_processes(program, joined=True, devices=2):
    """Unless they are `joined`, the program must do that, with `address` and `number`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = "join(address, number)\n" * joined + program
    options = {
        "env": os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "support.process",
                f"127.0.0.1:{port}",
                str(number),
                str(devices),
                program,
            ],
            text=True,
            **options,
        )
        for number in range(2)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def report_of(process):
    """Gives what the process next passes to `report`."""
    lines = []
    for line in process.stdout:
        if line.startswith("REPORT"):
            return json.loads(line.removeprefix("REPORT"))
        lines.append(line)
    raise AssertionError("".join(lines))


def join(address, number, count=2):
    jax.distributed.initialize(
        address,
        count,
        number,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )


def report(**facts):
    print("\nREPORT", json.dumps(facts), flush=True)


if __name__ == "__main__":
    # Gloo would otherwise listen on whatever the host's name resolves to.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_num_cpu_devices", int(sys.argv[3]))
    address, number = sys.argv[1], int(sys.argv[2])
    exec(sys.argv[4])
