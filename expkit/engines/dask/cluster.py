"""The connection to a Dask cluster. It has a thread of its own, so that it goes on while the command plans."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import json
import logging
import re
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NamedTuple

from expkit import errors, redaction
from expkit.engines.dask import agent
from expkit.engines.dask.agent import Greeting, Offer, Parcel
from expkit.engines.dask.launcher import Outcome
from expkit.engines.dask.order import Interrupted, Unfit
from expkit.engines.dask.settings import Dask
from expkit.engines.dask.ssh import SshCluster
from expkit.errors import UsageError
from expkit.runs.progress import Progress
from expkit.runtime import process_state

_LOOK_SECONDS = 0.25
_BEAT_SECONDS = 1.0
_CONNECT_SECONDS = 10.0
_CONNECTION_ERRORS = (OSError, concurrent.futures.CancelledError)


@dataclasses.dataclass(eq=False)
class Host:
    """One worker, from its greeting until it is lost. If it comes back, it is another `Host`.

    Attributes:
        identity: What it keeps when it comes back.
        is_private: Whether what is sent to it is encrypted, or stays on this machine.
    """

    name: str
    identity: str
    offer: Offer
    is_private: bool
    address: str
    session: str
    client: Any
    progress: dict[Path, Progress | None] = dataclasses.field(default_factory=dict)
    lost: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)


class Joined(NamedTuple):
    host: Host


class Left(NamedTuple):
    host: Host


class Refused(NamedTuple):
    name: str
    identity: str
    reason: str


class Unreachable(NamedTuple):
    name: str
    reason: str


class Cluster:
    """Greets each worker that joins, and connects again if the scheduler is lost.

    Args:
        tell: Is called with each event above, and with the error that ends the connection, from other threads.

    Attributes:
        greeted: The workers that are being greeted. None until the scheduler has listed them.
    """

    def __init__(self, settings: Dask, greeting: Greeting, tell: Callable[[object], object]) -> None:
        self._distributed = errors.extra("distributed", "dask", "A Dask cluster")
        for logger in map(logging.getLogger, ("distributed", "distributed.client", "tornado", "asyncio")):
            process_state.on_exit(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)  # Each logs a lost host with tracebacks.
        warnings.filterwarnings("ignore", "Mismatched versions", module="distributed")
        self._settings, self._greeting, self._tell = settings, greeting, tell
        self._own = SshCluster(settings, lambda *why: tell(Unreachable(*why))) if settings.hosts else None
        self._hosts: set[Host] = set()
        self.greeted: set[str] | None = None
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda *details: None)  # Dask's abandoned futures complain much later.
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._connection = self._call(self._stay_connected())

    def run(self, host: Host, key: str, parcel: Parcel) -> Outcome:
        """Returns when the job has ended, or its host is lost."""
        return self._call(self._run(host, key, parcel)).result()

    def stop(self, host: Host, key: str) -> None:
        """Has a job save and stop. It does nothing if the job has yet to arrive."""
        self._call(self._ask(host.client, host.address, agent.stop, host.session, key))

    def close(self) -> None:
        concurrent.futures.wait([self._call(self._leave())], 2 * _CONNECT_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._own:
            self._own.close()

    def _call(self, coroutine: Coroutine) -> concurrent.futures.Future:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _leave(self) -> None:
        leaving = (self._ask(host.client, host.address, agent.leave, host.session) for host in self._hosts)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*leaving, return_exceptions=True), _CONNECT_SECONDS / 2)
        self._connection.cancel()
        await asyncio.wait([own for own in asyncio.all_tasks() if own.get_name() == "connection"], timeout=2)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0)

    async def _stay_connected(self) -> None:
        if task := asyncio.current_task():
            task.set_name("connection")
        deadline = time.monotonic() + (max(60, self._settings.timeout) if self._own else _CONNECT_SECONDS)
        while True:
            try:
                await self._attend(self._address())
            except Exception as error:  # Dask has many, and after any of them a new connection may work.
                if self.greeted is None and time.monotonic() > deadline:
                    where = self._settings.address or self._settings.scheduler_file or "this machine"
                    self._tell(UsageError(f"The Dask scheduler of {where} cannot be reached: {error!r}"))
                await asyncio.sleep(_LOOK_SECONDS)

    def _address(self) -> str:
        if self._settings.scheduler_file:
            return json.loads(self._settings.scheduler_file.read_text())["address"]
        return self._own.address if self._own else f"{self._settings.address}"

    async def _attend(self, address: str) -> None:
        security = self._own and self._own.security
        client = self._distributed.Client(
            address, asynchronous=True, set_as_default=False, security=security, timeout=_CONNECT_SECONDS / 2
        )
        watching: dict[str, asyncio.Task] = {}
        try:
            await client
            stream = client.scheduler_comm
            while client.status == "running" and client.scheduler_comm is stream:  # A new one has lost its tasks.
                listed = await asyncio.wait_for(client.nthreads(), self._settings.timeout)
                for gone in watching.keys() - listed.keys():
                    watching.pop(gone).cancel()
                new = listed.keys() - watching.keys()
                self.greeted = (self.greeted or set()) & listed.keys() | new
                watching |= {own: asyncio.create_task(self._watch(client, address, own)) for own in new}
                await asyncio.sleep(_LOOK_SECONDS)
        finally:
            for task in watching.values():
                task.cancel()
            with contextlib.suppress(Exception):
                await asyncio.wait_for(client.close(), 1)

    async def _watch(self, client: Any, scheduler: str, address: str) -> None:
        """Goes on for as long as the scheduler lists the worker, unless that is unfit."""
        known = self._own.names.get(address) if self._own else None
        is_private = all(map(_is_private, (scheduler, address)))
        variables = self._greeting.environment.items()
        allowed = {name: value for name, value in variables if is_private or not _holds_secret(name, value)}
        greeting = dataclasses.replace(self._greeting, environment=allowed)
        while True:
            try:
                offer = await self._ask(client, address, agent.greet, session := uuid.uuid4().hex, greeting)
            except OSError:
                await asyncio.sleep(_BEAT_SECONDS)
                continue
            except Exception as error:  # It could not even unpickle the greeting.
                offer = Unfit(f"has no expkit, or another one ({type(error).__name__}: {error})")
            if isinstance(offer, Unfit):
                self._tell(Refused(known or address, known or address, offer.reason))
            else:
                host = Host(known or offer.name, known or address, offer, is_private, address, session, client)
                self._tell(Joined(host))
            self.greeted = (self.greeted or set()) - {address}
            if isinstance(offer, Unfit):
                return
            await self._keep_in_touch(host)

    async def _keep_in_touch(self, host: Host) -> None:
        self._hosts.add(host)
        try:
            with contextlib.suppress(Exception):
                while (news := await self._ask(host.client, host.address, agent.beat, host.session)) is not None:
                    host.progress = news
                    await asyncio.sleep(min(_BEAT_SECONDS, self._settings.timeout / 4))
        finally:
            self._hosts.remove(host)
            self._tell(Left(host))
            host.lost.set()

    async def _ask(self, client: Any, address: str, function: Callable, *arguments: object) -> Any:
        # A first call imports expkit there, and a greeting waits for the jobs of an earlier command.
        seconds = self._settings.timeout + (120 if function is agent.greet else 0)
        return (await asyncio.wait_for(client.run(function, *arguments, workers=[address]), seconds))[address]

    async def _run(self, host: Host, key: str, parcel: Parcel) -> Outcome:
        async def finish() -> Outcome:
            # Bound to one worker, so that Dask never starts it again by itself.
            task = host.client.submit(agent.supervise, host.session, key, parcel, key=key, workers=[host.address])
            try:
                return await task
            finally:
                task.release()

        waits = [ending := asyncio.create_task(finish()), asyncio.create_task(host.lost.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for own in waits:
            own.cancel()
        if ending.done() and not ending.cancelled() and not isinstance(ending.exception(), _CONNECTION_ERRORS):
            return Outcome(0, Interrupted(repr(ending.exception()))) if ending.exception() else ending.result()
        return Outcome(0, Interrupted("the connection was lost"))


def _is_private(address: str) -> bool:
    return bool(re.match(r"tls://|(tcp://)?(localhost|127\.[\d.]+|\[::1\]):", address))


def _holds_secret(name: str, value: str) -> bool:
    return redaction.is_secret(name, value) or bool(redaction.secret_parts(value))
