"""Working out from the ranks' status records what has gone wrong. Only a job that is stuck loads this."""

import itertools
import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch.distributed import Store

from fabric._comm.watchdog import error_texts, status
from fabric._comm.watchdog.call_log import AFTER_THE_USERS_CODE, FINISHED, Call, RankState
from fabric._comm.watchdog.error_texts import Missing
from fabric._comm.watchdog.guarded_store import GuardedStore
from fabric._comm.watchdog.status import Status
from fabric._core.process.log import logger
from fabric.errors import OutOfStepError

T = TypeVar("T")
_POLL = 0.2  # seconds


class Verdicts:
    """One rank's questions about the others, which have `patience` seconds to renew their records.

    Of the ranks that have the same question only the first reads the records, and the rest read its answer. So no
    other rank's work grows with the job.
    """

    def __init__(self, store: GuardedStore, rank: int, state: RankState, patience: float) -> None:
        self._store, self._rank, self._state, self._patience = store, rank, state, patience
        self._last_warned: tuple[int, bool] | None = None

    def out_of_step(self, number: int, size: int) -> OutOfStepError | None:
        """The error for ranks whose calls of that number differ. None if the store has gone."""

        def find_calls(store: Store) -> list[tuple[str, str]]:
            found: dict[int, tuple[str, str]] = {}
            for _ in self._polls(store, min(self._patience, 3.0)):  # a rank that is there says so within two seconds
                for rank, record in _read(store, [rank for rank in range(size) if rank not in found]).items():
                    if call := _call_numbered(record, number):
                        found[rank] = call
                if len(found) == size:
                    break
            return [found.get(rank, (error_texts.UNKNOWN, "(not there yet)")) for rank in range(size)]

        calls = self._answer("out of step", find_calls)
        return None if calls is None else error_texts.out_of_step(calls)

    def missing(self, group: str, call: Call, members: Sequence[int]) -> Missing | None:
        """The members of a group that hold up one of its calls. None if the store does not answer."""
        others = [rank for rank in members if rank != self._rank]

        def find_missing(store: Store) -> Missing:
            before = {rank: record.written_at for rank, record in _read(store, others).items()}
            renewed: dict[int, Status] = {}
            for _ in self._polls(store, self._patience):
                records = _read(store, [rank for rank in others if rank not in renewed])
                renewed |= {rank: record for rank, record in records.items() if record.written_at != before.get(rank)}
                if len(renewed) == len(others):
                    break
            arrived = {rank for rank, record in renewed.items() if record.call_numbers.get(group, 0) >= call.number}
            behind = [rank for rank in others if rank not in arrived]
            ranks = behind or [rank for rank in others if not renewed[rank].is_waiting]
            stacks = [
                (rank, error_texts.show_stack(renewed[rank].stack) if rank in renewed else None) for rank in ranks
            ]
            return Missing(stacks, have_arrived=not behind)

        answer = _within(self._patience + 2, lambda: self._answer(f"missing/{group}/{call.number}", find_missing))
        return None if answer is None else Missing(*answer)

    def warn_if_overdue(self, size: int, timeout: float, others_finished_at: float) -> None:
        """Warn, once for each call, where reaching the timeout is no error, or is none that fabric can raise."""
        state, log, now = self._state, self._state.logs[""], time.monotonic()
        call, has_outlasted = log.current, now - others_finished_at > timeout
        # A device's backend ends the process when its own time is up, so the missing ranks are named just before.
        limit = call.timeout if log.may_take_any_time else math.inf if state.eager else 0.9 * call.timeout
        is_overdue = now - log.began_at > limit and others_finished_at == math.inf
        is_running = not (call.name in AFTER_THE_USERS_CODE or log.abandoned or status.is_recent(state.waited_at))
        if not ((has_outlasted or is_overdue) and is_running) or self._last_warned == (call.number, has_outlasted):
            return
        self._last_warned = call.number, has_outlasted
        stack = error_texts.show_stack(status.stack_of(state.caller))
        if has_outlasted:
            logger.warning(error_texts.outlasts(self._rank, timeout, stack))
        elif log.may_take_any_time:
            logger.warning(error_texts.takes_long(self._rank, call, stack))
        elif (missing := self.missing("", call, range(size))) and not missing.have_arrived:
            logger.warning(error_texts.timed_out(self._rank, round(time.monotonic() - log.began_at), call, missing))

    def use_store(self, *work: Callable[[Store], None]) -> None:
        """Do some work on a store that may never answer."""
        _within(self._patience + 3, lambda: [self._store.use(part) for part in work])

    def _answer(self, question: str, find: Callable[[Store], Any]) -> Any:
        """The result of `find` on the first rank that asks, as JSON would give it."""

        def ask(store: Store) -> Any:
            if store.add(f"asked/{question}", 1) == 1:
                store.set(f"answer/{question}", json.dumps(find(store)))
            for _ in self._polls(store, self._patience + 1):
                if store.check([f"answer/{question}"]):
                    return json.loads(store.get(f"answer/{question}"))
            return None

        return self._store.use(ask)

    def _polls(self, store: Store, seconds: float) -> Iterator[None]:
        """Yield several times a second. The monitor's thread may be the one that waits, so renew its record for it."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            status.publish(store, self._rank, self._state)
            yield
            time.sleep(_POLL)


def _within(seconds: float, work: Callable[[], T]) -> T | None:
    """The result of work on the store, or None if that takes too long.

    A call to a store whose process is stopped, or whose machine is lost, may never return. So a thread makes it.
    """
    results: list[T] = []
    thread = threading.Thread(target=lambda: results.append(work()), name="fabric-store", daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else None


def _read(store: Store, ranks: Sequence[int]) -> dict[int, Status]:
    """The records of those of the ranks that have published one."""
    keys = {rank: f"status/{rank}" for rank in ranks}
    return {rank: Status(*json.loads(store.get(key))) for rank, key in keys.items() if store.check([key])}


def _call_numbered(record: Status, number: int) -> tuple[str, str] | None:
    """The name and site of a rank's call, if it has made it. For an exit, the site is that of the call before."""
    for (_, last_name, last_site), (its_number, name, site) in itertools.pairwise([(0, "", ""), *record.calls]):
        if its_number == number:
            return name, f"after {last_name} at {last_site}" if name == FINISHED and last_site else site
    return None
