"""
All monkeypatches that ``sb3-pg`` applies to the Zoo, and all uses of the Zoo's private attributes.

The Zoo has no hooks for these changes, so pyproject.toml pins its version. Each patch is a context manager that is
active for one command.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import optuna
from rl_zoo3 import ALGOS, create_test_env, exp_manager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

import sb3_pg
from sb3_pg.limits import EVAL_STEP_LIMIT
from sb3_pg.loop.evaluation import run_compiled_evaluation
from sb3_pg.zoo.config import StoreKeyValuePairs
from sb3_pg.zoo.masked_model import ActionMaskedModel
from sb3_pg.zoo.registry import ALGORITHMS
from sb3_pg.zoo.video import FfmpegVideoRecorder

#: By default the Zoo evaluates a trial every 100,000 steps, which gives the pruner no data in a short run.
MIN_TRIAL_EVALUATIONS = 5


def patch_argv(command: str, argv: list[str]) -> AbstractContextManager[Any]:
    """Set ``sys.argv``, from which the Zoo's scripts read their arguments."""
    return patch.object(sys, "argv", [f"sb3-pg {command}", *argv])


def patch_experiment_manager(script: ModuleType, manager_class: type) -> AbstractContextManager[Any]:
    """Make ``script`` instantiate ``manager_class`` instead of its hard-coded ``ExperimentManager``."""
    return patch.object(script, "ExperimentManager", manager_class)


def patch_key_value_parser(script: ModuleType) -> AbstractContextManager[Any]:
    """Make ``script`` parse ``key:value`` with ``StoreKeyValuePairs``. The Zoo raises ``NameError`` on bare text."""
    return patch.object(script, "StoreDict", StoreKeyValuePairs)


def patch_search_space(algo: str, sampler: Callable[..., dict[str, Any]]) -> AbstractContextManager[Any]:
    """Replace the search space of ``algo`` with ``sampler``. The Zoo's own samplers have no access to the entry."""
    return patch.dict(HYPERPARAMS_SAMPLER, {algo: sampler})


@contextmanager
def capture_studies() -> Iterator[list[optuna.Study]]:
    """Yield a list that receives each Optuna study that the Zoo creates. The Zoo does not return its study."""
    studies, create_study = [], optuna.create_study

    def create_and_record_study(**kwargs: Any) -> optuna.Study:
        studies.append(create_study(**kwargs))
        return studies[-1]

    with patch.object(optuna, "create_study", create_and_record_study):
        yield studies


def patch_evaluation() -> AbstractContextManager[Any]:
    """
    Make evaluations in runs and trials apply action masks, and use the compiled loop where possible.

    The Zoo's callbacks call SB3's ``evaluate_policy`` without masks.
    """
    sb3_pg_classes = [ALGOS[name] for name in ALGORITHMS]

    def evaluate_with_masks(model: Any, env: VecEnv, **kwargs: Any) -> Any:
        log_success: Any = kwargs.get("callback")
        # _log_success_callback reads only the last step of an episode. Any other callback must run at every step.
        is_default_callback = getattr(log_success, "__func__", None) is EvalCallback._log_success_callback
        if is_default_callback and kwargs.get("return_episode_rewards") and not kwargs.get("render"):

            def on_episode_end(info: dict[str, Any]) -> None:
                log_success({"info": info, "done": True}, {})

            if episodes := run_compiled_evaluation(
                model, env, kwargs["n_eval_episodes"], kwargs["deterministic"], on_episode_end
            ):
                return episodes
        return evaluate_policy(ActionMaskedModel(model, env) if type(model) in sb3_pg_classes else model, env, **kwargs)

    return patch("stable_baselines3.common.callbacks.evaluate_policy", evaluate_with_masks)


