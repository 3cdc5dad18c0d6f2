"""The compiled tasks that no default was tuned on. ``tasks.py`` documents their attributes."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete
from tasks import create_box

from sb3_pg.envs import CompiledEnv


class Kiln(CompiledEnv):
    """Fire a kiln for 30 hours. Fuel costs reward at every step, and the batch's quality is rewarded at the end.

    Observation: temperature (°C), remaining degree-hours and remaining hours. Action: burner power (%).
    """

    observation_space, action_space = Box(-np.inf, np.inf, (3,)), create_box([0], [100])
    episode_length, is_linear_solvable = 30, True

    def start(self, rng):
        return np.array([20.0, rng.uniform(3000, 15_000), 30.0])

    def transition(self, state, action, rng):
        temperature, remaining_degree_hours, hours = state
        temperature += 0.5 * (20 + 9 * action[0] - temperature) + rng.normal(0, 5)
        remaining_degree_hours, hours = remaining_degree_hours - (temperature - 20), hours - 1
        sale = 2000 - 0.2 * abs(remaining_degree_hours) if hours == 0 else 0.0
        return np.array([temperature, remaining_degree_hours, hours]), sale - 0.1 * action[0], hours == 0

    def compute_reference_action(self, observation):
        return [(observation[1] - (observation[0] - 20)) / max(observation[2] - 1, 1) / 9]


class Press(CompiledEnv):
    """Operate, service or rebuild a press that wears out. Observation: wear (%) and the day's load (tonnes)."""

    observation_space, action_space = create_box([0, 20], [100, 80]), Discrete(3)
    episode_length, is_linear_solvable = 100, True

    def start(self, rng):
        return np.array([rng.uniform(0, 40), rng.uniform(20, 80)])

    def transition(self, state, action, rng):
        wear, load = state
        if action == 1:
            wear, profit = 0.3 * wear, -400.0
        elif action == 2:
            wear, profit = 0.0, -1500.0
        elif rng.random() < (wear / 100) ** 5:
            wear, profit = 0.0, -9000.0
        else:
            wear, profit = min(wear + load * rng.uniform(0.05, 0.15), 100), 10 * load * (1 - wear / 200)
        return np.array([wear, rng.uniform(20, 80)]), profit, False

    def compute_reference_action(self, observation):
        return 1 if observation[0] > 40 else 0


class Offices(CompiledEnv):
    """Heat ten adjacent rooms. Observation: their errors and the outdoor temperature. Action: 0 to 5 kW per room."""

    observation_space, action_space = Box(-np.inf, np.inf, (11,)), Box(0, 5, (10,))
    episode_length, is_linear_solvable = 96, True

    def start(self, rng):
        """Sample ten room temperatures, ten setpoints and the outdoor temperature."""
        return np.concatenate((rng.uniform(15, 21, 10), rng.uniform(18, 23, 10), rng.uniform(-5, 12, 1)))

    def transition(self, state, action, rng):
        next_state, discomfort = state.copy(), 0.0
        for room in range(10):
            neighbor_difference = state[max(room - 1, 0)] + state[min(room + 1, 9)] - 2 * state[room]
            next_state[room] += 0.4 * (action[room] + 0.15 * (state[20] - state[room]) + 0.1 * neighbor_difference)
            discomfort += abs(state[10 + room] - next_state[room])
        return next_state, -discomfort - 0.02 * action.sum(), False

    def observe(self, state, rng):
        return np.concatenate((state[10:20] - state[:10], state[20:]))

    def compute_reference_action(self, observation):
        return 0.15 * (20 - observation[10]) + 1.5 * observation[:10]


class Reactor(CompiledEnv):
    """Stabilize an exothermic reactor at 350 K. Observation: mol/L and K. Action: coolant temperature (K)."""

    observation_space, action_space = create_box([0, 300], [1, 450]), create_box([270], [330])
    episode_length, is_linear_solvable = 150, True

    def start(self, rng):
        return np.array([rng.uniform(0.45, 0.55), rng.uniform(345, 355)])

    def transition(self, state, action, rng):
        concentration, temperature = state
        for _ in range(4):
            reaction = 7.2e10 * math.exp(-8750 / temperature) * concentration
            concentration += 0.01 * (1 - concentration - reaction)
            temperature += 0.01 * (350 - temperature + 209 * reaction + 2.09 * (action[0] - temperature))
        temperature += rng.normal(0, 0.3)
        return np.array([concentration, temperature]), 1 - abs(temperature - 350) / 25, not 325 < temperature < 375

    def compute_reference_action(self, observation):
        return [300 + 6 * (350 - observation[1])]


TASKS = [Kiln, Press, Offices, Reactor]
