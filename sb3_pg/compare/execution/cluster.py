"""Execute jobs on a Dask cluster. Jobs and output files are sent as bytes, so no shared disk is required."""

import time
from collections.abc import Generator
from typing import Any

import cloudpickle

from sb3_pg.compare.execution.pool import WorkerEvent
from sb3_pg.compare.records import UNFINISHED, RunOutput, RunResult, TrainingJob, format_error
from sb3_pg.compare.storage.dependencies import get_tracker

CONNECT_TIMEOUT_SECONDS = 10


class DaskCluster:
    """A client of the Dask scheduler at ``address``, which reassigns the jobs of a dead worker."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._client: Any = None

    def run_jobs(self, jobs: list[TrainingJob]) -> Generator[WorkerEvent]:
        """Submit ``jobs`` in priority order and yield their events. The first call connects to the scheduler."""
        if self._client is None:
            yield from self._connect_client()
        from distributed import as_completed

        # A nested function is pickled by value, so the scheduler does not import torch to unpickle it.
        def execute_remotely(payload: bytes, serialized_tracker: bytes) -> RunOutput:
            from sb3_pg.compare.execution.experiment import execute_job

            return execute_job(payload, serialized_tracker=serialized_tracker)

        # A separate Dask task, so that each worker receives the tracker once
        tracker_future = self._client.submit(bytes, get_tracker().serialize(), pure=False)
        indices = {
            self._client.submit(
                execute_remotely, cloudpickle.dumps(job), tracker_future, pure=False, priority=-index
            ): index
            for index, job in enumerate(jobs)
        }
        completed = as_completed(indices, loop=self._client.loop)
        while indices:
            if not completed.has_ready():
                yield None
                time.sleep(0.1)
                continue
            future = next(completed)
            try:
                output = future.result()
            except Exception as error:
                output = RunResult(UNFINISHED, format_error(error)), {}
            future.release()
            yield indices.pop(future), output

    def _connect_client(self) -> Generator[WorkerEvent]:
        """Connect to the scheduler, and yield warnings about its workers."""
        try:
            from distributed import Client
        except ImportError as error:
            raise ValueError(
                'scheduler requires Dask, which is not installed. Install the cluster extra: pip install ".[cluster]"'
            ) from error
        try:
            self._client = Client(self.address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise OSError(f"Cannot reach a Dask scheduler at {self.address}: {error}") from error
        thread_counts = self._client.nthreads().values()
        if not thread_counts:
            yield "The scheduler has no workers yet. Waiting for them."
        if max(thread_counts, default=1) > 1:
            yield "A worker process executes one run at a time. Start one for each core, with --nthreads 1."

    def close(self) -> None:
        """Disconnect, which cancels the jobs that have not started."""
        if self._client is not None:
            self._client.close()
            self._client = None
