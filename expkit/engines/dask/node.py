"""The scheduler or a worker of a cluster that expkit starts. Both listen on loopback alone, with TLS.

The first line of its input has its settings and the key, which on a command line any user could read. It ends when
its input ends or falls silent, so it outlives neither the command nor a broken connection.
"""

import asyncio
import json
import logging
import os
import select
import sys
import threading
from typing import Any

from expkit import errors
from expkit.runtime import console, machine

LOOPBACK = "127.0.0.1"


def address(port: int) -> str:
    return f"tls://{LOOPBACK}:{port}"


def security(key: str, certificate: str) -> Any:
    """Admits only those who hold the same key."""
    roles = ("client", "scheduler", "worker")
    keys = {f"tls_{role}_key": key for role in roles} | {f"tls_{role}_cert": certificate for role in roles}
    return _distributed().Security(require_encryption=True, tls_ca_file=certificate, **keys)


def _distributed() -> Any:
    return errors.extra("distributed", "dask", "A host in dask.hosts")


async def _serve(settings: dict[str, Any]) -> None:
    distributed = _distributed()
    import dask

    logging.disable(logging.WARNING)  # Its last line is shown as the reason why it has ended.
    # Each also has a plain HTTP server, which is to serve nothing.
    dask.config.set({f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")})
    common = {
        "host": LOOPBACK,
        "port": settings["port"],
        "protocol": "tls",
        "security": security(settings["key"], settings["certificate"]),
        "dashboard": False,
        "dashboard_address": f"{LOOPBACK}:0",
    }
    if "scheduler" in settings:
        own = {"contact_address": settings["contact"], "nthreads": machine.cores(), "memory_limit": 0}
        server = distributed.Worker(settings["scheduler"], death_timeout=settings["timeout"], **own, **common)
    else:
        server = distributed.Scheduler(**common)
    try:
        await server
    except RuntimeError as error:
        raise errors.RunError(f"{error} {error.__cause__!r}") from None
    await server.finished()


def _leave_when_alone(seconds: float) -> None:
    while select.select([0], [], [], seconds)[0] and os.read(0, 4096):
        pass
    os._exit(0)


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_leave_when_alone, args=[settings["timeout"]], daemon=True).start()
    os._exit(console.exit_code(lambda: asyncio.run(_serve(settings))))  # Dask would wait for its tasks' threads.


if __name__ == "__main__":
    main()
