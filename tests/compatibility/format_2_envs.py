"""The environments of the format 2 fixtures, and their state in mid-episode. The recorded results depend on them."""

import json

import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_pg.envs import CompiledEnv, History

from .deterministic_env import DeterministicEnv

CONSTANT_VALUE, OFFSET = 10.0, 101325.0
#: The step at which column 0 is an outlier: before that column has a range, and after.
OUTLIER_STEPS = {"early-outlier": 1, "outlier": 12}
UNBOUNDED_KINDS = ("constant", "offset", *OUTLIER_STEPS)


class ExtendedDeterministicEnv(DeterministicEnv):
    """``DeterministicEnv`` with further kinds of observation. All of those have ``Box`` actions."""

    def __init__(self, kind, total_steps=0):
        super().__init__(kind if kind in ("table", "masked") else "box", total_steps)
        self.observation_kind = kind
        if kind == "dict":
            self.observation_space = spaces.Dict(mode=spaces.Discrete(4), position=self.observation_space)
        elif kind in UNBOUNDED_KINDS:
            self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64 if kind == "offset" else np.float32)

    def get_observation(self):
        observation = super().get_observation()
        if self.observation_kind == "dict":
            return dict(mode=self.total_steps % 4, position=observation)
        if self.observation_kind == "offset":  # Release 0.2.0 treats the variation of column 0 as rounding.
            return np.array([OFFSET, OFFSET, 0]) + np.array([0.3, 50, 1]) * observation
        if self.observation_kind == "constant":
            observation[0] = CONSTANT_VALUE
        if self.total_steps == OUTLIER_STEPS.get(self.observation_kind):
            observation[0] = 1e9
        return observation


class CompiledSpring(CompiledEnv):
    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-3, 3, (1,))

    def start(self, rng):
        return np.array([rng.uniform(-2, 2), 0.0])

    def transition(self, state, action, rng):
        velocity = state[1] + 0.1 * (action[0] - 4 * state[0]) + rng.uniform(-0.1, 0.1)
        return np.array([state[0] + 0.1 * velocity, velocity]), -abs(state[0]), False


def make_vec_env(kind, start_steps):
    """Create a ``VecEnv`` with one environment for each of ``start_steps``, which a compiled environment ignores."""

    def make_env(total_steps):
        if kind == "compiled":
            return Monitor(TimeLimit(CompiledSpring(), 7))
        env = ExtendedDeterministicEnv(kind, int(total_steps))
        return Monitor(History(env, frames=2, traces=[0.5, 0.9], actions=True) if kind == "history" else env)

    vec_env = DummyVecEnv([lambda total_steps=total_steps: make_env(total_steps) for total_steps in start_steps])
    return VecFrameStack(vec_env, 3) if kind == "frame-stack" else vec_env


def restore_vec_env(kind, env_state):
    """Create a ``VecEnv`` in the recorded ``env_state``. Replaying the current episodes fills the wrappers."""
    vec_env = make_vec_env(kind, env_state.get("start_ticks", [0]))
    vec_env.reset()
    if kind == "compiled":
        (env,) = vec_env.envs
        for _ in range(env_state["elapsed_steps"]):
            env.step(np.zeros(1, np.float32))
        env.unwrapped.state = env_state["state"].copy()
        env.unwrapped.np_random.bit_generator.state = json.loads(str(env_state["rng"]))
    elif kind == "frame-stack":
        for _ in range(env_state["elapsed_steps"].item()):
            vec_env.step(env_state["last_actions"])
    else:
        for env, step_count, action in zip(
            vec_env.envs, env_state["elapsed_steps"], env_state["last_actions"], strict=True
        ):
            for _ in range(step_count):
                env.step(action)
    return vec_env
