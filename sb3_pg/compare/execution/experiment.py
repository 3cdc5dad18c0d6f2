"""Execute one job with the Zoo's experiment manager, in a temporary directory."""

import contextlib
import io
import os
import pickle
import platform
import re
import socket
import sys
import threading
import time
import traceback
import warnings
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cache, lru_cache
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
import torch as th
from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import EnvironmentName
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from threadpoolctl import ThreadpoolController

import sb3_pg
from sb3_pg.compare.execution.evaluation import PeriodicEvaluator
from sb3_pg.compare.execution.system_errors import is_system_error
from sb3_pg.compare.names import convert_to_builtin
from sb3_pg.compare.records import (
    FAILED,
    FINISHED,
    UNFINISHED,
    ExperimentConfig,
    RunOutput,
    RunResult,
    TrainingJob,
    format_error,
    normalize_warning,
)
from sb3_pg.compare.storage import sources
from sb3_pg.compare.storage.dependencies import get_tracker, install_tracker, record_inputs
from sb3_pg.generators import preserve_global_generators
from sb3_pg.limits import EVAL_STEP_LIMIT
from sb3_pg.zoo.training import ZooExperimentManager

# Runs share the global random generators, so a multi-threaded Dask worker must execute one at a time.
_RUN_LOCK = threading.Lock()
#: The maximum number of distinct warnings that a run stores
_MAX_WARNINGS = 5


class _JobManager(ZooExperimentManager):
    """The Zoo's experiment manager, configured from a job instead of a file and a command line."""

    def __init__(self, job: TrainingJob, directory: str) -> None:
        experiment, env_config = job.experiment, job.experiment.env_config
        args = Namespace(algo=experiment.algo, env=env_config.name, env_kwargs=None, seed=job.seed)
        super().__init__(
            args,
            experiment.algo,
            env_config.spec.id,
            directory,
            n_timesteps=1,
            eval_freq=0,
            seed=job.seed,
            verbose=0,
            device="cpu",
            # Otherwise the Zoo looks for normalisation statistics in the working directory.
            trained_agent=os.path.join(directory, "none"),
        )
        self.job = job
        self.env_name = EnvironmentName(env_config.directory_name)
        self.env_name._gym_id = env_config.spec.id
        self.save_path, self.params_path = directory, os.path.join(directory, env_config.directory_name)
        self.open_envs: list[VecEnv] = []
        self.statistics: bytes | None = None

    def create_log_folder(self) -> None:
        os.makedirs(self.params_path)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        hyperparams = {
            **deepcopy(self.job.experiment.hyperparams),
            "n_timesteps": self.job.experiment.evaluation.n_timesteps,
        }
        return hyperparams, OrderedDict(sorted(convert_to_builtin(hyperparams).items()))

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        # The Zoo accepts only strings or numbers for these keys; a Python caller may pass a class or a schedule.
        keys = ("policy", "learning_rate", "clip_range", "clip_range_vf", "delta_std")
        callables = {key: hyperparams.pop(key) for key in keys if callable(hyperparams.get(key))}
        hyperparams, *remaining = super()._preprocess_hyperparams(hyperparams)
        return {**hyperparams, **callables}, *remaining

    def _save_config(self, saved_hyperparams: dict[str, Any]) -> None:
        if not self.job.experiment.is_search:
            super()._save_config(saved_hyperparams)

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        if self.statistics is None:
            return super()._maybe_normalize(env, eval_env)
        vec_normalize = pickle.loads(self.statistics)
        vec_normalize.set_venv(env)
        vec_normalize.training = vec_normalize.norm_reward = False
        return vec_normalize

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        self.open_envs.append(super().create_envs(n_envs, eval_env, no_log or self.job.experiment.is_search))
        return self.open_envs[-1]

    @property
    def eval_step_limit(self) -> int | None:
        """The step at which evaluation episodes are truncated, or None to use the environment's time limit."""
        experiment = self.job.experiment
        return experiment.evaluation.eval_max_steps or (None if experiment.env_config.time_limit else EVAL_STEP_LIMIT)

    def create_eval_envs(self, env_count: int) -> VecEnv:
        """Create ``env_count`` evaluation environments, limited to ``eval_step_limit`` steps."""
        self.eval_env_kwargs = {
            **self.env_kwargs,
            **({"max_episode_steps": self.eval_step_limit} if self.eval_step_limit else {}),
        }
        return self.create_envs(env_count, eval_env=True)

    def create_model(self) -> BaseAlgorithm:
        """Create the training environments and the model."""
        setup_result = self.setup_experiment()
        assert setup_result is not None
        return setup_result[0]


