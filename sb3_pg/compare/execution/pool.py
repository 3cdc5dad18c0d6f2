"""Execute jobs in local processes. A worker executes many jobs; if it dies, only its current job is lost."""

import contextlib
import gc
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Generator
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import torch as th

from sb3_pg.compare.execution.experiment import execute_job
from sb3_pg.compare.records import UNFINISHED, RunOutput, RunResult, TrainingJob
from sb3_pg.compare.storage import sources
from sb3_pg.compare.storage.dependencies import get_tracker
from sb3_pg.jit.compiler_lock import COMPILER_LOCK

#: A job index with its progress fraction or its output; a message for the user; or None after an idle poll
WorkerEvent = tuple[int, float | RunOutput] | str | None
#: A run reports its progress only once it has lasted this long.
_PROGRESS_DELAY_SECONDS = 0.5


def _get_start_method() -> str:
    """Return "fork", which avoids repeated imports, except where it is unsafe: outside Linux, or with a GPU."""
    return "fork" if sys.platform == "linux" and not th.accelerator.is_available() else "spawn"


class WorkerPool:
    """Up to ``max_workers`` processes, by default one per usable core, which are started on demand."""

    def __init__(self, max_workers: int | None = None) -> None:
        self.max_workers = max_workers or os.process_cpu_count() or 1
        self._processes: dict[Any, Any] = {}
        # A killed worker cannot delete its temporary files, so the pool owns their directory.
        self._temp_directory = ""
        self._serialized_tracker = b""

    def run_jobs(self, jobs: list[TrainingJob]) -> Generator[WorkerEvent]:
        """Dispatch ``jobs`` in order, and yield their events."""
        pending_jobs = list(enumerate(jobs))[::-1]
        job_index_by_pipe: dict[Any, int] = {}
        events: list[WorkerEvent] = []
        while pending_jobs or job_index_by_pipe or events:
            # Dispatch before yielding, so that workers do not idle while the caller stores a run.
            while len(self._processes) < min(self.max_workers, len(pending_jobs) + len(job_index_by_pipe)):
                self._start_worker()
            for pipe in [pipe for pipe in self._processes if pipe not in job_index_by_pipe][: len(pending_jobs)]:
                job_index_by_pipe[pipe], job = pending_jobs.pop()
                with contextlib.suppress(OSError):  # A dead worker is reported when its pipe is read.
                    pipe.send_bytes(cloudpickle.dumps(job))
            yield from events or [None]
            events = []
            for pipe in wait(list(job_index_by_pipe), timeout=0.5) if job_index_by_pipe else []:
                message = self._receive_message(pipe)
                events.append(
                    (job_index_by_pipe[pipe] if isinstance(message, float) else job_index_by_pipe.pop(pipe), message)
                )

    def _start_worker(self) -> None:
        """Start a worker process that is connected by a pipe."""
        context: Any = multiprocessing.get_context(start_method := _get_start_method())
        if start_method != "fork" and not self._serialized_tracker:
            self._serialized_tracker = get_tracker().serialize()
        self._temp_directory = self._temp_directory or tempfile.mkdtemp(prefix="sb3_pg-")
        parent_pipe, child_pipe = context.Pipe()
        process = context.Process(
            target=_run_worker_loop, args=(child_pipe, self._temp_directory, self._serialized_tracker)
        )
        # A fork while another thread compiles would leave Numba's lock held in the worker. Python also warns of the
        # idle threads of Jupyter, tqdm and Dask, which the caller cannot stop.
        with COMPILER_LOCK, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
            process.start()
        self._processes[parent_pipe] = process
        child_pipe.close()
        _pin_workers([process.pid for process in self._processes.values()])

    def _receive_message(self, pipe: Any) -> float | RunOutput:
        """Return a progress fraction or a job's output. If the worker died, return an unfinished result."""
        try:
            return pipe.recv()
        except EOFError, OSError:
            process = self._processes.pop(pipe)
            process.join()
            return RunResult(UNFINISHED, f"Its worker process died with exit code {process.exitcode}"), {}

    def close(self) -> None:
        """Kill the workers and delete their temporary files."""
        while self._processes:
            _, process = self._processes.popitem()
            process.kill()
            process.join()
        if self._temp_directory:
            shutil.rmtree(self._temp_directory, ignore_errors=True)


def _pin_workers(pids: list[int]) -> None:
    """Pin each worker to a core if their counts are equal. Some OS schedulers leave two on one core for seconds."""
    if hasattr(os, "sched_setaffinity") and len(pids) == len(cores := os.sched_getaffinity(0)):
        for pid, core in zip(pids, sorted(cores), strict=True):
            with contextlib.suppress(OSError):  # A dead worker is reported when its pipe is read.
                os.sched_setaffinity(pid, {core})


def _run_worker_loop(pipe: Connection, temp_directory: str, serialized_tracker: bytes) -> None:
    """Execute each job that arrives on ``pipe``, and send back its progress and output."""
    tempfile.tempdir = temp_directory
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, args=(temp_directory,), daemon=True).start()
    sources.unload_excluded_modules(get_tracker().find_reachable_modules())
    gc.freeze()  # Exclude the objects that torch imported from garbage collection scans.

    def send_progress(fraction: float) -> None:
        if time.monotonic() > start_time + _PROGRESS_DELAY_SECONDS:
            pipe.send(fraction)

    while True:
        payload = pipe.recv_bytes()
        start_time = time.monotonic()
        pipe.send(execute_job(payload, send_progress, serialized_tracker))


def _exit_with_parent(temp_directory: str) -> None:
    """Wait until the parent process ends, then delete ``temp_directory`` and exit."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(temp_directory, ignore_errors=True)
    os._exit(1)
