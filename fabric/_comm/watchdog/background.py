"""The watchdog of a background save, which waits for as long as the job shows signs of life."""

import time

from typing_extensions import override

from fabric._comm.watchdog.call_log import Call
from fabric._comm.watchdog.watchdog import CollectiveWatchdog


class BackgroundWatchdog(CollectiveWatchdog):
    """Watches a background thread's channel, through the monitor of `job`, the watchdog of the whole job."""

    def __init__(self, job: CollectiveWatchdog) -> None:
        super().__init__(rank=job.rank, members=job.members)
        self._job = job

    @override
    def check_wait(self, since: float, call: Call | None = None) -> None:
        self.raise_if_abandoned()
        job = self._job
        call, job.state.background_waited_at = job.state.background_call, time.monotonic()
        # While the loop goes on, no heartbeats are sent. Its own calls would time out if a rank had gone.
        if call and job.monitor and job.monitor.has_no_heartbeat(max(since, job.log.began_at), call.timeout):
            raise job.failed_calls.timed_out(call)
