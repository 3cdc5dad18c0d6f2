"""Run RLtools on Gymnasium for time_to_target_rltools.py. Arguments: ALGORITHM ENV_ID TIME_LIMIT SEED."""

import itertools
import sys
import time
from importlib.metadata import version
from typing import Any

import gymnasium as gym
import numpy as np
import rltools
from common import TARGET_RETURNS, Evaluator, FunctionModel, Row
from protocol import generate_eval_timesteps, report_row

#: More timesteps than any time limit allows. It also sets the replay buffer's size. Other values are defaults.
TOTAL_TIMESTEPS = 1_000_000
HYPERPARAMS = {
    "sac": {"STEP_LIMIT": TOTAL_TIMESTEPS},
    "td3": {"STEP_LIMIT": TOTAL_TIMESTEPS},
    "ppo": {"TOTAL_STEP_LIMIT": TOTAL_TIMESTEPS},
}
#: The timesteps in one call of ``step``. PPO takes 64 steps in each of 64 environments.
STRIDES = {"sac": 1, "td3": 1, "ppo": 64 * 64}


class GymnasiumLearner:
    """A newly initialized RLtools learner with seeded environments."""

    def __init__(self, algo: str, env_id: str, seed: int):
        self.env_id, self.env_seeds = env_id, itertools.count(1000 * seed)
        self.action_limit = gym.make(env_id).action_space.high
        name = f"{algo}_{env_id.replace('-', '_')}"
        build_module = getattr(rltools, algo.upper())
        module = build_module(self.make_env, interface_name=name, enable_evaluation=False, **HYPERPARAMS[algo])
        self.state: Any = module.State(seed)

    def make_env(self) -> gym.Env:
        env = gym.make(self.env_id, disable_env_checker=True)
        env.reset(seed=next(self.env_seeds))
        # RLtools requires actions in [-1, 1].
        return env if (self.action_limit == 1).all() else gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))

    def compute_actions(self, observations: np.ndarray) -> np.ndarray:
        return self.action_limit * np.array(
            [self.state.action(observation) for observation in observations.astype(np.float32)]
        )


def train_to_target(algo: str, env_id: str, time_limit: float, seed: int) -> Row:
    """Train until the policy reaches the target return, or for ``time_limit`` seconds of CPU time."""
    learner, stride, target = GymnasiumLearner(algo, env_id, seed), STRIDES[algo], TARGET_RETURNS[env_id]
    evaluator, model = (
        Evaluator(lambda: gym.make(env_id, disable_env_checker=True)),
        FunctionModel(learner.compute_actions),
    )
    steps, seconds = 0, 0.0
    for checkpoint in generate_eval_timesteps(stride, TOTAL_TIMESTEPS):
        start_time, wall_deadline = time.process_time(), time.perf_counter() + time_limit - seconds
        # The CPU clock is slow to read, and cannot reach the limit before the wall clock does.
        while steps < checkpoint and (
            time.perf_counter() < wall_deadline or time.process_time() - start_time < time_limit - seconds
        ):
            learner.state.step()
            steps += stride
        seconds += time.process_time() - start_time
        outcome = evaluator.check_target(model, target)
        if outcome["solved"] or seconds >= time_limit:
            break
    return {"seed": seed, "steps": steps, "cpu_seconds": seconds, **outcome}


def main() -> None:
    algo, env_id, time_limit, seed = sys.argv[1:]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("rltools", "mkl", "gymnasium", "mujoco"))
    report_row(train_to_target(algo, env_id, float(time_limit), int(seed)) | {"libraries": libraries})


if __name__ == "__main__":
    main()
