"""Tuple and Dict action spaces, and environments that validate their actions."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from helpers.models import is_valid_action

#: A Box precedes the discrete parts, so the order of the space differs from that of the actor's outputs.
TUPLE_SPACE = spaces.Tuple([spaces.Box(-2, 3, (2,)), spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])
DICT_SPACE = spaces.Dict(
    [
        ("valve", spaces.Box(10, 20, (), np.float64)),
        ("gears", spaces.MultiDiscrete([[2, 3]], start=[[1, -4]], dtype=np.int8)),
        ("crates", spaces.Box(0, 9, (2, 1), np.int32)),
        ("mode", spaces.Discrete(2)),
    ]
)
MIXED_SPACES = {
    "tuple": TUPLE_SPACE,
    "dict": DICT_SPACE,
    "only-discrete": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=5)]),
    "only-box": spaces.Dict(left=spaces.Box(0, 1, (1,)), right=spaces.Box(-np.inf, np.inf, (2,))),
}
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (6, 3)).astype(np.float32)


def randomize_actor(model):
    with th.no_grad():
        for parameter in model.policy.actor.parameters():
            parameter.normal_(0, 0.4)
    return model


def list_keys(space):
    return list(space.keys()) if isinstance(space, spaces.Dict) else list(range(len(space)))


def flatten_action(space, action):
    return np.concatenate([np.ravel(action[key]) for key in list_keys(space)], dtype=np.float64)


def flatten_actions(space, actions):
    return np.array([flatten_action(space, action) for action in actions])


def assert_valid_action(space, action):
    """Assert that ``action`` is in ``space``, with the types, shapes and dtypes of one of its samples."""
    sample = deepcopy(space).sample()
    assert type(action) is type(sample) and len(action) == len(sample)
    for key in list_keys(space):
        actual, expected = action[key], sample[key]
        assert (type(actual), actual.shape, actual.dtype) == (type(expected), expected.shape, expected.dtype)
    assert space.contains(action)


class MixedActionEnv(gym.Env):
    """Emits random observations, validates and records each action, and rewards large actions."""

    def __init__(self, action_space=TUPLE_SPACE):
        self.observation_space, self.action_space = spaces.Box(-1, 1, (3,)), deepcopy(action_space)
        self.action_history = []

    def sample_observation(self):
        self.observation = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.sample_observation(), {}

    def step(self, action):
        parts = [(np.asarray(action[key]), self.action_space[key]) for key in list_keys(self.action_space)]
        assert len(action) == len(parts) and all(is_valid_action(*part) for part in parts)
        self.action_history.append(flatten_action(self.action_space, action))
        self.time += 1
        reward = float(np.tanh(self.action_history[-1].mean()))
        return self.sample_observation(), reward, False, self.time == 7, {}


def compute_mask(observation):
    """Return a mask for ``TUPLE_SPACE``. It excludes one value of the Discrete part, and 0 for the first bit."""
    return np.array([observation[0] > 0, observation[0] <= 0, True, False, True, True, True])


class MaskedMixedActionEnv(MixedActionEnv):
    """Raises ``AssertionError`` for an action that ``compute_mask`` excludes."""

    def action_masks(self):
        return compute_mask(self.observation)

    def step(self, action):
        assert action[1] != (0 if self.observation[0] > 0 else -1) and action[2][0] == 1
        return super().step(action)


class SwitchAndDial(gym.Env):
    """A contextual task. The best action is (x > 0, 5 + 3 x), with a return of 20. A constant action scores below 8."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 10, (1,))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.x = 0, self.np_random.uniform(-1, 1)
        return np.float32([self.x]), {}

    def step(self, action):
        switch, (dial,) = action
        reward = float(switch == (self.x > 0)) - ((dial - 5 - 3 * self.x) / 3) ** 2
        self.time, self.x = self.time + 1, self.np_random.uniform(-1, 1)
        return np.float32([self.x]), float(reward), False, self.time == 20, {}
