"""A policy on a GPU learns, saves and exports as it does on the CPU. These tests skip without one."""

import runpy
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from helpers.models import (
    BinaryCueEnv,
    CallAtTimestep,
    RandomObservationEnv,
    assert_same_policy,
    assert_same_run,
    build_model,
    build_variant,
    get_weights,
    make_dummy_vec_env,
    make_image_space,
    parametrize_algorithms,
    parametrize_variants,
    save_and_load,
)
from policies.test_policies import OBSERVATIONS, SequenceExtractor, assert_learns_and_reloads, predict_actions
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic, CnnPolicy
from sb3_pg.analysis import export_policy, gradient_report, linear_gains, plot_policy, warm_start

from .test_back_ends import assert_same_weight_change

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
DEVICES = ("cpu", "cuda")


@parametrize_variants
@pytest.mark.parametrize("n_envs", [1, 3])
def test_gpu_training_matches_cpu(variant, n_envs):
    cpu, gpu = (build_variant(variant, make_dummy_vec_env(n_envs), device=device) for device in DEVICES)
    initial_weights = get_weights(cpu.policy)
    assert_same_weight_change(cpu.learn(30 * n_envs), gpu.learn(30 * n_envs), initial_weights)
    assert gpu.policy.device.type == "cuda"


@parametrize_variants
def test_saved_model_loads_on_other_device(variant):
    cpu, gpu = (build_variant(variant, device=device).learn(30) for device in DEVICES)
    np.testing.assert_allclose(predict_actions(save_and_load(gpu, device="cpu")), predict_actions(gpu), atol=1e-4)
    assert gpu.policy.predict_values(gpu.policy.obs_to_tensor(OBSERVATIONS)[0]).device.type == "cuda"
    for model, device in ((cpu, "cuda"), (gpu, "cpu")):
        assert save_and_load(model, RandomObservationEnv(), device=device).learn(30).policy.device.type == device


@pytest.mark.parametrize("variant", ["reinforce", "ac", "ac-optimizer", "dpg-gradient", "npg-network"])
def test_gpu_training_resumes_exactly(variant):
    model = build_variant(variant, device="cuda").learn(30)
    resumed = save_and_load(model, deepcopy(model.env), device="cuda", force_reset=False)
    assert_same_run(*(run.learn(30, reset_num_timesteps=False) for run in (model, resumed)))


@parametrize_algorithms
def test_recurrent_extractor_trains_with_torch_optimizer(algorithm):
    policy_kwargs = dict(features_extractor_class=SequenceExtractor, optimizer_class=th.optim.Adagrad)
    assert_learns_and_reloads(build_model(algorithm, policy_kwargs=policy_kwargs, device="cuda"))


@parametrize_algorithms
def test_cnn_learns_from_pixels(algorithm):
    cues = np.zeros((2, 36, 36, 1), np.uint8)
    cues[0, :18] = cues[1, 18:] = 255
    env = BinaryCueEnv(make_image_space(36, 36, 1), cues, continuous=algorithm is DPG)
    policy_kwargs = dict(net_arch=[], features_extractor_kwargs=dict(features_dim=32))
    algorithm_kwargs = {NPG: dict(n_steps=24), REINFORCE: dict(n_episodes=4)}.get(algorithm, {})
    model = build_model(algorithm, env, "CnnPolicy", policy_kwargs, device="cuda", **algorithm_kwargs)
    assert env.compute_mean_reward(model) < 0.7
    assert any(env.compute_mean_reward(model.learn(96, reset_num_timesteps=False)) > 0.9 for _ in range(40))


def test_auto_device_selects_gpu_for_large_policy(tmp_path):
    model = ActorCritic("CnnPolicy", RandomObservationEnv(make_image_space(84, 84, 3))).learn(5)
    model.policy.save(tmp_path / "policy")
    for policy in (model.policy, save_and_load(model).policy, CnnPolicy.load(tmp_path / "policy")):
        assert policy.device.type == "cuda"
        assert_same_policy(policy, model.policy)


@pytest.mark.parametrize("variant", ["reinforce", "ac", "dpg-replay", "npg-network"])
def test_weights_set_by_callback_are_used_in_training(variant):
    def halve_weights(model):
        model.policy.load_from_vector(model.policy.parameters_to_vector() / 2)

    def halve_weights_in_place(model):
        for parameter in model.policy.parameters():
            parameter.data /= 2

    for modify_weights in (halve_weights, halve_weights_in_place):
        cpu, gpu = (
            build_variant(variant, device=device).learn(40, CallAtTimestep(15, modify_weights)) for device in DEVICES
        )
        np.testing.assert_allclose(get_weights(gpu.policy), get_weights(cpu.policy), atol=2e-3)


@parametrize_algorithms
def test_compiled_env_training_matches_cpu(algorithm):
    def train_on_device(device):
        env = make_vec_env("sb3_pg/LQR-v0", 2, seed=0)
        return get_weights(build_model(algorithm, env, "LinearPolicy", device=device).learn(120).policy)

    np.testing.assert_allclose(train_on_device("cuda"), train_on_device("cpu"), atol=2e-3)


@pytest.mark.parametrize("variant", ["ac", "ac-tiles", "npg-lstsq", "dpg-replay"])
def test_numpy_export_matches_predict(variant, tmp_path):
    model = build_variant(variant, device="cuda").learn(30)
    act = runpy.run_path(str(export_policy(model, tmp_path / "policy.py")))["act"]
    np.testing.assert_allclose([act(observation) for observation in OBSERVATIONS], predict_actions(model), atol=1e-4)
    assert model.policy.device.type == "cuda"


def test_onnx_export_matches_predict(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = build_model(ActorCritic, device="cuda").learn(30)
    session = runtime.InferenceSession(export_policy(model, tmp_path / "policy.onnx"))
    actions = session.run(None, {session.get_inputs()[0].name: OBSERVATIONS})[0]
    np.testing.assert_allclose(actions, predict_actions(model), atol=1e-4)
    assert model.policy.device.type == "cuda"


def test_warm_start_reproduces_gains_and_plots(tmp_path):
    gains = np.array([[0.3, -0.5, -0.2]])
    model = warm_start(ActorCritic("LinearPolicy", "Pendulum-v1", device="cuda", seed=0), gains, n_steps=300)
    np.testing.assert_allclose(predict_actions(model), OBSERVATIONS @ gains.T, atol=1e-4)
    np.testing.assert_allclose(linear_gains(model).gains, gains, atol=1e-4)
    plot_policy(model, tmp_path / "policy.png")
    assert (tmp_path / "policy.png").stat().st_size


def test_gradient_report_matches_cpu():
    models = (build_model(REINFORCE, "sb3_pg/ShortCorridor-v0", "LinearPolicy", device=device) for device in DEVICES)
    (cpu,), (gpu,) = (gradient_report(model, [{}], n_samples=20, warmup=0) for model in models)
    np.testing.assert_allclose(gpu.exact, cpu.exact, rtol=1e-3)
    np.testing.assert_allclose(gpu.mean, cpu.mean, rtol=1e-3)
