"""Tests of networks, optimizers and devices, and of user modifications to a policy."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import models
from helpers.models import (
    BinaryCueEnv,
    CallAtTimestep,
    RandomObservationEnv,
    build_model,
    get_weights,
    make_box,
    make_image_space,
    parametrize_algorithms,
    parametrize_variants,
)
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic, MlpPolicy

OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (6, 3)).astype(np.float32)
#: torch calls its own deprecated function at the first use of forward-mode differentiation in a process.
ignore_torchscript_warning = pytest.mark.filterwarnings("ignore:`torch.jit.script` is not supported:FutureWarning")


def predict_actions(model):
    return model.predict(OBSERVATIONS, deterministic=True)[0]


def assert_learns_and_reloads(model, step_count=25):
    initial_weights = [get_weights(model.policy.actor), get_weights(model.policy.critic)]
    model.learn(step_count)
    assert (get_weights(model.policy.actor) != initial_weights[0]).any() and (
        get_weights(model.policy.critic) != initial_weights[1]
    ).any()
    np.testing.assert_array_equal(
        predict_actions(models.save_and_load(model, device=model.device)), predict_actions(model)
    )


def get_hidden_widths(network):
    return [layer.out_features for layer in network if isinstance(layer, nn.Linear)][:-1]


@parametrize_algorithms
@pytest.mark.parametrize(
    ("net_arch", "actor_widths", "critic_widths"),
    [
        ([], [], []),
        ((4, 3), [4, 3], [4, 3]),
        (dict(pi=[4], vf=[3, 2]), [4], [3, 2]),
        (dict(pi=[], qf=[3]), [], [3]),
        ([dict(pi=[2], vf=[])], [2], []),
    ],
)
def test_net_arch_sets_hidden_widths(algorithm, net_arch, actor_widths, critic_widths):
    model = build_model(algorithm, policy_kwargs=dict(net_arch=net_arch))
    assert (get_hidden_widths(model.policy.actor), get_hidden_widths(model.policy.critic)) == (
        actor_widths,
        critic_widths,
    )
    assert_learns_and_reloads(model)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in nn.modules.activation.__all__
        if name not in ("GLU", "MultiheadAttention", "Softmax2d", "Threshold")
    ],
)
@pytest.mark.filterwarnings("ignore:Implicit dimension")
@ignore_torchscript_warning
def test_npg_updates_actor_with_each_activation(name):
    """NPG runs both the pullback and the pushforward of each layer."""
    model = build_model(NPG, policy_kwargs=dict(activation_fn=getattr(nn, name)), cg_max_steps=2, n_critic_updates=1)
    initial_weights = get_weights(model.policy.actor)
    assert (get_weights(model.learn(11).policy.actor) != initial_weights).any()


class SequenceExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.recurrent, self.attention = nn.LSTM(1, 4, batch_first=True), nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, observations):
        x = self.recurrent(observations[:, :, None])[0]
        return self.attention(x, x, x, need_weights=False)[0].mean(1)


class CustomLayersPolicy(MlpPolicy):
    def make_layers(self, inputs, hidden, outputs):
        return [nn.Linear(inputs, 4), nn.Dropout(0.5), nn.Softsign(), nn.Linear(4, outputs)]


@parametrize_algorithms
@pytest.mark.parametrize("policy", [CustomLayersPolicy, ActorCriticPolicy])
def test_custom_and_sb3_policy_classes_train_and_reload(algorithm, policy):
    assert_learns_and_reloads(build_model(algorithm, policy=policy))


@parametrize_algorithms
def test_recurrent_and_attention_layers_train_and_reload(algorithm):
    assert_learns_and_reloads(
        build_model(algorithm, policy_kwargs=dict(features_extractor_class=SequenceExtractor)), 15
    )


@parametrize_algorithms
def test_dropout_and_batch_norm_stay_in_eval_mode(algorithm):
    model, training_mode_model = (build_model(algorithm, **models.EXTRACTOR_KWARGS) for _ in range(2))
    training_mode_model.policy.set_training_mode(True)
    np.testing.assert_array_equal(predict_actions(training_mode_model), predict_actions(model))
    models.assert_same_run(
        model.learn(25),
        training_mode_model.learn(25, CallAtTimestep(9, lambda model: model.policy.set_training_mode(True))),
    )
    norm = model.policy.actor[0].extractor.layers[1]
    assert not norm.running_mean.any() and norm.bias.any()


OPTIMIZERS = [getattr(th.optim, name) for name in th.optim.__all__ if name[0].isupper() and name != "Optimizer"]
UNSUPPORTED_OPTIMIZERS = ("LBFGS", "SparseAdam", "Muon")  # Muon takes matrices only, and so no bias.


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, RMSpropTFLike])
def test_each_torch_optimizer_trains_or_raises(optimizer):
    if optimizer.__name__ in UNSUPPORTED_OPTIMIZERS:
        with pytest.raises(ValueError, match=optimizer.__name__):
            build_model(ActorCritic, policy_kwargs=dict(optimizer_class=optimizer))
    else:
        assert_learns_and_reloads(build_model(ActorCritic, policy_kwargs=dict(optimizer_class=optimizer)), 8)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, DPG])
def test_torch_sgd_matches_sgd_step_rule(algorithm):
    rates = dict(
        learning_rate=0.01, critic_learning_rate=0.02, **({"auxiliary_learning_rate": 0.03} if algorithm is DPG else {})
    )
    rates.update({"full_rate_steps": None, "normalize_advantage": False} if algorithm is REINFORCE else {})
    step_rule_model = build_model(algorithm, step_rule="sgd", **rates).learn(30)
    optimizer_model = build_model(algorithm, policy_kwargs=dict(optimizer_class=th.optim.SGD), **rates).learn(30)
    np.testing.assert_allclose(get_weights(optimizer_model.policy), get_weights(step_rule_model.policy), atol=1e-5)


@parametrize_algorithms
def test_optimizer_assigned_without_optimizer_class_raises(algorithm):
    model = build_model(algorithm)
    model.policy.optimizer = th.optim.Adam(model.policy.parameters())
    with pytest.raises(ValueError, match="optimizer_class"):
        model.learn(10)


def copy_weights_in_place(policy, values):
    with th.no_grad():
        for parameter, value in zip(policy.parameters(), values, strict=True):
            parameter.copy_(value)


def rebind_parameter_data(policy, values):
    for parameter, value in zip(policy.parameters(), values, strict=True):
        parameter.data = value.clone()


WEIGHT_SETTERS = {
    "state dict": lambda policy, values: policy.load_state_dict(
        dict(zip(dict(policy.named_parameters()), values, strict=True)), strict=False
    ),
    "data": rebind_parameter_data,
    "vector": lambda policy, values: policy.load_from_vector(th.nn.utils.parameters_to_vector(values).numpy()),
    "round trip": lambda policy, values: copy_weights_in_place(policy.double().float(), values),
}


@parametrize_algorithms
@pytest.mark.parametrize("setter_name", WEIGHT_SETTERS)
def test_weights_changed_by_callback_apply_to_next_action(algorithm, setter_name):
    unmodified_model, reference, model = (build_model(algorithm) for _ in range(3))
    values = [parameter.detach() + 0.1 for parameter in model.policy.parameters()]
    unmodified_model.learn(40)
    reference.learn(40, CallAtTimestep(15, lambda model: copy_weights_in_place(model.policy, values)))
    model.learn(40, CallAtTimestep(15, lambda model: WEIGHT_SETTERS[setter_name](model.policy, values)))
    models.assert_same_run(model, reference)
    actions, unmodified_actions = (
        model.env.get_attr("action_history")[0],
        unmodified_model.env.get_attr("action_history")[0],
    )
    assert np.array_equal(actions[:15], unmodified_actions[:15]) and not np.array_equal(
        actions[15], unmodified_actions[15]
    )


def test_load_from_vector_preserves_float64_precision():
    model = build_model(ActorCritic, policy_kwargs=dict(dtype="float64", std="fixed"))
    vector = model.policy.parameters_to_vector() + 1e-12
    model.policy.load_from_vector(vector)
    np.testing.assert_array_equal(model.learn(0).policy.parameters_to_vector(), vector)


@parametrize_variants
def test_frozen_parameters_are_not_updated(variant):
    model = models.build_variant(variant)
    frozen_parameter = next(model.policy.actor.parameters()).requires_grad_(False)
    initial_weights, critic_weights = frozen_parameter.clone(), []

    def freeze_critic(model):
        critic_weights.append(get_weights(model.policy.critic.requires_grad_(False)))

    model = models.save_and_load(model.learn(30, CallAtTimestep(14, freeze_critic)), RandomObservationEnv()).learn(25)
    assert th.equal(next(model.policy.actor.parameters()), initial_weights)
    np.testing.assert_array_equal(get_weights(model.policy.critic), critic_weights[0])


@parametrize_variants
def test_policy_copies_are_equal_and_independent(variant, tmp_path):
    model = models.build_variant(variant).learn(25)
    model.policy.save(tmp_path / "policy")
    copies = [
        pickle.loads(pickle.dumps(model.policy)),
        deepcopy(model.policy),
        type(model.policy).load(tmp_path / "policy"),
        MlpPolicy.load(tmp_path / "policy"),
    ]
    expected = predict_actions(model)
    assert not np.array_equal(predict_actions(model.learn(25)), expected)
    for copy in copies:
        np.testing.assert_array_equal(predict_actions(copy), expected)


@parametrize_algorithms
def test_set_parameters_restores_weights_and_optimizer_state(algorithm, tmp_path):
    source = build_model(algorithm, **models.ADAM_KWARGS).learn(25)
    source.save(tmp_path / "model")
    for parameters in (source.get_parameters(), str(tmp_path / "model")):
        target = build_model(algorithm, seed=1, **models.ADAM_KWARGS).learn(25)
        target.set_parameters(parameters)
        np.testing.assert_array_equal(predict_actions(target), predict_actions(source))
        th.testing.assert_close(
            *(model.policy.optimizer.state_dict()["state"] for model in (target, source)), rtol=0, atol=0
        )
    with pytest.raises(ValueError, match="Names of parameters"):
        target.set_parameters({})


@parametrize_algorithms
def test_cnn_policy_learns_from_pixels(algorithm):
    cues = np.zeros((2, 36, 36, 1), np.uint8)  # The smallest image that NatureCNN takes.
    cues[0, :, :18] = cues[1, :, 18:] = 255
    env = BinaryCueEnv(make_image_space(36, 36, 1), cues, continuous=algorithm is DPG)
    policy_kwargs = dict(net_arch=[], features_extractor_kwargs=dict(features_dim=32))
    algorithm_kwargs = {NPG: dict(n_steps=24, cg_max_steps=4, n_critic_updates=1), REINFORCE: dict(n_episodes=4)}.get(
        algorithm, {}
    )
    model = build_model(algorithm, env, "CnnPolicy", policy_kwargs, **algorithm_kwargs)
    assert env.compute_mean_reward(model) < 0.7
    assert any(env.compute_mean_reward(model.learn(96, reset_num_timesteps=False)) > 0.9 for _ in range(40))


@parametrize_algorithms
@pytest.mark.parametrize("learning_rate", [3e-4, 1e-3])
def test_sb3_default_learning_rates_reach_score_threshold(algorithm, learning_rate):
    if algorithm is DPG:
        env = BinaryCueEnv(make_box(2), np.eye(2, dtype=np.float32), continuous=True)
        assert env.compute_mean_reward(DPG("MlpPolicy", env, learning_rate=learning_rate, seed=0).learn(3000)) > 0.9
        return
    model = algorithm("MlpPolicy", "CartPole-v1", learning_rate=learning_rate, seed=0, stats_window_size=20)
    step_count = model.n_steps if algorithm is NPG else 2000  # NPG warns if a call completes no batch.
    runs = (model.learn(step_count, reset_num_timesteps=False).ep_info_buffer for _ in range(50_000 // step_count))
    assert any(np.mean([episode["r"] for episode in run]) > 100 for run in runs)  # Random actions score 22.


@parametrize_algorithms
def test_auto_device_selects_cpu_for_small_policy(algorithm, monkeypatch, tmp_path):
    build_model(algorithm).policy.save(tmp_path / "policy")
    monkeypatch.setattr(th.cuda, "is_available", lambda: True)
    model = build_model(algorithm, device="auto", seed=None)
    for policy in (model.policy, models.save_and_load(model).policy, MlpPolicy.load(tmp_path / "policy")):
        assert policy.device.type == "cpu"


@pytest.mark.parametrize("variant", ["reinforce-optimizer", "ac", "dpg-replay", "dpg-lstsq", "npg-lstsq"])
def test_separate_host_copy_of_weights_gives_identical_run(variant, monkeypatch):
    """On a GPU, NumPy updates a copy of the weights. Forcing that on the CPU checks that each write is committed."""
    from sb3_pg.policies import runtime
    from sb3_pg.policies.approximators import AutogradApproximator

    def create_with_separate_host_copy(module, input_count):
        approximator = AutogradApproximator(module)
        approximator.on_host, approximator.flat = False, np.full_like(approximator.flat, np.nan)
        return approximator

    runs = []
    for factory in (lambda module, input_count: AutogradApproximator(module), create_with_separate_host_copy):
        monkeypatch.setattr(runtime, "make_approximator", factory)
        runs.append(models.build_variant(variant).learn(25))
    models.assert_same_run(*runs)


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, NPG])
@pytest.mark.parametrize("space", [make_box(2, low=-90, high=90), spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])
def test_forward_matches_evaluate_actions_and_predict_values(algorithm, space):
    policy = build_model(algorithm, RandomObservationEnv(action_space=space)).learn(25).policy
    observations = policy.obs_to_tensor(OBSERVATIONS)[0]
    actions, values, log_probs = policy(observations)
    evaluation = policy.evaluate_actions(observations, actions)
    assert values.shape == (6, 1) and log_probs.shape == evaluation[2].shape == (6,)
    th.testing.assert_close((values, log_probs), (policy.predict_values(observations), evaluation[1]))
