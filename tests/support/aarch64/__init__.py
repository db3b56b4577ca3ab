"""Runs the native kernels' aarch64 build under qemu-user, for tests that run in this machine's Python.

As a pytest plugin, it makes those kernels the `native` backends. Only they are emulated, since JAX itself
would take minutes to compile there.
"""

import os
import shutil
import subprocess
import threading
from pathlib import Path

import jax
import numpy as np

from pallas_kernels.cpu import library

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
FOLDER_VARIABLE = "HLA_TEST_AARCH64_BUILD"
_XLA_TYPES = {
    "bool": 1,
    "int8": 2,
    "int32": 4,
    "int64": 5,
    "uint8": 6,
    "uint16": 7,
    "float32": 11,
    "bfloat16": 16,
}


def missing_tools():
    return [tool for tool in (COMPILER, EMULATOR, "cmake") if not shutil.which(tool)]


def build(root, folder):
    """Cross-compiles the package's own CMake project, and the server."""
    headers = jax.ffi.include_dir()
    settings = {
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
        "CXX_COMPILER": COMPILER,
        "BUILD_TYPE": "Release",
    }
    options = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
    server = Path(__file__).with_name("server.cc")
    for command in (
        ["cmake", "-S", root, "-B", folder, f"-DFFI_HEADERS={headers}", *options],
        ["cmake", "--build", folder],
        [
            COMPILER,
            "-std=c++17",
            "-O1",
            "-isystem",
            headers,
            server,
            "-o",
            folder / "server",
            "-ldl",
            "-pthread",
        ],
    ):
        subprocess.run(command, check=True)


def _command(folder, cpu):
    return [
        EMULATOR,
        "-L",
        "/usr/aarch64-linux-gnu",
        "-cpu",
        cpu,
        folder / "server",
        folder / "kernels_portable.so",
    ]


def instruction_sets(folder, cpu):
    """Those that the kernels find on an emulated CPU."""
    return subprocess.check_output([*_command(folder, cpu), *library.INSTRUCTION_SETS], text=True).split()


def _number(value):
    return np.int64(value).tobytes()


def _sized(data):
    return _number(len(data)) + data


def _encoded(array):
    array = np.asarray(array)
    return _number(_XLA_TYPES[array.dtype.name]) + _sized(_number(array.shape)) + _sized(array.tobytes())


class _Server:
    def __init__(self, folder):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process, self._lock = (
            subprocess.Popen(_command(folder, "neoverse-n1"), **pipes),
            threading.Lock(),
        )

    def run(self, kernel, arguments, results, attributes):
        parts = [_sized(f"hla_{kernel}".encode())]
        for arrays in arguments, results:
            parts += _number(len(arrays)), *map(_encoded, arrays)
        parts += (
            _number(len(attributes)),
            *(_sized(k.encode()) + _encoded(v) for k, v in sorted(attributes.items())),
        )
        with self._lock:
            self._process.stdin.write(b"".join(parts))
            self._process.stdin.flush()
            if message := self._read():
                raise RuntimeError(message.decode())
            return [np.frombuffer(self._read(), each.dtype).reshape(each.shape) for each in results]

    def _read(self):
        (size,) = np.frombuffer(self._process.stdout.read(8), np.int64)  # fails if the server has crashed
        return self._process.stdout.read(size)


class _EmulatedLibrary:
    def __init__(self, name, server):
        self.name, self.instructions, self._server = name, library.INSTRUCTION_SETS[name], server

    def call(self, kernel, results, *arguments, aliases=None, **attributes):
        shapes, structure = jax.tree.flatten(results)

        def run(*arrays):
            outputs = [np.full(each.shape, 77, each.dtype) for each in shapes]  # so that a gap shows
            for argument, result in (aliases or {}).items():
                outputs[result] = np.asarray(arrays[argument])
            return self._server.run(kernel, arrays, outputs, library.typed_attributes(attributes))

        return jax.tree.unflatten(
            structure, jax.pure_callback(run, shapes, *arguments, vmap_method="sequential")
        )


def pytest_configure():
    folder = Path(os.environ[FOLDER_VARIABLE])
    server = _Server(folder)
    libraries = {name: _EmulatedLibrary(name, server) for name in instruction_sets(folder, "neoverse-n1")}
    library._open_all = lambda: (libraries, "")
