"""The worker loop: it fetches as much as it has room for, runs a handler on each, and settles."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from ._messages import Delivery, receipts
from .errors import (
    DequeueDisabled,
    DiskFull,
    EnqueueDisabled,
    Error,
    OutcomeUnknown,
    Overloaded,
    ReceiptStale,
    Refused,
    TableFull,
    Unreachable,
)
from .options import Dequeue, Seconds, Work, _seconds

if TYPE_CHECKING:
    from ._client import AsyncClient

_log = logging.getLogger("keelq")
_BACKOFF = (0.1, 2.0)
#: How long one fetch waits, and so how soon a stop is noticed. An empty one costs the cluster no write.
_POLL = 1.0
#: A queue's own lease may be too short to extend in time: an SQS queue's can be 0.
_SHORTEST_LEASE = 1.0
_NO_ROOM_PAUSE = 1.0
#: How long a stopping worker tries to give back what it may have taken. That comes back by itself, too.
_FAREWELL = 5.0


class Flag(Protocol):
    """A `threading.Event` or an `asyncio.Event`."""

    def is_set(self) -> bool: ...


class Job(Delivery):
    """A leased message, in the hands of a handler."""

    _deadline = 0.0

    @property
    def is_lost(self) -> bool:
        """Whether another worker may have the message by now: the lease is over, or could not be extended in time."""
        return self._deadline <= time.monotonic()


@dataclass
class Snooze:
    """Have the message come back after this long. No attempt is spent."""

    delay: Seconds


@dataclass
class Reject:
    """Move the message to its exception queue now."""

    reason: str


@dataclass
class PassOn:
    """Ack the message and enqueue these payloads or `Message`s, by queue: both or neither."""

    messages: Mapping[str, Iterable[Any]]


#: What a handler returns. `None` acks.
Verdict = Snooze | Reject | PassOn | None


class Worker:
    def __init__(
        self,
        client: "AsyncClient",
        queue: str,
        handler: Callable[[Job], Awaitable[Verdict]],
        concurrency: int,
        until: Flag,
        given: Work,
    ) -> None:
        if not 1 <= concurrency <= 10_000:
            raise ValueError("a worker's concurrency is from 1 to 10000")
        self._client, self._queue, self._handler = client, client.queue(queue), handler
        self._concurrency, self._until, self._given = concurrency, until, Work(**given)
        self._running: dict[asyncio.Task[None], Job] = {}
        #: What is done and not yet acked, and the turn to ack it, so that one call takes all that has gathered.
        self._done: list[Job] = []
        self._acking = asyncio.Lock()
        #: The key, the size and the start of a fetch whose outcome is unknown.
        self._doubt: tuple[str, int, float] | None = None

    async def run(self) -> None:
        keeper = asyncio.create_task(self._keep())
        try:
            try:
                await self._fetch_all()
            except Exception:
                await self._finish()
                raise
            await self._finish()
        finally:
            # After a cancellation, what was running comes back when its leases end.
            for task in (keeper, *self._running):
                task.cancel()

    async def _finish(self) -> None:
        if self._running:
            await asyncio.wait(self._running)

    async def _fetch_all(self) -> None:
        pause = _BACKOFF[0]
        while not self._until.is_set():
            if len(self._running) == self._concurrency:
                await asyncio.wait(self._running, timeout=_POLL, return_when=asyncio.FIRST_COMPLETED)
                continue
            try:
                await self._fetch()
                pause = _BACKOFF[0]
            except (Unreachable, OutcomeUnknown, Overloaded, DequeueDisabled) as error:
                if pause == _BACKOFF[0]:
                    _log.warning("waiting, because %s", error)
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _BACKOFF[1])
        if self._doubt:
            with contextlib.suppress(Error, TimeoutError):
                await asyncio.wait_for(self._fetch(), _FAREWELL)

    async def _fetch(self) -> None:
        if "lease" not in self._given:
            self._given["lease"] = max((await self._queue.info())["lease"], _SHORTEST_LEASE)
        request: Dequeue = {"wait": _POLL, **self._given}  # type: ignore[typeddict-item]
        doubt, self._doubt, room = self._doubt, None, self._concurrency - len(self._running)
        asked, lease = time.monotonic(), _seconds(self._given["lease"])
        if doubt:
            request["repeat"], room, asked = doubt
        try:
            messages = await self._queue.dequeue_many(room, **request)
        except OutcomeUnknown as error:
            self._doubt = (error.key, room, asked)
            raise
        if messages and self._until.is_set():
            await self._client.nack(messages, action="release")
            return
        jobs = [Job(**vars(message)) for message in messages]
        for job in jobs:
            job._deadline = asked + lease
        # A long wait cannot be told from a failover, through which the leases ran.
        if time.monotonic() - asked > lease / 3:
            await self._extend(jobs)
        for job in jobs:
            task = asyncio.create_task(self._handle(job))
            self._running[task] = job
            task.add_done_callback(self._running.pop)

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(_seconds(self._given.get("lease", _SHORTEST_LEASE)) / 3)
            await self._extend(list(self._running.values()))

    async def _extend(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        sent, lease = time.monotonic(), self._given["lease"]
        try:
            stale = set(await self._client.extend(jobs, lease=lease))
        except Error as error:
            _log.warning("cannot extend the leases: %s", error)
            return
        for job in jobs:
            job._deadline = sent if job.receipt in stale else sent + _seconds(lease)

    async def _handle(self, job: Job) -> None:
        try:
            try:
                verdict = Snooze(0) if job.is_lost else await self._handler(job)
            except (Exception, SystemExit) as error:
                _log.warning("message %s failed", job.id, exc_info=True)
                stale = await self._fail(job, f"{type(error).__name__}: {error}")
            else:
                stale = await self._settle(job, verdict)
        except Error as error:
            _log.warning("message %s may be delivered again: %s", job.id, error)
        else:
            if stale:
                _log.warning("%d leases were over before they were settled", len(stale))

    async def _settle(self, job: Job, verdict: object) -> list[str]:
        """Gives the receipts that were stale."""
        match verdict:
            case None:
                self._done.append(job)
                async with self._acking:
                    done, self._done = self._done, []
                    return await self._client.ack(done) if done else []
            case Snooze(delay):
                return await self._client.nack(job, action="release", delay=delay)
            case Reject(reason):
                return await self._client.nack(job, action="reject", reason=_brief(reason))
            case PassOn(messages):
                try:
                    await self._client.commit(job, messages)
                except ReceiptStale:
                    return receipts(job)
                except (EnqueueDisabled, TableFull, DiskFull, Overloaded) as error:
                    _log.warning("message %s cannot be passed on for now: %s", job.id, error)
                    # Held meanwhile, so that the worker does not run through the whole queue in vain.
                    await asyncio.sleep(_NO_ROOM_PAUSE)
                    return await self._client.nack(job, action="release")
                except (Refused, TypeError, ValueError) as error:
                    _log.warning("message %s could not be passed on: %s", job.id, error)
                    return await self._fail(job, f"it could not be passed on: {error}")
                return []
        _log.warning("the handler of message %s returned a %s", job.id, type(verdict).__name__)
        return await self._fail(job, f"the handler returned a {type(verdict).__name__}, which is no verdict")

    async def _fail(self, job: Job, reason: str) -> list[str]:
        # If it gave up because the cluster was away, that is not the message's fault.
        return await self._client.nack(job, action="release" if job.is_lost else "retry", reason=_brief(reason))


def _brief(reason: str) -> str:
    return reason[:4000].encode(errors="replace").decode()