@contextmanager
def patch_model_loading(script: ModuleType) -> Iterator[None]:
    """
    Make playback apply action masks and the entry's ``env_kwargs``. The Zoo omits both when it records a video.

    :param script: The module in which the script looks up ``create_test_env``
    """
    created_envs: list[VecEnv] = []

    def create_env(env_id: str, *, hyperparams: dict[str, Any], env_kwargs: dict[str, Any], **kwargs: Any) -> VecEnv:
        env_kwargs = {**hyperparams.get("env_kwargs", {}), **env_kwargs}
        created_envs.append(create_test_env(env_id, hyperparams=hyperparams, env_kwargs=env_kwargs, **kwargs))
        return created_envs[-1]

    def load_masked_model(
        algorithm: type[BaseAlgorithm], path: str, env: VecEnv | None = None, **kwargs: Any
    ) -> ActionMaskedModel:
        model = algorithm.load(path, **kwargs)  # With no environment, it allocates no replay buffer.
        return ActionMaskedModel(model, created_envs[-1])

    loaders = {name: SimpleNamespace(load=partial(load_masked_model, ALGOS[name])) for name in ALGORITHMS}
    with patch.object(script, "create_test_env", create_env), patch.dict(ALGOS, loaders):
        yield


def replace_video_recorder() -> AbstractContextManager[Any]:
    """Record videos without MoviePy, which SB3's recorder imports."""
    return patch("stable_baselines3.common.vec_env.VecVideoRecorder", FfmpegVideoRecorder)


def cancel_trials_on_event(event: threading.Event) -> AbstractContextManager[Any]:
    """Interrupt each trial at its first evaluation after ``event`` is set. Optuna would wait for threads to finish."""
    original_evaluate_policy = callbacks.evaluate_policy

    def evaluate_unless_cancelled(*args: Any, **kwargs: Any) -> Any:
        if event.is_set():
            raise KeyboardInterrupt
        return original_evaluate_policy(*args, **kwargs)

    return patch.object(callbacks, "evaluate_policy", evaluate_unless_cancelled)


def patch_model_lookup(
    script: ModuleType, find_model: Callable[..., tuple[str, str, str]]
) -> AbstractContextManager[Any]:
    """Replace ``get_model_path`` in ``script``. For a missing model, the Zoo would download a pretrained one."""
    return patch.object(script, "get_model_path", find_model)


def disable_pyplot_show() -> AbstractContextManager[Any]:
    """Disable ``pyplot.show``, which blocks and then closes the figures that ``--save`` has to write."""
    return patch("matplotlib.pyplot.show", lambda: None)


def patch_run_selection(runs_by_env: dict[str, list[Path]]) -> AbstractContextManager[Any]:
    """
    Restrict ``all_plots`` to the run directories in ``runs_by_env``.

    The Zoo matches directories by substring, so ``CartPole-v1`` would also select ``sb3_pg-CartPole-v1_1``.
    """

    class RunDirectoryName(str):
        def __contains__(self, env: Any) -> bool:
            return any(run.name == self for run in runs_by_env[env])

    os_proxy = SimpleNamespace(path=os.path, listdir=lambda directory: map(RunDirectoryName, os.listdir(directory)))
    return patch.object(sys.modules["rl_zoo3.plots.all_plots"], "os", os_proxy)


def patch_empty_table_cells() -> AbstractContextManager[Any]:
    """Write "no data" in table cells that have no runs, instead of the Zoo's ``0.0 +/- 0.0``."""
    from pytablewriter import MarkdownTableWriter

    class NoDataTableWriter(MarkdownTableWriter):
        def write_table(self, **kwargs: object) -> None:
            for row in self.value_matrix:
                row[:] = ["no data" if cell == "0.0 +/- 0.0" else cell for cell in row]
            super().write_table(**kwargs)

    return patch("pytablewriter.MarkdownTableWriter", NoDataTableWriter)


