"""One measurement of ``startup.py``, in a new process: ``python first_run.py FUNCTION ARGUMENTS...`` prints JSON."""

import functools
import json
import sys
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3
from stable_baselines3.common.vec_env import DummyVecEnv

sys.path.append(str(Path(__file__).parents[1]))
from common import TARGET_RETURNS, Evaluator, create_learning_workload, limit_to_one_thread, measure_seconds

FIRST_RUN_STEPS = 2200
#: The timesteps between evaluations, which is one rollout of PPO, and the training seconds after which a run stops.
EVALUATION_INTERVAL, TIMEOUT = 2048, 60.0
MEMORY_STEPS, TIMED_STEPS = 100_000_000, 4096


def create_model(algorithm, policy: str, env, seed: int = 0, **kwargs):
    """Build a model. ``policy`` is ``"MlpPolicy"``, ``"LinearPolicy"``, or the features of a linear policy."""
    import sb3_pg

    if not policy.endswith("Policy"):
        policy, kwargs["policy_kwargs"] = "LinearPolicy", {"features": policy}
    algorithm_class = getattr(sb3_pg, algorithm) if isinstance(algorithm, str) else algorithm
    return algorithm_class(policy, env, seed=seed, **kwargs)


def create_user_env():
    from sb3_pg.envs import CompiledEnv

    class SpringEnv(CompiledEnv):
        observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Box(-30, 30, (1,))

        def start(self, rng):
            return np.array([rng.uniform(-2, 2), 0.0])

        def transition(self, state, action, rng):
            speed = state[1] + 0.05 * (action[0] - 4 * state[0]) + rng.normal(0, 0.01)
            return np.array([state[0] + 0.05 * speed, speed]), -abs(state[0]), False

    return gym.wrappers.TimeLimit(SpringEnv(), 100)


def create_user_algorithm():
    from sb3_pg.algorithms import PolicyGradient
    from sb3_pg.rules import Learner, Rule, learner

    class OneStepRule(Rule):
        critic: Learner = learner("critic")

        def learn(self, config, transition):
            delta = transition.reward + config.gamma * transition.next_value - transition.value
            self.critic.ascend(config.critic_learning_rate, transition.value_gradient, delta)
            self.actor.ascend(config.learning_rate, transition.score, delta)

    return type("OneStep", (PolicyGradient,), {"rule_class": OneStepRule})


def time_first_run(algorithm: str, policy: str, env: str) -> float:
    """Return the seconds from before ``import sb3_pg`` until after ``learn`` and ``predict``."""
    start_time = time.perf_counter()
    model = create_model(
        create_user_algorithm() if algorithm == "user" else algorithm,
        policy,
        create_user_env() if env == "user" else env,
    )
    model.learn(FIRST_RUN_STEPS).predict(model.env.reset())
    return time.perf_counter() - start_time


def time_solution(algorithm: str, env_id: str, seed: str, launch_time: str) -> dict:
    """Return the seconds from the launch of this process to a solved task, without the evaluations."""
    if algorithm == "PPO":
        model = stable_baselines3.PPO("MlpPolicy", env_id, seed=int(seed))
    else:
        model = create_model(algorithm, "MlpPolicy", env_id, int(seed))
    seconds, is_solved = time.time() - float(launch_time), False
    evaluator = Evaluator(lambda: gym.make(env_id))
    while not is_solved and seconds < TIMEOUT:
        start_time = time.perf_counter()
        model.learn(EVALUATION_INTERVAL, reset_num_timesteps=False)
        seconds += time.perf_counter() - start_time
        is_solved = evaluator.check_target(model, TARGET_RETURNS[env_id])["solved"]
    return {"seconds": seconds, "solved": bool(is_solved)}


def serve_step_times(cache: str) -> None:
    """For each case on the standard input, print the seconds of ``TIMED_STEPS`` further steps of its model.

    :param cache: A directory that holds native kernels only, or an empty string for the installed kernels.
    """
    from sb3_pg.jit.caching import storage

    if cache:
        storage.isolate_cache(Path(cache))
    limit_to_one_thread()
    get_workload = functools.cache(lambda line: create_learning_workload(create_model(*line.split()), TIMED_STEPS))
    for line in sys.stdin:
        print(measure_seconds(*get_workload(line)), flush=True)


def measure_memory_growth(wrapper: str) -> float:
    """Return the growth of the resident size in megabytes. A ``Monitor`` stores three numbers per episode."""
    import psutil

    env = gym.make("sb3_pg:sb3_pg/Pendulum-v1")
    model = create_model("DPG", "tiles", env if wrapper == "Monitor" else DummyVecEnv([lambda: env]))
    resident_sizes = []
    for _ in range(100):
        model.learn(MEMORY_STEPS // 100, reset_num_timesteps=False)
        resident_sizes.append(psutil.Process().memory_info().rss / 1e6)
    return max(resident_sizes) - resident_sizes[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
