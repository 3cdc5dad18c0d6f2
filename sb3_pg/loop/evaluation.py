"""SB3's ``evaluate_policy``, in compiled code."""

from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.collection.evaluation_loop import EvaluationLoop
from sb3_pg.collection.step_data import VecStepData
from sb3_pg.loop.compiled_envs import CompiledEnvDriver
from sb3_pg.loop.compiled_wrappers import NotCompilableError, get_defining_module, unwrap_compiled_envs
from sb3_pg.loop.env_drivers import DirectDriver, Info
from sb3_pg.policies import Policy


def _uses_builtin_predict(model: Any) -> bool:
    """Return whether neither the model nor its policy overrides sb3_pg's prediction methods."""
    policy = getattr(model, "policy", None)
    if not isinstance(policy, Policy) or "predict" in vars(model) or "predict" in vars(policy):
        return False
    methods = type(model).predict, type(policy).predict, type(policy)._predict
    return all(get_defining_module(method).startswith("sb3_pg.") for method in methods)


def run_compiled_evaluation(
    model: Any, env: VecEnv, n_episodes: int, deterministic: bool, on_episode_end: Callable[[Info], None] | None = None
) -> tuple[list, list] | None:
    """Compute the episode returns and lengths that ``evaluate_policy`` would, applying any action masks.

    :param on_episode_end: Called with the last info of each counted episode, except in a compiled environment.
    :return: None, without side effects, unless ``model`` uses sb3_pg's ``predict`` and ``env`` is a monitored
        ``DummyVecEnv``.
    """
    if not (_uses_builtin_predict(model) and DirectDriver.supports_env(env) and all(env.env_is_wrapped(Monitor))):
        return None
    policy, runtime, n_envs = model.policy, model.policy.runtime(), env.num_envs
    if env.observation_space != policy.observation_space:  # Only ``predict`` converts between spaces.
        return None
    codec, is_stochastic = policy.actions, not (deterministic or policy.deterministic)
    step = VecStepData(n_envs, policy.observations.width, codec.width, codec.mask_size, runtime.dtype)
    remaining_episodes = (n_episodes + np.arange(n_envs)) // n_envs
    returns, lengths = [], []

    def record_episode(env_index: int, episode_return: float, length: int) -> None:
        if remaining_episodes[env_index]:
            remaining_episodes[env_index] -= 1
            returns.append(episode_return)
            lengths.append(length)

    def process_infos(infos: list[Info], _: Any) -> None:
        env_index, info = int(np.flatnonzero(step.dones)[-1]), infos[0]  # Called in index order.
        if remaining_episodes[env_index] and on_episode_end:
            on_episode_end(info)
        if "episode" in info:  # A wrapper may signal done before the Monitor's episode ends, as at a lost life.
            record_episode(env_index, info["episode"]["r"], info["episode"]["l"])

    def create_loop(backend: Any) -> EvaluationLoop:
        backend.scaling_constants = np.repeat([[0.0], [1.0], [-np.inf], [np.inf]], codec.width, 1)  # Already unscaled.
        predictor = runtime.get_predictor(n_envs, policy.generator() if is_stochastic else None)
        return EvaluationLoop(
            runtime.dtype,
            predictor=predictor,
            environment=backend,
            is_stochastic=is_stochastic,
            remaining_episodes=remaining_episodes.copy(),
        )

    initial_obs = env.reset()
    driver = DirectDriver(env, policy, step, process_infos)
    driver.set_observations(initial_obs, True)
    try:
        wrapped_envs = unwrap_compiled_envs(env)
    except NotCompilableError:
        run_loop = create_loop(driver.create_backend()).run
        while remaining_episodes.any():
            run_loop(1000)
        return returns, lengths
    compiled_driver = CompiledEnvDriver(policy, step, wrapped_envs[0].env.compiled_dynamics())
    run_loop = create_loop(compiled_driver.backend).run
    while remaining_episodes.any():
        compiled_driver.run_steps(wrapped_envs, run_loop, compiled_driver.max_steps)
        for env_index, episode_return, length, _ in compiled_driver.get_episode_log().tolist():
            record_episode(int(env_index), round(episode_return, 6), int(length))  # Monitor rounds likewise.
    return returns, lengths
