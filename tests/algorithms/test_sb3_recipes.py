"""The examples of SB3's documentation on export, custom policies and callbacks, applied to each algorithm."""

import io
import pickle
import re
import runpy
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation
from helpers.models import (
    REPLAY_KWARGS,
    RandomObservationEnv,
    assert_same_policy,
    build_model,
    get_weights,
    make_box,
    make_dummy_vec_env,
    make_image_space,
    parametrize_algorithms,
    parametrize_stochastic_algorithms,
)
from stable_baselines3 import DDPG, PPO
from stable_baselines3.common import callbacks
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_pg import DPG, NPG, ActorCritic, MlpPolicy
from sb3_pg.analysis import export_policy, linear_gains

#: torch's exporters warn about tracing and about their own deprecated internals.
ignore_exporter_warnings = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

#: Far from mean 0 and variance 1, so that omitting the normalizer changes the result.
OBSERVATION_SPACE = make_box(3, low=20, high=60)
OBSERVATIONS = np.random.default_rng(0).uniform(20, 60, (40, 3)).astype(np.float32)
TENSORS = th.from_numpy(OBSERVATIONS)
LOW, HIGH = -2, 3  # The action bounds of RandomObservationEnv.


def build_trained_model(algorithm, env=None, **kwargs):
    """Build a model with observation statistics, and weights large enough that some actions reach their bounds."""
    model = build_model(algorithm, env or RandomObservationEnv(OBSERVATION_SPACE), **kwargs).learn(25)
    generator = th.Generator().manual_seed(0)
    for parameter in model.policy.actor.parameters():
        parameter.data.normal_(0, 0.6, generator=generator)
    return model


def assert_matches_predict(model, actions, observations=OBSERVATIONS):
    expected = model.predict(observations, deterministic=True)[0]
    assert np.ptp(expected, axis=0).any()
    np.testing.assert_allclose(actions, expected, atol=1e-4)


def unscale_actions(actions):
    assert actions.abs().max() <= 1
    return LOW + (actions.detach().numpy() + 1) / 2 * (HIGH - LOW)


