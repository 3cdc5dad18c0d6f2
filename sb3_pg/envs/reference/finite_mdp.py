"""Finite MDPs: user-defined tables, random tables, the short corridor and access-control queuing."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_pg.checks import whole
from sb3_pg.envs.base import create_write_once_property, to_finite_array
from sb3_pg.envs.compiled import CompiledEnv
from sb3_pg.limits import check_count

#: The maximum size of a dense transition table, S × A × S.
MAX_TRANSITIONS = 20_000_000


def normalize_probabilities(name: str, table: np.ndarray) -> np.ndarray:
    """Validate the argument ``name``, and return it normalized so that its last axis sums to 1.

    Raise ``ValueError`` if an entry of ``table`` is negative, or a sum differs from 1 by more than 1e-6.
    """
    sums = table.sum(-1, keepdims=True)
    if (table < 0).any():
        raise ValueError(f"{name} must contain non-negative probabilities, got {table.min():g}")
    invalid_indices = np.argwhere(np.abs(sums - 1) > 1e-6)
    if len(invalid_indices):
        row = invalid_indices[0, :-1].tolist() or ""
        raise ValueError(f"{name}{row} must sum to 1, got {sums[tuple(invalid_indices[0])]:g}")
    return to_finite_array(name, table / sums)


def compute_cdf(probabilities: np.ndarray) -> np.ndarray:
    """Return the cumulative sums along the last axis. The total is replaced by infinity, to absorb rounding error."""
    cdf = np.cumsum(probabilities, -1)
    cdf[cdf == cdf[..., -1:]] = np.inf
    return cdf


def sample_index(cdf: np.ndarray, rng: np.random.Generator) -> Any:
    """Sample an outcome index from a 1-d result of ``compute_cdf``."""
    return np.searchsorted(cdf, rng.random(), side="right")


class FiniteMDPEnv(CompiledEnv):
    """A Markov decision process with S states and A actions, defined by tables.

    :param transitions: P(s' | s, a), of shape (S, A, S).
    :param rewards: r(s, a), of shape (S, A).
    :param start: The initial state distribution, of shape (S,). It is uniform by default, and is stored as
        ``start_distribution``.
    :param termination: The probability that the episode terminates on entering each state: a scalar, or shape (S,).
        With 0 the task is continuing.
    :param observations: The observation of each state: integers of shape (S,) for a ``Discrete`` space, or vectors of
        shape (S, n) for a ``Box``. The default is the state index.
    """

    transitions = create_write_once_property("transitions")
    start_distribution = create_write_once_property("start_distribution")
    termination = create_write_once_property("termination")

    def __init__(
        self,
        transitions: ArrayLike,
        rewards: ArrayLike,
        start: ArrayLike | None = None,
        termination: ArrayLike = 0.0,
        observations: ArrayLike | None = None,
    ):
        table = to_finite_array("transitions", transitions)
        if table.ndim != 3 or table.shape[0] != table.shape[2] or table.size == 0:
            raise ValueError(f"transitions must have shape (states, actions, states), got {table.shape}")
        n_states, n_actions, _ = table.shape
        self.transitions = normalize_probabilities("transitions", table)
        self.rewards = to_finite_array("rewards", rewards, (n_states, n_actions))
        self.start_distribution = normalize_probabilities(
            "start", to_finite_array("start", 1 / n_states if start is None else start, (n_states,))
        )
        self.termination = to_finite_array("termination", termination, (n_states,))
        if ((self.termination < 0) | (self.termination > 1)).any():
            raise ValueError(f"termination must be in [0, 1], got {termination!r}")

        obs_table = to_finite_array("observations", np.arange(n_states) if observations is None else observations)
        if obs_table.shape == (n_states,) and (obs_table >= 0).all() and (obs_table % 1 == 0).all():
            self.observations = obs_table.astype(np.int64)
            self.observation_space = spaces.Discrete(int(obs_table.max()) + 1)
        elif obs_table.ndim == 2 and len(obs_table) == n_states and obs_table.size:
            self.observations = obs_table
            self.observation_space = spaces.Box(
                np.floor(obs_table.min()), np.floor(obs_table.max()) + 1, obs_table.shape[1:], np.float64
            )
        else:
            raise ValueError(
                f"observations must be {n_states} non-negative integers or have shape ({n_states}, n), "
                f"got {np.array2string(obs_table, threshold=10)} of shape {obs_table.shape}"
            )
        self.action_space = spaces.Discrete(n_actions)

        # Outcome s < S enters state s, and outcome S + s enters state s and terminates.
        outcomes = np.concatenate([self.transitions * (1 - self.termination), self.transitions * self.termination], -1)
        self._outcome_cdf, self._start_cdf = compute_cdf(outcomes), compute_cdf(self.start_distribution)
        self.state = 0

    def start(self, rng: np.random.Generator) -> Any:
        return sample_index(self._start_cdf, rng)

    def transition(self, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float, bool]:
        outcome, n_states = sample_index(self._outcome_cdf[state, action], rng), len(self._outcome_cdf)
        terminated = outcome >= n_states
        return outcome - n_states if terminated else outcome, self.rewards[state, action], terminated

    def observe(self, state: Any, rng: np.random.Generator) -> Any:
        return self.observations[state]


class RandomMDPEnv(FiniteMDPEnv):
    """A randomly generated finite MDP, with dense transitions and standard normal rewards.

    :param n_states: The number of states.
    :param n_actions: The number of actions.
    :param n_features: If given, the observation is this many standard normal features instead of the state index.
    :param termination: The probability that the episode terminates at each step. With 0 the task is continuing.
    :param seed: The seed of the tables. The seed of ``reset`` determines the episodes.
    """

    def __init__(
        self,
        n_states: int = 5,
        n_actions: int = 3,
        n_features: int | None = None,
        termination: float = 0.1,
        seed: int = 0,
    ):
        n_states, n_actions = whole(1)("n_states", n_states), whole(1)("n_actions", n_actions)
        check_count(n_states**2 * n_actions, MAX_TRANSITIONS, "transition probabilities", "Use fewer states.")
        rng = np.random.default_rng(seed)
        # A concentration below 1 gives each action a few likely successors, so that actions have delayed effects.
        transitions = rng.dirichlet(np.full(n_states, 0.3), (n_states, n_actions))
        rewards = rng.standard_normal((n_states, n_actions))
        start = rng.dirichlet(np.ones(n_states))
        observations = (
            None if n_features is None else rng.standard_normal((n_states, whole(1)("n_features", n_features)))
        )
        super().__init__(transitions, rewards, start, termination, observations)


class ShortCorridorEnv(FiniteMDPEnv):
    """
    Sutton & Barto's example 13.1: three states with the same observation, and a reward of -1 per step.

    Action 0 goes left and action 1 goes right, except in the second state, where they are swapped.
    Going right with probability p returns -2(2 - p) / (p(1 - p)), which is largest at p = 2 - √2.
    """

    def __init__(self) -> None:
        successors = [[0, 1], [2, 0], [1, 3], [3, 3]]
        super().__init__(
            transitions=np.eye(4)[successors],
            rewards=[[-1, -1], [-1, -1], [-1, -1], [0, 0]],
            start=[1, 0, 0, 0],
            termination=[0, 0, 0, 1],
            observations=[0, 0, 0, 0],
        )


class AccessControlEnv(FiniteMDPEnv):
    """Sutton & Barto's access-control queuing task, which is continuing.

    Each customer requests one of ten servers and offers 1, 2, 4 or 8, with equal probability. Action 0 rejects the
    customer. Action 1 assigns a server, if one is free, with the offer as the reward. Each busy server then becomes
    free with probability 0.06. The observation is 4 * (free servers) + (priority, from 0 to 3). All servers start free.
    """

    def __init__(self) -> None:
        n_servers, payments, release_probability = 10, np.array([1.0, 2.0, 4.0, 8.0]), 0.06
        n_priorities = len(payments)
        release_matrix = np.zeros((n_servers + 1, n_servers + 1))
        for free_count in range(n_servers + 1):
            busy_count = n_servers - free_count
            release_matrix[free_count, free_count:] = [
                math.comb(busy_count, k) * release_probability**k * (1 - release_probability) ** (busy_count - k)
                for k in range(busy_count + 1)
            ]
        free_counts, priority = np.divmod(np.arange((n_servers + 1) * n_priorities), n_priorities)
        is_served = np.outer(free_counts > 0, [0, 1])
        super().__init__(
            transitions=np.repeat(release_matrix[free_counts[:, None] - is_served], n_priorities, axis=-1)
            / n_priorities,
            rewards=is_served * payments[priority, None],
            start=(free_counts == n_servers) / n_priorities,
        )
