"""The implementation of ``sb3-pg explain``."""

from collections.abc import Sequence
from typing import Any

from sb3_pg.analysis.gains import compute_gains
from sb3_pg.analysis.plotting.episode_plot import plot_episode
from sb3_pg.analysis.plotting.policy_plot import plot_trained_policy
from sb3_pg.analysis.plotting.visited_states import recreate_env
from sb3_pg.inference.envs import make_env
from sb3_pg.inference.loading import VecNormalizeSource, load_trained_policy
from sb3_pg.inference.policy_structure import find_nonlinearity


def explain_model(
    model_path: str,
    *,
    vec_normalize: VecNormalizeSource,
    policy_plot_path: str | None,
    episode_plot_path: str | None,
    env_id: str | None,
    env_kwargs: dict[str, Any],
    seed: int,
    observation_names: Sequence[str] | None,
    action_names: Sequence[str] | None,
    dims: Sequence[int] | None,
    at: Sequence[float] | None,
    ranges: Sequence[float] | None,
) -> None:
    """Write each plot that has a path, and print the gains if the policy is linear.

    ``plot_policy`` and ``plot_episode`` document the remaining parameters.

    :param env_id: The environment to run, created with ``env_kwargs``. If None, the model's environment is recreated.
    """
    trained_policy = load_trained_policy(model_path, vec_normalize)
    nonlinearity = find_nonlinearity(trained_policy.policy)
    if nonlinearity and policy_plot_path is None and episode_plot_path is None:
        raise ValueError(f"Gains require a linear policy, but {nonlinearity}. Plot it with --out policy.png.")
    env = make_env(env_id, **env_kwargs) if env_id else None
    if episode_plot_path is not None:
        episode_env = env or recreate_env(trained_policy)
        if episode_env is None:
            raise ValueError(f"The environment cannot be recreated from {model_path}. Pass its id with --env.")
        plot_episode(
            {"policy": trained_policy},
            episode_env,
            episode_plot_path,
            seed=seed,
            observation_names=observation_names,
            action_names=None if trained_policy.policy.actions.mask_size else action_names,
        )
        print(f"Wrote {episode_plot_path}")
    if policy_plot_path is not None:
        plot_trained_policy(trained_policy, policy_plot_path, env, dims, at, ranges, observation_names, action_names)
        print(f"Wrote {policy_plot_path}")
    if not nonlinearity:
        print(compute_gains(trained_policy, observation_names, action_names))