class DeterministicWrapper(nn.Module):
    """Calls a policy or an actor with ``deterministic=True``, as in SB3's export example."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, observation):
        return self.module(observation, deterministic=True)


def run_torch_export(module):
    return th.export.export(module.eval(), (th.zeros_like(TENSORS),)).module()(TENSORS)


def run_onnx_export(module, dynamo=False):
    onnxruntime, file = pytest.importorskip("onnxruntime"), io.BytesIO()
    example = (th.zeros_like(TENSORS),)
    if dynamo:
        contents = th.onnx.export(module.eval(), example, input_names=["x"], verbose=False).model_proto
        file.write(contents.SerializeToString())
    else:
        th.onnx.export(module.eval(), example, file, input_names=["x"], opset_version=17, dynamo=False)
    outputs = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": OBSERVATIONS})
    return th.from_numpy(outputs[0]) if len(outputs) == 1 else tuple(map(th.from_numpy, outputs))


parametrize_exporters = pytest.mark.parametrize("export", [run_torch_export, run_onnx_export])


@parametrize_algorithms
@parametrize_exporters
@ignore_exporter_warnings
def test_exported_policy_matches_predict(algorithm, export, monkeypatch):
    if export is run_torch_export:  # torch.export cannot trace a distribution's argument validation.
        monkeypatch.setattr(th.distributions.Distribution, "_validate_args", False)
    model = build_trained_model(algorithm)
    outputs = export(DeterministicWrapper(model.policy))
    assert model.policy.squash_output == (algorithm is DPG)
    if algorithm is DPG:
        assert_matches_predict(model, model.policy.unscale_action(outputs.detach().numpy()))
    else:
        assert_matches_predict(model, outputs[0].detach().clamp(LOW, HIGH))
        th.testing.assert_close(outputs[1:], model.policy(TENSORS, deterministic=True)[1:])


@parametrize_algorithms
@parametrize_exporters
@ignore_exporter_warnings
def test_exported_actor_matches_predict(algorithm, export):
    model = build_trained_model(algorithm)
    assert_matches_predict(model, unscale_actions(export(DeterministicWrapper(model.actor))))


@parametrize_exporters
@ignore_exporter_warnings
def test_dpg_actor_exports_without_wrapper(export):
    model = build_trained_model(DPG)
    assert_matches_predict(model, unscale_actions(export(model.actor)))
    assert_matches_predict(model.learn(10), unscale_actions(model.actor(TENSORS)))


@ignore_exporter_warnings
def test_dynamo_onnx_export_matches_predict():
    pytest.importorskip("onnxscript")
    model = build_trained_model(DPG)
    assert_matches_predict(model, unscale_actions(run_onnx_export(DeterministicWrapper(model.actor), dynamo=True)))


@parametrize_stochastic_algorithms
@ignore_exporter_warnings
def test_exported_discrete_actions_match_predict(algorithm, monkeypatch):
    monkeypatch.setattr(th.distributions.Distribution, "_validate_args", False)
    model = build_trained_model(algorithm, RandomObservationEnv(OBSERVATION_SPACE, spaces.Discrete(4, start=2)))
    assert_matches_predict(model, run_torch_export(DeterministicWrapper(model.policy))[0])
    assert_matches_predict(model, run_torch_export(DeterministicWrapper(model.actor)))


@pytest.mark.parametrize("features", ["raw", "tiles", "fourier", "rbf", "rff", "polynomial"])
@pytest.mark.parametrize("scale_actions", [True, False])
@ignore_exporter_warnings
def test_actor_includes_features_and_action_scaling(features, scale_actions):
    model = build_trained_model(
        DPG, policy="LinearPolicy", policy_kwargs=dict(features=features, scale_actions=scale_actions)
    )
    assert model.actor is model.policy.actor
    assert_matches_predict(model, unscale_actions(model.actor(TENSORS)))
    assert_matches_predict(model, unscale_actions(run_torch_export(model.actor)))


def test_sb3_ddpg_follows_same_action_convention():
    model = DDPG(
        "MlpPolicy",
        RandomObservationEnv(OBSERVATION_SPACE),
        buffer_size=1,
        policy_kwargs=dict(net_arch=[]),
        seed=0,
        device="cpu",
    )
    model.actor.mu[0].weight.data /= 50
    assert model.policy.squash_output
    assert_matches_predict(model, unscale_actions(model.actor(TENSORS)))
    assert_matches_predict(model, unscale_actions(model.policy(TENSORS)))


def test_stochastic_actor_matches_predict_distribution():
    model = build_trained_model(NPG)
    repeated_observations = np.repeat(OBSERVATIONS[:1], 4000, axis=0)
    actual, expected = (
        unscale_actions(model.actor(th.from_numpy(repeated_observations))),
        model.predict(repeated_observations)[0],
    )
    np.testing.assert_allclose([actual.mean(0), actual.std(0)], [expected.mean(0), expected.std(0)], atol=0.2)


@ignore_exporter_warnings
def test_export_of_python_features_raises():
    model = build_trained_model(DPG, policy="LinearPolicy", policy_kwargs=dict(features=lambda x: np.sin(x)))
    assert_matches_predict(model, unscale_actions(model.actor(TENSORS)))
    with pytest.raises(ValueError, match="cannot be traced"):
        run_torch_export(model.actor)


def test_manual_numpy_export_matches_predict():
    """Follow the steps of docs/sb3.md in NumPy."""
    model = build_trained_model(NPG)
    state = {name: value.numpy() for name, value in model.get_parameters()["policy"].items()}
    normalizer = model.policy.normalizer
    x = np.clip((OBSERVATIONS - normalizer.mean.numpy()) / np.sqrt(normalizer.var.numpy()), -10, 10)
    x = x @ state["actor.0.weight"].T + state["actor.0.bias"]
    x = np.tanh((x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5))
    x = x @ state["actor.3.weight"].T + state["actor.3.bias"]
    assert_matches_predict(model, unscale_actions(th.from_numpy(x).clamp(-1, 1)))


@parametrize_algorithms
def test_subclass_file_exports_without_its_class(algorithm, tmp_path):
    class CustomAlgorithm(algorithm):
        def __init__(self, *args, label, **kwargs):
            super().__init__(*args, **kwargs)
            self.label = label

    model = build_trained_model(CustomAlgorithm, policy="LinearPolicy", label="custom")
    model.save(tmp_path / "custom")
    exported = runpy.run_path(str(export_policy(tmp_path / "custom.zip", tmp_path / "controller.py")))
    assert_matches_predict(model, exported["act"](OBSERVATIONS))
    gain_table = linear_gains(tmp_path / "custom")
    assert_matches_predict(model, np.clip(OBSERVATIONS @ gain_table.gains.T + gain_table.offsets, LOW, HIGH))


def test_actor_exposes_layers_of_its_network(capsys):
    model = build_trained_model(DPG, verbose=1)
    actor, network = model.actor, model.policy.actor_network
    assert "compiled actor" in capsys.readouterr().out
    assert list(actor) == list(network) and actor[0] is network[0] and len(actor) == len(network)
    assert [f"actor.{name}" for name in actor.state_dict()] == [n for n in model.policy.state_dict() if "actor" in n]
    for actor_copy in (deepcopy(actor), pickle.loads(pickle.dumps(actor)), deepcopy(model.policy).actor):
        assert_matches_predict(model, unscale_actions(actor_copy(TENSORS)))
        actor_copy[-1].weight.data.zero_()
        assert actor[-1].weight.all()


def test_actor_forward_hook_runs_once_per_call():
    model = build_trained_model(DPG)
    original_actions = model.actor(TENSORS)
    handle = model.actor.register_forward_hook(lambda module, inputs, output: -output)
    th.testing.assert_close(model.actor(TENSORS), -original_actions)
    assert_matches_predict(model, unscale_actions(-original_actions))
    handle.remove()
    assert_matches_predict(model, unscale_actions(original_actions))


class ScaledOutput(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module, self.factor = module, 0.5

    def forward(self, x):
        return self.factor * self.module(x)


@pytest.mark.parametrize(
    "make_replacement",
    [
        lambda actor: nn.Sequential(nn.Linear(3, 2)),
        lambda actor: nn.Linear(3, 2),
        lambda actor: nn.Sequential(actor, nn.Tanh()),
        ScaledOutput,
        deepcopy,
    ],
)
def test_replaced_actor_trains_and_accepts_raw_observations(make_replacement):
    model = build_trained_model(DPG)
    model.policy.actor = make_replacement(model.policy.actor)
    initial_weights = get_weights(model.actor)
    assert (get_weights(model.learn(15).actor) != initial_weights).any()
    assert_matches_predict(model, unscale_actions(model.actor(TENSORS)))


def test_wrapped_actor_encodes_once_and_keeps_attributes():
    model = build_trained_model(DPG)
    original_output = model.policy.actor_output(TENSORS)
    model.policy.actor = ScaledOutput(model.policy.actor)
    model.policy.actor.factor = 0.1
    assert_matches_predict(model, unscale_actions((0.1 * original_output).clamp(-1, 1)))


class PoolingExtractor(BaseFeaturesExtractor):
    """Extracts features from a Dict of an image and a vector. As in SB3's example, it sets ``_features_dim`` last."""

    def __init__(self, observation_space, width=2):
        super().__init__(observation_space, features_dim=1)
        self.cnn = nn.Sequential(nn.Conv2d(1, 1, 2), nn.MaxPool2d(3), nn.Flatten())
        self.linear = nn.Linear(3, width)
        self._features_dim = 4 + width

    def forward(self, observations):
        return th.cat([self.cnn(observations["image"]), self.linear(observations["vector"])], dim=1)


