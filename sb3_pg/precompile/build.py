"""Runs the manifest's tasks on all cores. ``python -m sb3_pg.precompile.build DIRECTORY`` builds a wheel's kernels."""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from sb3_pg.jit.caching import storage
from sb3_pg.jit.caching.targets import get_native_target, get_portable_target
from sb3_pg.precompile.manifest import list_tasks

#: Each process needs about 400 MB and repeats two seconds of Numba's start-up, so more would gain nothing.
_MAX_PROCESSES = 16


def compile_manifest(directory: Path) -> None:
    """Compile the kernels that ``directory`` lacks, for the CPU that Numba's environment variables select."""
    tasks, start_time = list_tasks(), time.monotonic()
    pool = ProcessPoolExecutor(
        min(os.process_cpu_count() or 1, _MAX_PROCESSES),
        multiprocessing.get_context("spawn"),
        storage.isolate_cache,
        (directory,),
    )
    try:
        for done_count, future in enumerate(as_completed(map(pool.submit, tasks)), 1):
            future.result()
            if done_count % 20 == 0 or done_count == len(tasks):
                seconds = time.monotonic() - start_time
                print(f"Compiled {done_count} of {len(tasks)} groups of kernels in {seconds:.0f} s", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    target = get_portable_target(get_native_target())
    os.environ.update(NUMBA_CPU_NAME=target.cpu_name, NUMBA_CPU_FEATURES=target.features)
    compile_manifest(Path(sys.argv[1]))