class PatchedExperimentManager(exp_manager.ExperimentManager):
    """Overrides of the private methods with which the Zoo converts an entry to constructor arguments."""

    #: Whether ``policy`` comes from the ``default`` entry, and so may be replaced to match the observation space.
    uses_default_policy = False

    @property
    def is_sb3_pg_algorithm(self) -> bool:
        return self.algo in ALGORITHMS

    @property
    def model_arguments(self) -> dict[str, Any]:
        """The keyword arguments of the model's constructor. Valid after ``setup_experiment``."""
        return self._hyperparams

    def copy_model_arguments(self) -> None:
        """Replace the arguments that a model mutates with copies. The Zoo passes the same objects to every trial."""
        arguments = {key: dict(value) if type(value) is dict else value for key, value in self._hyperparams.items()}
        if "action_noise" in arguments:
            arguments["action_noise"] = deepcopy(arguments["action_noise"])
        self._hyperparams = arguments

    def create_sampler(self) -> optuna.samplers.BaseSampler:
        """Create the sampler that ``--sampler`` names, seeded with ``self.seed``."""
        return self._create_sampler(self.sampler)

    def _preprocess_schedules(self, hyperparams: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        # sb3_pg's constructors parse and validate learning rate schedules themselves.
        return hyperparams if self.is_sb3_pg_algorithm else super()._preprocess_schedules(hyperparams)

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> tuple[dict[str, Any], Any, Any, Any]:
        # The Zoo always evaluates deterministically, which underestimates a policy whose optimum is stochastic.
        self.deterministic_eval = hyperparams.pop("deterministic_eval", self.deterministic_eval)
        if not isinstance(self.deterministic_eval, bool):
            raise ValueError(f"deterministic_eval must be true or false, got {self.deterministic_eval!r}.")
        # The Zoo would evaluate this string in a namespace without sb3_pg.
        if isinstance(text := hyperparams.get("policy_kwargs"), str):
            try:
                hyperparams["policy_kwargs"] = eval(text, {**vars(exp_manager), "sb3_pg": sb3_pg})
            except (AttributeError, NameError, SyntaxError) as error:
                raise ValueError(f"policy_kwargs {text!r} is neither a mapping nor valid Python: {error}") from None
        if self.is_sb3_pg_algorithm and self.optimize_hyperparameters and self.n_evaluations is None:
            timestep_count = self.n_timesteps if self.n_timesteps > 0 else hyperparams["n_timesteps"]
            self.n_evaluations = max(MIN_TRIAL_EVALUATIONS, timestep_count // 100_000)
        try:
            result = super()._preprocess_hyperparams(hyperparams)
        except ModuleNotFoundError as error:
            raise ValueError(f"Cannot import the dotted path of a policy, wrapper or callback: {error}.") from error
        # The Zoo does not pass the entry's env_kwargs to the evaluation environment.
        self.eval_env_kwargs = self._eval_env_kwargs_args or self.env_kwargs
        # Without a time limit, the evaluation of a non-terminating episode would never return.
        if self.is_sb3_pg_algorithm and not self._is_atari and gym.spec(self.env_name.gym_id).max_episode_steps is None:
            self.eval_env_kwargs = {"max_episode_steps": EVAL_STEP_LIMIT, **self.eval_env_kwargs}
        return result

    def _preprocess_action_noise(
        self, hyperparams: dict[str, Any], saved_hyperparams: dict[str, Any], env: VecEnv
    ) -> dict[str, Any]:
        # SB3 rejects MlpPolicy for a Dict space. Only this Zoo method receives both the entry and the environment.
        is_unsupported = hyperparams["policy"] == "MlpPolicy" and isinstance(env.observation_space, gym.spaces.Dict)
        if is_unsupported and self.uses_default_policy:
            print("The observation is a Dict, so the policy is MultiInputPolicy")
            hyperparams["policy"] = saved_hyperparams["policy"] = "MultiInputPolicy"
        return super()._preprocess_action_noise(hyperparams, saved_hyperparams, env)
