"""``sb3-pg train``: the Zoo's ``train()`` with a subclass of its experiment manager."""

import itertools
import os
import shutil
import traceback
from collections import OrderedDict
from contextlib import ExitStack, closing
from copy import copy, deepcopy
from functools import partial
from pprint import pprint
from typing import Any

import gymnasium as gym
import numpy as np
import optuna
import rl_zoo3.train
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_pg.zoo import patches, search
from sb3_pg.zoo.config import check_entry, read_entries, select_entry_key
from sb3_pg.zoo.observations import check_observation_space
from sb3_pg.zoo.registry import hyperparams_file, register
from sb3_pg.zoo.signals import (
    InterruptibleSubprocVecEnv,
    broadcast_interrupt,
    convert_sigterm_to_sigint,
    ignore_sigterm,
)
from sb3_pg.zoo.study import save_best_trial
from sb3_pg.zoo.tuned_config import apply_trial_params


def run_train(argv: list[str]) -> None:
    """
    Train or tune an agent.

    :param argv: The flags of ``python -m rl_zoo3.train``
    """
    register()
    with (
        patches.patch_argv("train", argv),
        patches.patch_experiment_manager(rl_zoo3.train, _InterruptibleExperimentManager),
        patches.patch_key_value_parser(rl_zoo3.train),
        patches.patch_evaluation(),
        convert_sigterm_to_sigint(),
    ):
        rl_zoo3.train.train()


class ZooExperimentManager(patches.PatchedExperimentManager):
    """The Zoo's experiment manager, extended with sb3_pg's hyperparameter files and validation."""

    def __init__(self, *args: Any, config: str | None = None, uuid_str: str = "", **kwargs: Any):
        super().__init__(*args, config=config, uuid_str=uuid_str, **kwargs)  # type: ignore[misc]
        self.config = config or (str(hyperparams_file(self.algo)) if self.is_sb3_pg_algorithm else self.config)
        self.uuid_str = uuid_str
        self.owns_log_directory = False
        self.entry: dict[str, Any] = {}

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        result = None
        try:
            result = super().setup_experiment()
            return result
        finally:
            # After an error or a study the directory has no model, but `enjoy` would select it as the latest run.
            if result is None and self.owns_log_directory:
                shutil.rmtree(self.save_path, ignore_errors=True)

    def create_log_folder(self) -> None:
        """Create the run directory with the next unused number, so that concurrent runs do not overwrite each other."""
        for run_id in itertools.count(rl_zoo3.get_latest_run_id(self.log_path, self.env_name) + 1):
            self.save_path = os.path.join(self.log_path, f"{self.env_name}_{run_id}{self.uuid_str}")
            try:
                os.makedirs(self.save_path)
                break
            except FileExistsError:
                continue
        self.owns_log_directory = True
        self.params_path = f"{self.save_path}/{self.env_name}"
        super().create_log_folder()

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        try:
            env = super().create_envs(n_envs, eval_env, no_log)
        except AssertionError, NotImplementedError, TypeError:
            # SB3 raises these for an unsupported observation space, without naming the space or a suitable wrapper.
            with gym.make(gym.spec(self.env_name.gym_id), **self.env_kwargs) as single_env:
                check_observation_space(
                    (self.env_wrapper(single_env) if self.env_wrapper else single_env).observation_space
                )
            raise
        check_observation_space(env.observation_space)
        return env

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the entry and a copy to save. ``--hyperparams`` overrides ``--trial-id``, which overrides the file."""
        print(f"Loading hyperparameters from: {self.config}")
        entries, env_id = read_entries(self.config), self.env_name.gym_id
        name = select_entry_key(entries, env_id, self.is_atari(env_id), self.config)
        print(f"Using {name!r} hyperparameters")
        overrides = self.custom_hyperparams or {}
        self.uses_default_policy = self.is_sb3_pg_algorithm and name == "default" and "policy" not in overrides

        entry = {**entries[name], **overrides}
        if self.trial_id is not None:
            entry = apply_trial_params(self.algo, entry, self._read_trial(self.trial_id))
            entry |= {
                key: value
                for key, value in overrides.items()
                if not (self.is_sb3_pg_algorithm and key == "policy_kwargs")
            }
        check_entry(entry, self.config)
        if self.env_kwargs and "env_kwargs" in entry:
            entry["env_kwargs"] = self.env_kwargs
        self.entry = OrderedDict(sorted(deepcopy(entry).items()))
        pprint(dict(self.entry))
        return entry, self.entry

    def _read_trial(self, trial_id: int) -> dict[str, Any]:
        if not (self.storage and self.study_name):
            raise ValueError(
                f"--trial-id needs --storage and --study-name, got {self.storage!r} and {self.study_name!r}."
            )
        try:
            return self.load_trial(self.storage, self.study_name, trial_id, convert=False)
        except (IndexError, KeyError) as error:
            message = f"{self.storage} has no {self.algo} study {self.study_name!r} with a trial {trial_id}."
            raise ValueError(message) from error

    def objective(self, trial: optuna.Trial) -> float:
        """Run ``trial`` on a copy of this manager, so that concurrent trials share no mutable arguments."""
        if self.n_jobs == 1 and trial.number > 0:  # With threads, Optuna reseeds the sampler itself.
            self._reseed_sampler(trial)
        manager = copy(self)
        manager.copy_model_arguments()
        return super(ZooExperimentManager, manager).objective(trial)

    def _reseed_sampler(self, trial: optuna.Trial) -> None:
        """Seed the sampler from ``--seed`` and the trial number, so that a resumed study repeats no trial."""
        manager = copy(self)
        manager.seed = int(np.random.SeedSequence([self.seed, trial.number]).generate_state(1)[0])
        trial.study.sampler = manager.create_sampler()

    def hyperparameters_optimization(self) -> None:
        with ExitStack() as stack:
            studies = stack.enter_context(patches.capture_studies())
            if self.n_jobs != 1:
                stack.enter_context(patches.cancel_trials_on_event(stack.enter_context(broadcast_interrupt())))
            if self.is_sb3_pg_algorithm:
                # Constructing the untuned model also validates the entry before the study is modified.
                with closing(self.create_envs(self.n_envs, no_log=True)) as env:
                    untuned_model = rl_zoo3.ALGOS[self.algo](env=env, device="cpu", **self.model_arguments)
                stack.enter_context(
                    patches.patch_search_space(self.algo, partial(search.sample_hyperparameters, untuned_model))
                )
            try:
                super().hyperparameters_optimization()
            except ValueError as error:
                if any(frame.name == "best_trial" for frame in traceback.extract_tb(error.__traceback__)):
                    raise ValueError(
                        "No trial finished, so the study has no best trial. Increase --n-trials."
                    ) from error
                raise
        entry = {"policy": self.entry["policy"], **self.entry, "n_timesteps": self.n_timesteps}
        save_best_trial(studies[0], entry | ({"env_kwargs": self.env_kwargs} if self.env_kwargs else {}), self.args)


class _InterruptibleExperimentManager(ZooExperimentManager):
    """The manager of ``sb3-pg train``, which saves the model even if SIGTERM reaches the process or its workers."""

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        if self.vec_env_class is SubprocVecEnv:
            self.vec_env_class = InterruptibleSubprocVecEnv

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        with ignore_sigterm():
            super().save_trained_model(model)
