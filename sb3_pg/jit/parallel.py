"""Compiles missing stock kernels in several processes, because Numba compiles under a global lock.

The processes exchange kernels through the disk cache, and a file lock lets only one of them compile each kernel. The
training process compiles kernels in the order of their calls, while workers start with the largest predicted ones.
``python -m sb3_pg.jit.parallel`` runs a worker.
"""

import atexit
import multiprocessing
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sb3_pg.jit.caching import storage

#: The maximum worker count. Each takes over a second to start, so more would not shorten the wait.
_MAX_WORKERS = 4
#: A worker exits after this many seconds without a request.
_IDLE_TIMEOUT = 10.0
#: The seconds after which a process stops waiting for a kernel that another one has locked, and compiles it too.
_LOCK_TIMEOUT = 30.0
_POLL_INTERVAL = 0.02
#: The seconds of compile time between two progress messages.
_PROGRESS_INTERVAL = 4.0


def _compile_unless_locked(spec: Any, directory: Path) -> bool:
    """Make the ``KernelSpec`` available, and return True, unless another process is compiling it."""
    import filelock  # Only a cache miss needs it.

    if not spec.is_available():
        try:
            with filelock.FileLock(directory / "locks" / spec.get_entry_name(), timeout=0):
                spec.compile()
        except filelock.Timeout:
            return False
        except OSError, NotImplementedError:  # The file system has no locks.
            spec.compile()
    return True


class _Coordinator:
    """The workers, the pending kernels and the progress of this process. Requires Numba's compiler lock."""

    def __init__(self) -> None:
        self.workers: list[subprocess.Popen[bytes]] = []
        #: The kernels that were called or predicted, and were missing then.
        self.requested_specs: dict[Any, None] = {}
        self.elapsed_seconds = self.next_message_time = 0.0

    def compile_kernel(self, spec: Any, callees: list[Any]) -> None:
        start_time, directory = time.monotonic(), storage.find_writable_directory()
        new_specs = [each for each in callees if each not in self.requested_specs and not each.is_available()]
        self.requested_specs |= dict.fromkeys([spec, *new_specs])
        self._print_progress()
        if directory is None:
            spec.compile()
        else:
            self._send_to_workers(new_specs, directory)
            while not _compile_unless_locked(spec, directory) and time.monotonic() < start_time + _LOCK_TIMEOUT:
                missing_specs = (each for each in self.requested_specs if not each.is_available())
                if not any(_compile_unless_locked(each, directory) for each in missing_specs):
                    time.sleep(_POLL_INTERVAL)
        self.elapsed_seconds += time.monotonic() - start_time

    def _print_progress(self) -> None:
        if self.elapsed_seconds < self.next_message_time:
            return
        if self.next_message_time:
            done_count = sum(spec.is_available() for spec in self.requested_specs)
            message = (
                f"kernels: {done_count} of {len(self.requested_specs)} queued, {self.elapsed_seconds:.0f} s so far"
            )
        else:
            message = "kernels, since no precompiled ones match this CPU, Python and Numba. Later runs reuse them."
        print(f"sb3_pg: compiling {message}", file=sys.stderr)
        self.next_message_time = self.elapsed_seconds + _PROGRESS_INTERVAL

    def _send_to_workers(self, specs: list[Any], directory: Path) -> None:
        """Start any missing workers, and send them ``specs``. If that fails, this process compiles the kernels."""
        if multiprocessing.parent_process() is not None:  # The process belongs to a pool, which occupies the cores.
            return
        for worker in [worker for worker in self.workers if worker.poll() is not None]:
            self._stop_worker(worker)
        with suppress(OSError):
            while len(self.workers) < min((os.process_cpu_count() or 1) - 1, _MAX_WORKERS):
                self.workers.append(
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, str(directory)],
                        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                        stdin=subprocess.PIPE,
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                    )
                )
        for worker in self.workers:
            with suppress(OSError):
                pickle.dump(specs, worker.stdin)  # type: ignore[arg-type]
                worker.stdin.flush()  # type: ignore[union-attr]

    def _stop_worker(self, worker: subprocess.Popen[bytes]) -> None:
        worker.kill()
        worker.communicate()
        self.workers.remove(worker)

    def stop_workers(self) -> None:
        while self.workers:
            self._stop_worker(self.workers[0])


#: The coordinator of each process id. A forked process must not use the workers of its parent.
_coordinators: dict[int, _Coordinator] = {}


def _get_coordinator() -> _Coordinator:
    return _coordinators.setdefault(os.getpid(), _Coordinator())


atexit.register(lambda: _get_coordinator().stop_workers())


def compile_with_workers(spec: Any, callees: list[Any]) -> None:
    """Compile the ``KernelSpec`` or wait for the process that compiles it, and have workers compile ``callees``."""
    _get_coordinator().compile_kernel(spec, callees)


def _run_worker(directory: Path) -> None:
    """Compile the kernels that arrive on the standard input, last first, until it closes or stays idle."""
    requests: queue.LifoQueue[Any] = queue.LifoQueue()

    def read_requests() -> None:
        try:
            while True:
                for spec in pickle.load(sys.stdin.buffer):
                    requests.put(spec)
        finally:
            os._exit(0)

    storage.isolate_cache(directory)
    threading.Thread(target=read_requests, daemon=True).start()
    try:
        while True:
            _compile_unless_locked(requests.get(timeout=_IDLE_TIMEOUT), directory)
    finally:  # Also after the timeout, an error or Ctrl-C.
        os._exit(0)  # The reader thread holds the lock of the standard input, which would abort a normal exit.


if __name__ == "__main__":
    _run_worker(Path(sys.argv[1]))