IMAGE_VECTOR_SPACE = spaces.Dict(image=make_image_space(1, 7, 7), vector=OBSERVATION_SPACE)


@parametrize_algorithms
def test_features_extractor_attributes_match_sb3(algorithm):
    policy_kwargs = dict(features_extractor_class=PoolingExtractor, features_extractor_kwargs=dict(width=3))
    policy_kwargs["share_features_extractor"] = False
    model = build_model(algorithm, RandomObservationEnv(IMAGE_VECTOR_SPACE), "MultiInputPolicy", policy_kwargs)
    policy, initial_weights = model.policy, get_weights(model.policy.features_extractor)
    assert (get_weights(model.learn(25).policy.features_extractor) != initial_weights).any()
    assert policy.features_extractor is policy.pi_features_extractor is model.actor.features_extractor

    sb3_policy = PPO(
        "MultiInputPolicy", RandomObservationEnv(IMAGE_VECTOR_SPACE), policy_kwargs=policy_kwargs, device="cpu"
    ).policy
    sb3_policy.pi_features_extractor.load_state_dict(policy.pi_features_extractor.state_dict())
    sb3_policy.vf_features_extractor.load_state_dict(policy.vf_features_extractor.state_dict())
    obs = sb3_policy.obs_to_tensor(IMAGE_VECTOR_SPACE.sample())[0]
    pi, vf = sb3_policy.extract_features(obs)
    th.testing.assert_close(policy.extract_features(obs), (pi, vf))
    th.testing.assert_close(policy.extract_features(obs, policy.vf_features_extractor), vf)
    th.testing.assert_close(model.actor.extract_features(obs, model.actor.features_extractor), pi)
    for owner in (policy, model.actor):
        with pytest.raises(ValueError, match="load_state_dict"):
            owner.features_extractor = sb3_policy.features_extractor