@contextlib.contextmanager
def _override_item(mapping: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    """Set ``mapping[key]`` in the block. Unlike ``patch.dict``, preserve other keys that the block adds."""
    previous = mapping.get(key)
    mapping[key] = value
    try:
        yield
    finally:
        if previous is None:
            del mapping[key]
        else:
            mapping[key] = previous


@contextlib.contextmanager
def _open_manager(job: TrainingJob) -> Iterator[_JobManager]:
    """Register the job's environment and algorithm, and yield its manager. Close its environments on exit."""
    with (
        TemporaryDirectory(prefix="sb3_pg-") as directory,
        _override_item(gym.registry, job.experiment.env_config.spec.id, job.experiment.env_config.spec),
        _override_item(ALGOS, job.experiment.algo, job.experiment.algo_class),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        manager = _JobManager(job, directory)
        try:
            yield manager
        finally:
            for env in manager.open_envs:
                env.close()


def dry_run_experiment(experiment: ExperimentConfig) -> tuple[BaseAlgorithm, bool]:
    """
    Build the model and environments of ``experiment``, so that an invalid hyperparameter raises before training.

    :return: The model, whose environment is closed, and whether the Zoo would evaluate it with deterministic actions
    """
    with preserve_global_generators(), record_inputs(), _open_manager(TrainingJob(experiment, 1)) as manager:
        # With a seed, SB3 would seed every GPU of the user's process.
        manager.seed = None  # type: ignore[assignment]
        model = manager.create_model()
        manager.create_eval_envs(1)
        return model, manager.deterministic_eval


@contextlib.contextmanager
def open_evaluation_env(
    experiment: ExperimentConfig, statistics: bytes | None, inner_wrapper: Callable[[gym.Env], gym.Env]
) -> Iterator[VecEnv]:
    """
    Yield one environment with the evaluation wrappers of ``experiment``.

    :param statistics: A pickled ``VecNormalize``, or None
    :param inner_wrapper: A wrapper that is applied before the experiment's wrappers
    """
    with _open_manager(TrainingJob(experiment, 1)) as manager:
        entry = manager.read_hyperparameters()[0]
        _, outer_wrapper, _, manager.vec_env_wrapper = manager._preprocess_hyperparams(entry)
        manager.env_wrapper = (lambda env: outer_wrapper(inner_wrapper(env))) if outer_wrapper else inner_wrapper
        manager.statistics = statistics
        yield manager.create_eval_envs(1)


@lru_cache(maxsize=1)
def _get_thread_pools(module_count: int) -> ThreadpoolController:
    """Find the native thread pools. The scan takes milliseconds, so it is cached until ``module_count`` changes."""
    return ThreadpoolController()


def execute_job(
    payload: bytes, report_progress: Callable[[float], None] = lambda fraction: None, serialized_tracker: bytes = b""
) -> RunOutput:
    """
    Execute one job on one thread, and return its result and files.

    :param payload: A pickled ``TrainingJob``
    :param report_progress: Called at each evaluation with the elapsed fraction of the budget
    :param serialized_tracker: The script's dependency tracker; empty in a fork, which inherits it
    """
    try:
        with _RUN_LOCK:
            start_time = time.time()  # A module that is edited after this time gets an unknown stamp.
            if serialized_tracker:
                install_tracker(serialized_tracker)
            tracker = get_tracker()
            tracker.is_planning = False
            with tracker.recorder.record_inputs():
                job = cloudpickle.loads(payload)
                with _get_thread_pools(len(sys.modules)).limit(limits=1), _open_manager(job) as manager:
                    th.set_num_threads(1)
                    run, files = _train_and_save(job, manager, report_progress)
            run.sources = sources.stamp_loaded_modules(since=start_time)
            run.sources |= tracker.get_stamps(run.sources)
            if keys := tracker.get_untransferred_keys():
                run.warnings.append(f"Cannot pickle {', '.join(keys)}, so the worker used its own import's values.")
            return run, files
    except Exception as error:
        return RunResult(UNFINISHED, format_error(error)), {}


@contextlib.contextmanager
def _capture_warnings(run: RunResult) -> Iterator[None]:
    """Append warnings to ``run.warnings`` instead of printing them, because hundreds of runs may repeat one."""

    def record_warning(message: Any, *_: Any, **__: Any) -> None:
        text = shorten(re.sub(r"\x1b\[[\d;]*m", "", str(message)), 400)  # Gymnasium colours its warnings.
        if len(run.warnings) < _MAX_WARNINGS and normalize_warning(text) not in map(normalize_warning, run.warnings):
            run.warnings.append(text)

    with warnings.catch_warnings():
        warnings.showwarning = record_warning
        yield


def _train_and_save(job: TrainingJob, manager: _JobManager, report_progress: Callable[[float], None]) -> RunOutput:
    """Train and evaluate the job's model, and return the result and files. A system error propagates."""
    directory = Path(manager.save_path)
    model = manager.create_model()
    eval_env = manager.create_eval_envs(job.experiment.evaluation.eval_episodes)
    run = RunResult(FINISHED, worker=f"{socket.gethostname()}:{os.getpid()}", platform=_describe_platform())
    evaluator = PeriodicEvaluator(job.experiment.evaluation, eval_env, job.eval_seed, run, report_progress)
    try:
        with _capture_warnings(run):
            evaluator.train_model(model, manager.callbacks)
    except Exception as error:
        if is_system_error(error):
            raise
        run.status, run.reason = FAILED, format_error(error)
        (directory / "error.txt").write_text(traceback.format_exc(), encoding="utf-8")
    else:
        run.cut_episodes = sum(length == manager.eval_step_limit for length in evaluator.lengths[-1])
    if run.status == FINISHED and not job.experiment.is_search:
        manager.save_trained_model(model)
    if run.scores and not job.experiment.is_search:
        np.savez(
            directory / "evaluations.npz",
            timesteps=run.steps,
            seconds=run.seconds,
            results=evaluator.returns,
            ep_lengths=evaluator.lengths,
        )
    return run, {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@cache
def _describe_platform() -> dict[str, str]:
    """Return the package versions, operating system and processor of this worker."""
    versions = {"sb3_pg": sb3_pg.__version__}
    for package in ("stable-baselines3", "sb3-contrib", "rl-zoo3", "gymnasium", "torch", "numpy", "numba"):
        versions[package] = metadata.version(package)
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    processor_names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    system = {"Python": platform.python_version(), "System": platform.platform()}
    return {**versions, **system, "Processor": next(processor_names, platform.machine())}
