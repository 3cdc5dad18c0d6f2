"""A wrapper that adds past observations and actions to the observation."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_pg import checks
from sb3_pg.envs.history_buffer import HistoryColumn, HistoryTables, list_signal_categories
from sb3_pg.envs.spaces import flatten_parts, get_subspaces
from sb3_pg.limits import MAX_FEATURES, check_count


def _get_signal_bounds(space: spaces.Space, discrete_bounds: tuple[float, float] = (0.0, 1.0)) -> np.ndarray:
    """Return the lower and upper bound of each signal, with shape (2, n_signals).

    :param discrete_bounds: The bounds of a discrete signal.
    """
    bounds = [
        np.reshape([subspace.low, subspace.high], (2, -1))
        if isinstance(subspace, spaces.Box)
        else np.repeat(np.reshape(discrete_bounds, (2, 1)), np.prod(subspace.shape, dtype=int), axis=1)
        for subspace in get_subspaces(space).values()
    ]
    return np.concatenate(bounds, axis=1, dtype=np.float64)


def _parse_decays(traces: Any) -> tuple[float, ...]:
    decays = tuple(checks.number(0, 1, above=True)("Each of traces", decay) for decay in np.ravel(traces).tolist())
    if 1 in decays or len(set(decays)) < len(decays):
        raise ValueError(f"traces must be distinct numbers in (0, 1), such as [0.9, 0.99], got {traces!r}")
    return decays


class HistorySpace(spaces.Box):
    """The observation space of a ``History``. It stores the wrapper's arguments, so a saved model includes them.

    :param raw: The observation space of the wrapped environment.
    """

    def __init__(self, raw: spaces.Space, action_space: spaces.Space, frames: int, traces: Any, actions: bool):
        self.raw, self.action_space = raw, action_space
        self.frames = checks.whole(1)("frames", frames)
        self.traces, self.actions = _parse_decays(traces), checks.flag("actions", actions)
        width = sum(map(len, list_signal_categories(raw))) * (self.frames + len(self.traces))
        width += sum(map(len, list_signal_categories(action_space))) if actions else 0
        check_count(width, MAX_FEATURES, "history features", "Use fewer frames, or VecFrameStack for images.")
        bounds = np.concatenate([_get_signal_bounds(raw), _get_signal_bounds(action_space)], axis=1)
        low, high = bounds[:, [column.signal for column in self.list_columns()]]
        has_float64 = any(subspace.dtype == np.float64 for subspace in get_subspaces(raw).values())
        dtype: Any = np.float64 if has_float64 else np.float32
        with np.errstate(over="ignore"):  # A bound outside the float32 range becomes infinite.
            super().__init__(low.astype(dtype), high.astype(dtype), dtype=dtype)

    @property
    def arguments(self) -> tuple[int, tuple[float, ...], bool]:
        """The values of ``frames``, ``traces`` and ``actions``."""
        return self.frames, self.traces, self.actions

    def list_columns(self) -> list[HistoryColumn]:
        """Return the description of each element of an observation: the frames, the traces, then the action."""
        observation_categories = list_signal_categories(self.raw)
        frame = [(signal, value) for signal, categories in enumerate(observation_categories) for value in categories]
        columns = [HistoryColumn(*each, lag=lag) for lag in range(self.frames) for each in frame]
        columns += [HistoryColumn(*each, decay=decay) for decay in self.traces for each in frame]
        action_categories = enumerate(
            list_signal_categories(self.action_space) if self.actions else [], len(observation_categories)
        )
        return columns + [
            HistoryColumn(signal, value, lag=1) for signal, categories in action_categories for value in categories
        ]

    def create_tables(self) -> HistoryTables:
        """Create the tables that compute observations of this space."""
        initial_action = np.clip(0.0, *_get_signal_bounds(self.action_space))
        for k, categories in enumerate(list_signal_categories(self.action_space)):
            if categories[0] is not None:
                initial_action[k] = categories[0] - 1  # Not a valid category, so the one-hot encoding is all zeros.
        return HistoryTables.from_columns(self.list_columns(), len(list_signal_categories(self.raw)), initial_action)

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) and (not isinstance(other, HistorySpace) or self.arguments == other.arguments)

    def __repr__(self) -> str:
        return f"History({self.raw}, frames={self.frames}, traces={list(self.traces)}, actions={self.actions})"


class History(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Adds recent observations, their exponential moving averages, and the last action to the observation.

    The result is one vector: the frames from the newest to the oldest, then the traces, then the action. Discrete
    values are one-hot encoded. At the start of an episode, every frame and trace equals the first observation, and the
    action is 0, clipped to its bounds.

    :param frames: The number of stacked observations, including the current one.
    :param traces: Each decay d adds a moving average z of the observation x, with the update z ← d z + (1 − d) x.
    :param actions: Whether to add the last action.
    """

    def __init__(self, env: gym.Env, frames: int = 1, traces: Sequence[float] = (), actions: bool = False):
        if not isinstance(env, gym.Env):
            raise ValueError(f"env must be a single gymnasium.Env, got {type(env).__name__}")
        gym.utils.RecordConstructorArgs.__init__(self, frames=frames, traces=traces, actions=actions)
        gym.Wrapper.__init__(self, env)
        space = HistorySpace(env.observation_space, env.action_space, frames, traces, actions)
        self.observation_space, self.arguments, self.tables = space, space.arguments, space.create_tables()
        #: The history, the latest raw observation and the last action, as one vector. The compiled loop updates it too.
        self.memory_state = self.tables.initial_state.copy()
        self._keys, self._action_keys = (
            list(get_subspaces(env.observation_space)),
            list(get_subspaces(env.action_space)),
        )
        self._action_low, self._action_high = _get_signal_bounds(env.action_space, (-np.inf, np.inf))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._update_history(observation, None), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        flat_action = flatten_parts(action, self._action_keys)
        clipped_action = np.minimum(np.maximum(flat_action, self._action_low), self._action_high)
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._update_history(observation, clipped_action), reward, terminated, truncated, info

    def newest_signals(self) -> np.ndarray:
        """Return a copy of the latest raw observation, flattened to shape (n_signals,)."""
        return self.memory_state[self.tables.width :][: self.tables.n_signals].copy()

    def _update_history(self, observation: Any, action: np.ndarray | None) -> np.ndarray:
        signals = flatten_parts(observation, self._keys)
        if len(signals) != self.tables.n_signals:
            raise ValueError(f"Expected an observation in {self.env.observation_space}, got {observation!r}")
        return self.tables.update_state(self.memory_state, signals, action).astype(self.observation_space.dtype)
