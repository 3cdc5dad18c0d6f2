"""As a script, this exercises the stock code paths, and prints each kernel that they need and a wheel lacks."""

import itertools
import warnings
from unittest.mock import patch

import gymnasium as gym
import torch as th
from gymnasium import spaces
from numba.core.dispatcher import Dispatcher

from helpers.models import (
    VARIANTS,
    RandomObservationEnv,
    build_model,
    build_variant,
    make_box,
    make_dummy_vec_env,
    make_image_space,
)
from sb3_pg import DPG, NPG, REINFORCE, ActorCritic
from sb3_pg.envs import CompiledEnv, History, from_toy_text
from sb3_pg.jit.caching.targets import get_native_target
from sb3_pg.jit.kernel_table import KernelSpec
from sb3_pg.precompile import manifest

OBSERVATION_SPACES = [
    make_box(2, dtype="float64"),
    make_image_space(1, 4, 4),
    spaces.Discrete(4),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(2),
    spaces.Dict(a=make_box(2), b=spaces.Discrete(3)),
]
ACTION_SPACES = [spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]
ACTION_SPACES += [spaces.Tuple([spaces.Discrete(2), make_box(1)])]
FEATURES = ["tiles", "rff", "rbf", "fourier", "polynomial", lambda x: x**2]


class UncheckedEnv(RandomObservationEnv):
    """Accepts an action of any space, including a mixed one."""

    def step(self, action):
        self.time += 1
        return self.observation_space.sample(), self.np_random.normal(), False, self.time == 7, {}


def record_requests(requests):
    """Return a context that adds the entry name of each outermost call of ``Dispatcher.compile`` to ``requests``."""
    original_compile, depth = Dispatcher.compile, 0

    def compile_and_record(dispatcher, signature):
        nonlocal depth
        if not depth and hasattr(dispatcher._cache, "locate_entry"):
            entry_name = dispatcher._cache.locate_entry(signature, get_native_target())[0]
            requests[entry_name] = f"{dispatcher.py_func.__qualname__}{signature}"
        depth += 1
        try:
            return original_compile(dispatcher, signature)
        finally:
            depth -= 1

    return patch.object(Dispatcher, "compile", compile_and_record)


def train_and_predict(model):
    model.learn(60)
    for deterministic in (False, True):
        model.predict(model.env.reset(), deterministic=deterministic)
    model.collector.collect_metrics()
    if model.rollout_buffer is not None:
        model.rollout_buffer.compute_returns_and_advantage(th.zeros(model.n_envs), [False] * model.n_envs)


def run_stock_paths():
    for variant, dtype in itertools.product(VARIANTS, ["float32", "float64"]):
        policy_kwargs = {**VARIANTS[variant][1].get("policy_kwargs", {}), "dtype": dtype}
        train_and_predict(build_variant(variant, policy_kwargs=policy_kwargs))
    for algorithm in (REINFORCE, ActorCritic, DPG, NPG):
        for space, policy in itertools.product(OBSERVATION_SPACES, ["LinearPolicy", "MultiInputPolicy"]):
            policy = policy if policy == "LinearPolicy" or isinstance(space, spaces.Dict) else "MlpPolicy"
            train_and_predict(build_model(algorithm, RandomObservationEnv(space), policy))
        for space in ACTION_SPACES * (algorithm is not DPG):
            train_and_predict(build_model(algorithm, UncheckedEnv(action_space=space), ent_coef=0.01))
        changes = dict(gamma=0.5, learning_rate="lin_0.01", max_grad_norm=1.0)
        vec_env = make_dummy_vec_env(3, observation_space=make_box(2, 5), action_space=make_box(4))
        train_and_predict(build_model(algorithm, vec_env, policy_kwargs=dict(net_arch=[33, 7, 4]), **changes))
        for features in FEATURES:
            train_and_predict(build_model(algorithm, None, "LinearPolicy", dict(features=features)))
    envs = [gym.make(env_id) for env_id in gym.registry if env_id.startswith("sb3_pg/")]
    envs = [env for env in envs if isinstance(env.unwrapped, CompiledEnv)]
    envs += [from_toy_text(env_id) for env_id in ("FrozenLake-v1", "Taxi-v4", "CliffWalking-v1")]
    for env in [*envs, History(gym.make("sb3_pg/Pendulum-v1", g=9), frames=2)]:
        train_and_predict(build_model(ActorCritic, env))


def list_manifest_entries():
    """Return the names of the entries that the manifest's tasks write. No kernel of a stock class is compiled."""
    requests = {}

    class RecordingSpec(KernelSpec):
        def compile(self):
            requests[self.get_entry_name()] = self

    with record_requests(requests), patch.object(manifest, "KernelSpec", RecordingSpec):
        for task in manifest.list_tasks():
            task()
    return requests


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    manifest_entries, stock_requests = list_manifest_entries(), {}
    with record_requests(stock_requests):
        run_stock_paths()
    print(len(stock_requests))
    print(*(description for name, description in stock_requests.items() if name not in manifest_entries), sep="\n")
