"""The compiled tasks that the default hyperparameters were tuned on. All quantities are in physical units.

In addition to its dynamics, each task defines:

- ``episode_length``: the time limit, in timesteps.
- ``compute_reference_action``: a simple controller, whose return maps to a normalized score of 1.
- ``is_linear_solvable``: whether some linear controller reaches a normalized score of 0.8.
"""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from sb3_pg.envs import CompiledEnv


def create_box(low: list[float], high: list[float]) -> Box:
    return Box(np.float32(low), np.float32(high))


class Aim(CompiledEnv):
    """A one-step task with the optimal action (8, −350). Its normalized score is 0 at the center of the range."""

    observation_space, action_space = create_box([-1], [1]), create_box([0, -500], [10, 100])
    episode_length, is_linear_solvable = 1, True

    def start(self, rng):
        return np.array([rng.uniform(-1, 1)])

    def transition(self, state, action, rng):
        return self.start(rng), -(((action[0] - 8) / 5) ** 2) - ((action[1] + 350) / 300) ** 2, True

    def compute_reference_action(self, observation):
        return [8, -350]


class Battery(CompiledEnv):
    """Trade energy for three days. Observation: charge (kWh), price and hour. Action: power (kW)."""

    observation_space, action_space = create_box([0, -50, 0], [100, 300, 23]), create_box([-25], [25])
    episode_length, is_linear_solvable = 72, True
    #: The amplitude, hour and width of each Gaussian peak of the daily price.
    price_peaks = np.array([[35.0, 8, 4], [70, 19, 5], [-45, 13, 6], [-30, 3, 8]])

    def compute_price(self, hour, noise):
        price = 80 + noise
        for k in range(len(self.price_peaks)):
            price += self.price_peaks[k, 0] * math.exp(-((hour - self.price_peaks[k, 1]) ** 2) / self.price_peaks[k, 2])
        return price

    def start(self, rng):
        return np.array([rng.uniform(0, 20), 0.0, 0.0])

    def transition(self, state, action, rng):
        charge, noise, hour = state
        power = min(max(action[0], -0.95 * charge), (100 - charge) / 0.95)
        charge += 0.95 * power if power > 0 else power / 0.95
        reward = -power * self.compute_price(hour, noise) / 1000 - 0.005 * abs(power)
        return np.array([charge, 0.8 * noise + rng.normal(0, 6), (hour + 1) % 24]), reward, False

    def observe(self, state, rng):
        return np.array([state[0], self.compute_price(state[2], state[1]), state[2]])

    def compute_reference_action(self, observation):
        return [25 if observation[1] < 65 else -25 if observation[1] > 95 else 0]


class Cart(CompiledEnv):
    """Move a 40 kg cart to a target. Observation: position, speed and target. Action: force (N)."""

    observation_space, action_space = Box(-np.inf, np.inf, (3,)), create_box([-400], [400])
    episode_length, is_linear_solvable = 100, True

    def start(self, rng):
        return np.array([rng.uniform(-2, 2), 0.0, rng.uniform(-2, 2)])

    def transition(self, state, action, rng):
        position, speed, target = state
        speed += 0.05 * (action[0] - 10 * speed) / 40
        position += 0.05 * speed
        return np.array([position, speed, target]), -abs(target - position), False

    def compute_reference_action(self, observation):
        return [1200 * (observation[2] - observation[0]) - 350 * observation[1]]


class Tanks(CompiledEnv):
    """Control the level of the second of two coupled tanks, with a pump that has a first-order lag.

    Observation: both levels and the setpoint (cm). Action: the pump's flow (L/min).

    :param leak: The maximum unobserved flow into or out of the second tank, which is constant within an episode
    :param integral: Whether the observation includes the integral of the error
    """

    action_space = create_box([0], [12])
    episode_length, is_linear_solvable = 120, True

    def __init__(self, leak: float = 0.0, integral: bool = False):
        super().__init__()
        self.leak, self.observation_size = leak, 4 if integral else 3
        self.observation_space = create_box(
            [0, 0, 10, -3000][: self.observation_size], [100, 100, 30, 3000][: self.observation_size]
        )

    def build_state(self, first_level, second_level, target, error_sum, pump_flow, leak_flow, rng):
        """Return the state vector. Its first ``observation_size`` elements are the noisy observation."""
        noisy_first = min(max(first_level + rng.normal(0, 0.2), 0), 100)
        noisy_second = min(max(second_level + rng.normal(0, 0.2), 0), 100)
        error_sum = min(max(error_sum + 5 * (target - noisy_second), -3000), 3000)
        return np.array([noisy_first, noisy_second, target, error_sum, first_level, second_level, pump_flow, leak_flow])

    def start(self, rng):
        second_level, target, leak_flow = rng.uniform(10, 30), rng.uniform(10, 30), self.leak * rng.uniform(-1, 1)
        return self.build_state(2 * second_level, second_level, target, 0.0, math.sqrt(second_level), leak_flow, rng)

    def transition(self, state, action, rng):
        _, _, target, error_sum, first_level, second_level, pump_flow, leak_flow = state
        flow_change = action[0] - pump_flow
        pump_flow += (1 - math.exp(-5 / 8)) * flow_change
        coupling_flow = math.copysign(math.sqrt(abs(first_level - second_level)), first_level - second_level)
        first_level = min(max(first_level + 5 / 9 * (pump_flow - coupling_flow), 0), 100)
        second_level = min(max(second_level + 5 / 9 * (coupling_flow - math.sqrt(second_level) + leak_flow), 0), 100)
        reward = -abs(target - second_level) - 0.02 * flow_change**2
        return self.build_state(first_level, second_level, target, error_sum, pump_flow, leak_flow, rng), reward, False

    def observe(self, state, rng):
        return state[: self.observation_size]

    def compute_reference_action(self, observation):
        return [
            math.sqrt(observation[2])
            + 1.5 * (observation[2] - observation[1])
            + 0.3 * (2 * observation[2] - observation[0])
        ]


