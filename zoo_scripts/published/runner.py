"""Execute training runs, and cache each result in a file as soon as the run finishes."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger
from tqdm import tqdm

import sb3_pg
from sb3_pg.algorithms.base import PolicyGradient
from sb3_pg.files import open_atomic_file

#: A function that takes JSON-serializable keyword arguments, and returns a learning curve or a list of curves.
RunFunction = Callable[..., list[Any]]
Job = dict[str, Any]


def continue_training(model: PolicyGradient, timestep_count: int) -> None:
    """Train ``model`` for ``timestep_count`` more timesteps, with logging disabled."""
    model.set_logger(Logger(None, []))
    model.learn(timestep_count, log_interval=None, reset_num_timesteps=False)


def _execute_job(run: RunFunction, job: Job, file: Path) -> Path:
    start_time = time.process_time()
    curve = run(**job)
    with open_atomic_file(file) as stream:
        stream.write(json.dumps({"job": job, "seconds": time.process_time() - start_time, "curve": curve}).encode())
    return file


@dataclass
class CachedJobRunner:
    """
    An executor of jobs with a file cache.

    :param cache_directory: The directory of the results. A file's name is a hash of the job and sb3_pg's version.
    :param pool: The executor of the jobs, or None to run them in this process
    :param quick: Whether an experiment may skip its sweep and use the recorded result
    """

    cache_directory: Path
    pool: Executor | None = None
    quick: bool = False

    def run_jobs(self, run: RunFunction, jobs: Sequence[Job], label: str) -> np.ndarray:
        """Call ``run(**job)`` for each job that is not cached, and return the results with one row per job."""
        digests = (hashlib.sha256(json.dumps([sb3_pg.__version__, job], sort_keys=True).encode()) for job in jobs)
        files = [self.cache_directory / run.__name__ / f"{digest.hexdigest()[:16]}.json" for digest in digests]
        pending_jobs = [(run, job, file) for job, file in zip(jobs, files, strict=True) if not file.exists()]
        if self.pool is None:
            finished = (_execute_job(*arguments) for arguments in pending_jobs)
        else:
            finished = (
                future.result()
                for future in as_completed([self.pool.submit(_execute_job, *arguments) for arguments in pending_jobs])
            )
        for _ in tqdm(finished, label, len(pending_jobs), unit="run", disable=not pending_jobs):
            pass
        return np.array([json.loads(file.read_bytes())["curve"] for file in files])