def test_default_extractor_returns_network_input():
    model = build_trained_model(DPG)
    features = model.policy.extract_features(TENSORS, model.policy.features_extractor)
    assert model.policy.features_extractor.features_dim == 3
    assert_matches_predict(model, unscale_actions(model.policy.actor_network(features).clamp(-1, 1)))


@parametrize_algorithms
@pytest.mark.parametrize(("base", "suggestion"), [(ActorCriticPolicy, "subclass"), (MlpPolicy, "make_layers")])
def test_overriding_build_mlp_extractor_raises(algorithm, base, suggestion):
    class CustomPolicy(base):
        def _build_mlp_extractor(self):
            self.mlp_extractor = nn.Identity()

    with pytest.raises(ValueError, match=suggestion):
        build_model(algorithm, policy=CustomPolicy)


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


INVALID_LAYER_FACTORIES = {
    "wide": lambda inputs, outputs: [nn.Linear(inputs, 2 * outputs)],
    "wide, on autograd": lambda inputs, outputs: [nn.Linear(inputs, outputs + 1), nn.Softsign()],
    "inputs": lambda inputs, outputs: [nn.Linear(inputs + 1, outputs)],
    "squeezed": lambda inputs, outputs: [nn.Linear(inputs, outputs), FunctionLayer(th.squeeze)],
    "rows merged": lambda inputs, outputs: [
        nn.Linear(inputs, outputs),
        FunctionLayer(lambda y: y.mean(0, keepdim=True)),
    ],
    "dtype": lambda inputs, outputs: [nn.Linear(inputs, outputs), FunctionLayer(th.Tensor.double)],
    "tuple": lambda inputs, outputs: [nn.GRU(inputs, outputs)],
}


@pytest.mark.parametrize("defect", INVALID_LAYER_FACTORIES)
@pytest.mark.parametrize(
    ("algorithm", "actions", "head"),
    [
        (ActorCritic, spaces.Discrete(3), "actor"),
        (NPG, make_box(2), "actor"),
        (NPG, make_box(2), "critic"),
        (DPG, make_box(2), "actor"),
        (DPG, make_box(2), "slope"),
        (DPG, make_box(2), "twin"),
    ],
)
def test_network_of_wrong_shape_raises_with_its_name(algorithm, actions, head, defect):
    heads = iter(["actor", "critic", "slope" if head == "slope" else "twin"])

    class InvalidNetworkPolicy(MlpPolicy):
        def make_layers(self, inputs, hidden, outputs):
            return (
                INVALID_LAYER_FACTORIES[defect](inputs, outputs)
                if next(heads) == head
                else [nn.Linear(inputs, outputs)]
            )

    with pytest.raises(ValueError, match=f"The {head} "):
        build_model(
            algorithm,
            RandomObservationEnv(action_space=actions),
            InvalidNetworkPolicy,
            **({"critic": "gradient"} if head == "slope" else {}),
        )


@parametrize_algorithms
def test_wrong_features_dim_raises(algorithm):
    class WrongFeaturesDimExtractor(PoolingExtractor):
        features_dim = 5

    with pytest.raises(ValueError, match=r"WrongFeaturesDimExtractor, gives shape \(1, 6\).*features_dim"):
        build_model(
            algorithm,
            RandomObservationEnv(IMAGE_VECTOR_SPACE),
            "MultiInputPolicy",
            dict(features_extractor_class=WrongFeaturesDimExtractor),
        )


