"""Models are built and trained in threads safely, and a seed gives the same run there."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from helpers.models import (
    VARIANTS,
    CallAtTimestep,
    RandomObservationEnv,
    assert_same_run,
    build_model,
    build_variant,
    make_box,
    make_dummy_vec_env,
    save_and_load,
)
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from threadpoolctl import ThreadpoolController

from sb3_pg import DPG, ActorCritic, blas_threads
from sb3_pg.loop.action_noise import NoiseSampler, vectorize_noise

FIRST_USE_IN_THREADS = """
import gc, sys, threading
from concurrent.futures import ThreadPoolExecutor
from sb3_pg import ActorCritic

sys.setswitchinterval(1e-5)
barrier = threading.Barrier(4)

def train(_):
    barrier.wait()
    model = ActorCritic("LinearPolicy", "sb3_pg/CartPole-v1", seed=0).learn(500)
    gc.collect()
    return model.learn(500).policy.parameters_to_vector().tobytes()

with ThreadPoolExecutor(4) as pool:
    assert len(set(pool.map(train, range(4)))) == 1
"""


class CustomNoise(NormalActionNoise):
    def __call__(self):
        return np.random.laplace(self._mu, self._sigma) + np.random.normal()


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_threads_can_load_kernels_at_the_same_time():
    result = subprocess.run([sys.executable, "-c", FIRST_USE_IN_THREADS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_seed_gives_the_same_run_in_a_thread(frequent_thread_switches):
    def train_variant(variant):
        model = build_variant(variant).learn(60)
        save_and_load(model)
        return model

    with ThreadPoolExecutor(4) as pool:
        threaded_models = list(pool.map(train_variant, VARIANTS))
    for variant, model in zip(VARIANTS, threaded_models, strict=True):
        assert_same_run(model, train_variant(variant))


@pytest.mark.parametrize("noise_class", [NormalActionNoise, OrnsteinUhlenbeckActionNoise, CustomNoise])
def test_action_noise_leaves_the_global_gaussian_stream_unchanged(noise_class):
    model = build_model(
        DPG,
        RandomObservationEnv(action_space=make_box(1)),
        "LinearPolicy",
        action_noise=noise_class(np.zeros(1), np.ones(1)),
    )
    np.random.seed(0)
    samples = []
    model.learn(9, lambda *_: samples.append(np.random.normal()) is None)
    np.testing.assert_array_equal(samples, np.random.RandomState(0).normal(size=9))


@pytest.mark.parametrize("noise_class", [NormalActionNoise, OrnsteinUhlenbeckActionNoise])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_builtin_noise_matches_sb3(noise_class, n_envs, monkeypatch):
    create_noise = partial(noise_class, np.array([0.3, -1.0]), np.array([0.5, 2.0]))
    output, reference = np.zeros((n_envs, 2)), vectorize_noise(create_noise(), n_envs, 2)
    noise = vectorize_noise(create_noise(), n_envs, 2)
    sampler = NoiseSampler(noise, np.random.default_rng(0), np.zeros(n_envs, bool), np.ones(2), output)
    monkeypatch.setattr(np.random, "normal", np.random.RandomState(np.random.PCG64(0)).normal)
    for _ in range(5):
        sampler.write_noise()
        np.testing.assert_allclose(output, reference().reshape(n_envs, 2), rtol=1e-6)


def test_blas_limit_lasts_until_the_last_thread_finishes():
    controller, thread_counts = ThreadpoolController().select(internal_api="openblas"), []
    second_started, first_finished = threading.Event(), threading.Event()

    def get_thread_counts():
        return {library["num_threads"] for library in controller.info()}

    def wait_for_first(model):
        second_started.set()
        assert first_finished.wait(60)
        thread_counts.append(get_thread_counts())

    def start_second(model):
        futures.append(
            pool.submit(build_model(ActorCritic, make_dummy_vec_env()).learn, 2, CallAtTimestep(1, wait_for_first))
        )
        assert second_started.wait(60)

    with controller.limit(limits=2), ThreadPoolExecutor(1) as pool:
        futures = []
        build_model(ActorCritic).learn(2, CallAtTimestep(1, start_second))
        first_finished.set()
        futures[0].result()
        assert thread_counts == [{1}] and get_thread_counts() == {2}


def test_mkl_and_accelerate_are_limited(monkeypatch):
    mkl = Mock(user_api="blas", internal_api="mkl", prefix="libmkl_rt", filepath="libmkl_rt.so")
    mkl.info.return_value = dict(user_api="blas", internal_api="mkl", filepath=mkl.filepath, num_threads=8)
    accelerate = Mock(**{"BLASGetThreading.return_value": 0})
    monkeypatch.setattr(blas_threads, "ThreadpoolController", lambda: ThreadpoolController._from_controllers([mkl]))
    monkeypatch.setattr(blas_threads, "_get_controllers", blas_threads._get_controllers.__wrapped__)
    monkeypatch.setattr(blas_threads, "_load_accelerate", lambda: accelerate)
    with blas_threads.limit_blas_threads():
        mkl.set_num_threads.assert_called_once_with(1)
        accelerate.BLASSetThreading.assert_called_once_with(1)
    mkl.set_num_threads.assert_called_with(8)
    accelerate.BLASSetThreading.assert_called_with(0)
