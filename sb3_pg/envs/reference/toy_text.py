"""Compiled finite MDPs from the tables of Gymnasium's toy-text environments."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_pg.envs.base import to_finite_array
from sb3_pg.envs.compiled import CompiledEnv
from sb3_pg.envs.reference.finite_mdp import compute_cdf, normalize_probabilities, sample_index

#: Wrappers that change no observation, action or reward. They are matched by name, to avoid importing SB3.
_PASSIVE_WRAPPER_NAMES = ("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "Monitor")
_TIME_LIMIT_WRAPPER_NAMES = ("TimeLimit", "PatchedTimeLimit")


def get_missing_tables_reason(env: Any) -> str | None:
    """Return why toy-text tables do not describe the unwrapped ``env``, or None if they do."""
    env_spaces = env.observation_space, env.action_space
    is_discrete = all(isinstance(space, spaces.Discrete) and space.start == 0 for space in env_spaces)
    if not (is_discrete and hasattr(env, "P") and hasattr(env, "initial_state_distrib")):
        return f"{type(env).__name__} has no toy-text tables (P and initial_state_distrib, over Discrete spaces)"
    if getattr(env, "fickle_passenger", False):
        return "fickle_passenger must be False, got True: Taxi's table P does not model it"
    return None


def _create_outcome_table(env: Any, n_states: int, n_actions: int) -> np.ndarray:
    """Convert ``env.P`` to shape (n_states, n_actions, outcomes, 4), padded with outcomes of probability 0."""
    try:
        outcome_lists = [list(env.P[state][action]) for state in range(n_states) for action in range(n_actions)]
    except LookupError as error:
        expected = f"an entry for each of {n_states} states and {n_actions} actions"
        raise ValueError(f"P must have {expected}, but a lookup raised {error!r}") from error
    max_outcome_count = max(map(len, outcome_lists))
    table = to_finite_array(
        "P", [outcomes + [(0, 0, 0, False)] * (max_outcome_count - len(outcomes)) for outcomes in outcome_lists]
    )
    if table.shape[1:] != (max_outcome_count, 4):
        raise ValueError(
            "P[state][action] must be a list of (probability, next state, reward, terminated), "
            f"got shape {table.shape[1:]}"
        )
    return table.reshape(n_states, n_actions, max_outcome_count, 4)


class ToyTextEnv(CompiledEnv):
    """Samples from ``P[state][action] = [(probability, next state, reward, terminated), ...]`` of an unwrapped env."""

    def __init__(self, original_env: Any):
        if reason := get_missing_tables_reason(original_env):
            raise ValueError(reason)
        n_states, n_actions = int(original_env.observation_space.n), int(original_env.action_space.n)
        self.observation_space, self.action_space = spaces.Discrete(n_states), spaces.Discrete(n_actions)
        probabilities, successors, rewards, terminal_flags = np.moveaxis(
            _create_outcome_table(original_env, n_states, n_actions), -1, 0
        )
        if (invalid_states := np.setdiff1d(successors, np.arange(n_states))).size:
            raise ValueError(f"Each next state in P must be in {self.observation_space}, got {invalid_states[0]:g}")
        name = "initial_state_distrib"
        self.initial_state_distrib = normalize_probabilities(
            name, to_finite_array(name, getattr(original_env, name), (n_states,))
        )
        #: The original table, which the exact solvers read.
        self.P = {s: {a: tuple(original_env.P[s][a]) for a in range(n_actions)} for s in range(n_states)}
        #: The shape and the map of a grid world, which the plots read.
        self.shape, self.desc = getattr(original_env, "shape", None), getattr(original_env, "desc", None)

        self._outcome_cdf = compute_cdf(normalize_probabilities("P", probabilities))
        self._start_cdf = compute_cdf(self.initial_state_distrib)
        self._successors, self._rewards = successors.astype(np.int64), rewards.copy()
        self._terminal_flags = terminal_flags != 0

    def start(self, rng: np.random.Generator) -> Any:
        return sample_index(self._start_cdf, rng)

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        outcome = state, action, sample_index(self._outcome_cdf[state, action], rng)
        return self._successors[outcome], self._rewards[outcome], self._terminal_flags[outcome]


def from_toy_text(env: gym.Env | str, **kwargs: Any) -> gym.Env:
    """
    Create a compiled port of a toy-text environment, such as FrozenLake or Taxi, with the same time limit.

    :param env: An environment with the tables ``P`` and ``initial_state_distrib``, or the id of one.
    :param kwargs: The arguments of ``gym.make``, if ``env`` is an id.
    """
    if isinstance(env, str):
        env = gym.make(env, **kwargs)
    elif kwargs:
        raise TypeError(f"env must be an id when {', '.join(kwargs)} is passed, got {env}")
    time_limit = math.inf
    while isinstance(env, gym.Wrapper):
        name = type(env).__name__
        if name in _TIME_LIMIT_WRAPPER_NAMES:
            time_limit = min(time_limit, env.get_wrapper_attr("_max_episode_steps"))
        elif name not in _PASSIVE_WRAPPER_NAMES:
            raise ValueError(f"env has the wrapper {name}, which the table P does not model. Wrap the result instead.")
        env = env.env
    if hasattr(env, "action_masks"):
        raise ValueError(f"env must not define action_masks, which P does not model, but {type(env).__name__} does")
    compiled_env = ToyTextEnv(env)
    return compiled_env if time_limit == math.inf else gym.wrappers.TimeLimit(compiled_env, int(time_limit))