def test_replacement_network_of_wrong_shape_raises():
    class ReplacedCriticPolicy(MlpPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.critic = nn.Linear(3, 2)

    with pytest.raises(ValueError, match="The critic gives shape"):
        build_model(ActorCritic, policy=ReplacedCriticPolicy)
    model = build_model(DPG)
    model.actor[-1] = nn.Linear(5, 1)
    with pytest.raises(ValueError, match="The actor gives shape"):
        model.learn(5)


@parametrize_algorithms
@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("CnnPolicy", make_image_space(7, 7, 3)),
        ("CnnPolicy", make_image_space(1, 80, 35)),
        ("MultiInputPolicy", IMAGE_VECTOR_SPACE),
    ],
)
def test_small_image_raises_and_suggested_policy_trains(algorithm, policy, space):
    with pytest.raises(ValueError, match=r"too small.*MlpPolicy.*features_extractor_class"):
        build_model(algorithm, RandomObservationEnv(space), policy)
    env = (
        FlattenObservation(RandomObservationEnv(space)) if space is IMAGE_VECTOR_SPACE else RandomObservationEnv(space)
    )
    assert build_model(algorithm, env, "MlpPolicy").learn(15).num_timesteps == 15


class CallbackEventRecorder(callbacks.BaseCallback):
    def __init__(self):
        super().__init__()
        self.events = ""

    def _on_training_start(self):
        self.events += "["

    def _on_rollout_start(self):
        self.events += "("

    def _on_step(self):
        self.events += "."
        assert self.training_env is self.model.get_env() and self.num_timesteps == 2 * self.n_calls
        return True

    def _on_rollout_end(self):
        self.events += ")"

    def _on_training_end(self):
        self.events += "]"


@parametrize_algorithms
def test_callback_events_follow_sb3_order(algorithm):
    recorder = CallbackEventRecorder()
    build_model(algorithm, make_dummy_vec_env(2)).learn(60, recorder)
    assert re.fullmatch(r"\[(\(\.+\))+(\(\.+)?\]", recorder.events) and recorder.events.count(".") == 30


@parametrize_algorithms
def test_checkpoint_and_eval_callbacks_write_files(algorithm, tmp_path):
    model = build_model(algorithm, VecNormalize(make_dummy_vec_env()), **(REPLAY_KWARGS if algorithm is DPG else {}))
    checkpoints = callbacks.CheckpointCallback(1, tmp_path, save_replay_buffer=True, save_vecnormalize=True)
    evaluation = callbacks.EvalCallback(
        VecNormalize(make_dummy_vec_env()),
        n_eval_episodes=1,
        eval_freq=10,
        log_path=tmp_path,
        best_model_save_path=tmp_path,
    )
    model.learn(20, [callbacks.EveryNTimesteps(10, checkpoints), evaluation])
    assert_same_policy(algorithm.load(tmp_path / "rl_model_20_steps").policy, model.policy)
    assert (tmp_path / "rl_model_vecnormalize_10_steps.pkl").exists()
    assert (tmp_path / "rl_model_replay_buffer_10_steps.pkl").exists() == (algorithm is DPG)
    results = np.load(tmp_path / "evaluations.npz")
    assert results["timesteps"].tolist() == [10, 20]
    assert algorithm.load(tmp_path / "best_model").num_timesteps == results["timesteps"][results["results"].argmax()]


@parametrize_algorithms
def test_stop_training_callbacks_end_learn(algorithm):
    def train_with_callback(callback):
        return build_model(algorithm, make_dummy_vec_env()).learn(int(1e10), callback)

    def make_eval_callback(**child_callbacks):
        return callbacks.EvalCallback(
            Monitor(RandomObservationEnv()), n_eval_episodes=1, eval_freq=4, verbose=0, **child_callbacks
        )

    assert len(train_with_callback(callbacks.StopTrainingOnMaxEpisodes(3)).ep_info_buffer) == 3
    assert (
        train_with_callback(
            make_eval_callback(callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(-100))
        ).num_timesteps
        == 4
    )
    no_improvement_callback = make_eval_callback(callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(1))
    no_improvement_callback.best_mean_reward = (
        np.inf
    )  # The first evaluation sets the reference, and two more do not improve.
    assert train_with_callback(no_improvement_callback).num_timesteps == 12


@parametrize_algorithms
def test_log_callback_writes_at_its_interval(algorithm, tmp_path):
    model = build_model(algorithm)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(30, callbacks.LogEveryNTimesteps(10), log_interval=None)
    model.logger.close()
    assert pd.read_csv(tmp_path / "progress.csv")["time/total_timesteps"].tolist() == [10, 20, 30]