class Fishery(CompiledEnv):
    """Harvest a depleted fish stock. Action: catch (tonnes), which gives immediate reward but reduces growth."""

    observation_space, action_space = create_box([0], [15_000]), create_box([0], [2000])
    episode_length, is_linear_solvable = 60, True

    def start(self, rng):
        return np.array([rng.uniform(1000, 4000)])

    def transition(self, state, action, rng):
        catch = min(action[0], state[0])
        stock = state[0] - catch
        stock += 0.3 * stock * (1 - stock / 10_000) * rng.uniform(0.5, 1.5) + 20
        return np.array([stock]), 1500 * catch, False

    def compute_reference_action(self, observation):
        return [observation[0] - 5000]


class Maglev(CompiledEnv):
    """Levitate a ball, an unstable system. Observation: gap (mm), speed (mm/s) and target gap. Action: current (A)."""

    observation_space, action_space = Box(-np.inf, np.inf, (3,)), create_box([0], [2])
    episode_length, is_linear_solvable = 200, True

    def start(self, rng):
        return np.array([rng.uniform(8, 12), 0.0, rng.uniform(8, 12)])

    def transition(self, state, action, rng):
        gap, speed, target = state
        speed += 0.003 * 9810 * (1 - (10 * action[0] / gap) ** 2)
        gap += 0.003 * speed
        return np.array([gap, speed, target]), 1 - abs(gap - target) / 10, not 4 < gap < 18

    def compute_reference_action(self, observation):
        return [observation[0] / 10 + 0.15 * (observation[0] - observation[2]) + 0.004 * observation[1]]


class Stock(CompiledEnv):
    """Order 0 to 4 pallets of ten with a two-day lead time. Observation: inventory, pending orders, mean demand."""

    observation_space, action_space = Box(0, np.inf, (4,)), Discrete(5)
    episode_length, is_linear_solvable = 60, True

    def start(self, rng):
        return np.array([rng.uniform(0, 40), 0.0, 0.0, rng.uniform(5, 30)])

    def transition(self, state, action, rng):
        inventory, next_delivery, second_delivery, demand = state
        sold = min(inventory, rng.poisson(demand))
        profit = 9 * sold - 50 * action - 0.2 * (inventory - sold)
        return (
            np.array([min(inventory - sold + next_delivery, 200), second_delivery, 10.0 * action, demand]),
            profit,
            False,
        )

    def compute_reference_action(self, observation):
        return min(max(round((4.4 * observation[3] - sum(observation[:3])) / 10), 0), 4)


class Dock(CompiledEnv):
    """Steer a boat to within 3 m of a berth. Action: velocity (m/s). The reward is 1 on arrival, and 0 otherwise."""

    observation_space, action_space = create_box([-20, -20], [20, 20]), create_box([-2, -2], [2, 2])
    episode_length, is_linear_solvable = 100, True

    def start(self, rng):
        bearing, distance = rng.uniform(0, 2 * math.pi), rng.uniform(8, 18)
        return np.array([distance * math.cos(bearing), distance * math.sin(bearing)])

    def transition(self, state, action, rng):
        east, north = min(max(state[0] + action[0], -20), 20), min(max(state[1] + action[1], -20), 20)
        docked = math.hypot(east, north) < 3
        return np.array([east, north]), 1.0 * docked, docked

    def compute_reference_action(self, observation):
        return -observation


TASKS = [Aim, Battery, Cart, Tanks, Fishery, Maglev, Stock, Dock]
