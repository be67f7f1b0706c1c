"""Keeps TensorFlow's server on a loopback address.

TensorFlow listens on 0.0.0.0 whatever address it is given, and has no option for another. So Linux is asked to pause
this process at `listen` (see seccomp_unotify(2)), and a helper swaps the socket for one that is bound to loopback. The
port is never open to the network, and the process can still reach it, for mirrors, trackers and data.

The helper is a process, since TensorFlow holds the interpreter's lock meanwhile. It runs this file, which therefore
imports only the standard library.
"""

import contextlib
import ctypes
import errno
import os
import platform
import re
import select
import socket
import struct
import subprocess
import sys

# For each machine: its AUDIT_ARCH, and the numbers of the system calls `seccomp` and `listen`.
_MACHINES = {"x86_64": (0xC000003E, 317, 50), "aarch64": (0xC00000B7, 277, 201)}
_OLDEST_LINUX = (5, 9)
# From linux/prctl.h, linux/filter.h and linux/seccomp.h.
_NO_NEW_PRIVILEGES, _SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER = 38, 1, 4, 8
_LOAD, _JUMP_IF_EQUAL, _RETURN, _NOTIFY, _ALLOW = 0x20, 0x15, 0x06, 0x7FC00000, 0x7FFF0000
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _REPLACE, _CONTINUE = 0xC0502100, 0xC0182101, 0x40182103, 1, 1

_libc = ctypes.CDLL(None, use_errno=True)
_helpers: list[subprocess.Popen[bytes]] = []  # Each ends when its standard input is closed, with this process.


def confine_next_server(host: str, port: int) -> None:
    """Makes the next socket on which this thread listens one on `host` and `port`. It works once in a process.

    Raises:
        OSError: This system cannot do that, or the port is taken.
    """
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if sys.platform != "linux" or platform.machine() not in _MACHINES or version < _OLDEST_LINUX:
        raise OSError(errno.ENOSYS, "that needs Linux 5.9 or later, on x86-64 or ARM64")
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as server:
        # As gRPC sets up its own, which can be bound to the same port as long as neither listens.
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server.setblocking(False)
        server.bind((host, port))
        descriptors = (_pause_at_listen(), server.fileno())
        try:
            command = [sys.executable, "-I", "-S", __file__, *map(str, descriptors)]
            _helpers.append(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=descriptors))
        finally:
            os.close(descriptors[0])  # Without a helper, `listen` then fails.


def _pause_at_listen() -> int:
    """Returns the descriptor on which the calls of this thread, and of those that it starts, are announced."""
    architecture, seccomp, listen = _MACHINES[platform.machine()]
    program = [
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, 3, architecture),
        (_LOAD, 0, 0, 0),
        (_JUMP_IF_EQUAL, 0, 1, listen),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _checked(_libc.prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0))))
    arguments = map(ctypes.c_long, (seccomp, _SET_FILTER, _NEW_LISTENER | _KEEP_SPECULATION))
    return _checked(_libc.syscall(*arguments, header))


def _serve(calls: int, server: int | None) -> None:
    """Swaps the socket of the first call for `server`, and lets every call go on."""
    while sys.stdin not in select.select([calls, sys.stdin], [], [])[0]:
        with contextlib.suppress(FileNotFoundError, InterruptedError):  # A signal has cancelled the call.
            call = _control(calls, _RECEIVE, bytes(80))
            name, descriptor = struct.unpack_from("Q24xQ", call)
            if server is not None:
                _control(calls, _ADD_DESCRIPTOR, struct.pack("QIIII", name, _REPLACE, server, descriptor, os.O_CLOEXEC))
                os.close(server)
                server = None
            _control(calls, _SEND, struct.pack("QqiI", name, 0, 0, _CONTINUE))


def _control(descriptor: int, request: int, argument: bytes) -> bytes:
    buffer = ctypes.create_string_buffer(argument)
    _checked(_libc.ioctl(descriptor, ctypes.c_ulong(request), buffer))
    return buffer.raw


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
