"""Examples of user-defined compiled environments. Tests share them, so that each compiles once per process."""

import numpy as np
from gymnasium import spaces

from sb3_pg.envs import CompiledEnv


class Spring(CompiledEnv):
    """A mass on a spring with initial, process and observation noise. It terminates if |position| exceeds 2.2."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-20, 30, (1,))
    stiffness = 4.0

    def start(self, rng):
        return np.array([rng.uniform(-2, 2), 0.0])

    def transition(self, state, action, rng):
        velocity = state[1] + 0.1 * (action[0] - self.stiffness * state[0]) + rng.normal(0, 0.1)
        position = state[0] + 0.1 * velocity
        return np.array([position, velocity]), -abs(position), abs(position) > 2.2

    def observe(self, state, rng):
        state[0] += rng.normal(0, 0.01)  # Modifying the argument must not change the environment's state.
        return state


class Corridor(CompiledEnv):
    """An environment with an integer state, ``Discrete`` spaces with a nonzero ``start``, and an action mask."""

    observation_space = spaces.Discrete(7, start=-3)
    action_space = spaces.Discrete(3, start=-1)

    def start(self, rng):
        return rng.integers(-3, 1)

    def transition(self, state, action, rng):
        if state + action < -3:
            return state, -1000.0, False  # Reachable only with a masked action.
        return state + action, -1 + 0.1 * rng.random(), state + action == 3

    def mask(self, state):
        return np.array([state > -3, True, True])


class BitGrid(CompiledEnv):
    """An environment whose state is a 2-d bool array. An action is the row and column of the bit to flip."""

    observation_space = spaces.MultiBinary((2, 3))
    action_space = spaces.MultiDiscrete([2, 3], start=[0, 1])

    def start(self, rng):
        return rng.random((2, 3)) < 0.5

    def transition(self, state, action, rng):
        state[action[0], action[1] - 1] ^= True
        return state, -(~state).sum(), state.all()


class WaterTank(CompiledEnv):
    """An environment with a scalar float state, the water level, and a ``MultiBinary`` action for two valves."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.MultiBinary(2)

    def start(self, rng):
        return rng.random()

    def transition(self, state, action, rng):
        return np.clip(state + 0.3 * action[0] - 0.2 * action[1], 0, 2), -abs(state - 1), False
