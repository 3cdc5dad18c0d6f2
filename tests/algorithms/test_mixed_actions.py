"""Training, prediction and saving with Tuple and Dict action spaces."""

import sys
from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from helpers.mixed_actions import (
    DICT_SPACE,
    MIXED_SPACES,
    OBSERVATIONS,
    TUPLE_SPACE,
    MaskedMixedActionEnv,
    MixedActionEnv,
    SwitchAndDial,
    assert_valid_action,
    compute_mask,
    flatten_actions,
    list_keys,
    randomize_actor,
)
from helpers.models import (
    TILES_KWARGS,
    VARIANTS,
    assert_same_policy,
    assert_same_run,
    build_model,
    build_variant,
    get_weights,
    make_dummy_vec_env,
    parametrize_stochastic_algorithms,
    save_and_load,
)
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked_policy
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_pg import DPG, NPG, REINFORCE, ActorCritic, MlpPolicy
from sb3_pg.analysis import mean_return
from sb3_pg.loop.diagnostics import TrainingDiagnostics
from sb3_pg.loop.evaluation import run_compiled_evaluation

parametrize_spaces = pytest.mark.parametrize("space", MIXED_SPACES.values(), ids=MIXED_SPACES)
BEHAVIOR_POLICY = (dict(mean=[0, 1], std=1.5), [0.2, 0.3, 0.5], "uniform")


@parametrize_stochastic_algorithms
def test_default_model_learns_both_parts(algorithm):
    model = algorithm("LinearPolicy", SwitchAndDial(), seed=0).learn(40_000 if algorithm is NPG else 10_000)
    assert mean_return(model, SwitchAndDial(), n_episodes=10) > 16


@pytest.mark.parametrize("variant", [name for name, (algorithm, _) in VARIANTS.items() if algorithm is not DPG])
def test_every_variant_obeys_masks_and_resumes_exactly(variant):
    kwargs = {"behavior_policy": BEHAVIOR_POLICY} if "behavior_policy" in VARIANTS[variant][1] else {}
    model = build_variant(variant, make_dummy_vec_env(2, MaskedMixedActionEnv), **kwargs)
    initial_weights = get_weights(model.policy.actor)
    model.learn(50)
    resumed_model = save_and_load(model, deepcopy(model.env), force_reset=False)
    for each in (model, resumed_model):
        each.learn(50, reset_num_timesteps=False)
    assert_same_run(resumed_model, model)
    assert (get_weights(model.policy.actor) != initial_weights).any()


@pytest.mark.parametrize("std", ["fixed", "learned", "state"])
@pytest.mark.parametrize("kwargs", [{}, {"policy": "LinearPolicy"}, TILES_KWARGS], ids=["mlp", "linear", "tiles"])
@pytest.mark.parametrize("space", [TUPLE_SPACE, DICT_SPACE], ids=["tuple", "dict"])
def test_compiled_tape_and_score_match_autograd_of_evaluate_actions(space, kwargs, std):
    kwargs = {**kwargs, "policy_kwargs": {**kwargs.get("policy_kwargs", {}), "std": std}}
    policy = randomize_actor(build_model(NPG, MixedActionEnv(space), **kwargs)).policy
    runtime, rng = policy.runtime(), np.random.default_rng(0)
    assert runtime.actor.name != "autograd"
    for observations in (OBSERVATIONS[:1], OBSERVATIONS):  # A linear layer has another tape for a small batch.
        tape, obs_tensor = runtime.actor.create_tape(len(observations)), th.tensor(observations)
        y = tape.run(runtime.encode_actor(observations.astype(np.float64)))
        with th.no_grad():
            actions = policy(obs_tensor)[0]
        rows = np.empty((len(observations), policy.actions.width))
        for part in policy.actions.parts:
            offset, gain = part.codec.constants[:2]
            rows[:, part.columns] = (actions[part.key].reshape(len(rows), -1).numpy() - offset) / gain
        gradient = runtime.actor.create_gradient_buffer()
        tape.pullback(runtime.distribution.compute_score(y, rows)[0], gradient)
        log_prob = policy.evaluate_actions(obs_tensor, actions)[1]
        expected = th.cat([each.ravel() for each in th.autograd.grad(log_prob.sum(), list(policy.actor.parameters()))])
        np.testing.assert_allclose(gradient.dense()[0], expected, rtol=1e-3, atol=1e-4)
        # The pushforward is the adjoint of the pullback.
        direction = rng.normal(size=len(expected)).astype(np.float32)
        derivative = (tape.pushforward(direction) * runtime.distribution.compute_score(y, rows)[0]).sum()
        assert derivative == pytest.approx(expected.numpy() @ direction, rel=1e-3, abs=1e-3)


@parametrize_stochastic_algorithms
def test_autograd_back_end_trains_like_the_compiled_one(algorithm):
    compiled_model, hooked_model = (build_model(algorithm, MixedActionEnv()) for _ in range(2))
    hooked_model.policy.actor.register_forward_hook(lambda *_: None)
    for model in (compiled_model, hooked_model):
        model.learn(22)
    assert hooked_model.policy.runtime().actor.name == "autograd"
    np.testing.assert_allclose(get_weights(hooked_model.policy), get_weights(compiled_model.policy), atol=2e-3)


@parametrize_spaces
@pytest.mark.parametrize("deterministic", [False, True])
def test_predict_returns_the_structure_of_the_space(space, deterministic):
    model = randomize_actor(build_model(ActorCritic, MixedActionEnv(space)).learn(10))
    assert_valid_action(space, model.predict(OBSERVATIONS[0], deterministic=deterministic)[0])
    actions = model.predict(OBSERVATIONS, deterministic=deterministic)[0]
    assert actions.shape == (len(OBSERVATIONS),)
    for action in actions:
        assert_valid_action(space, action)
    tensors = model.actor(th.tensor(OBSERVATIONS), deterministic)
    assert [tensors[key].shape[1:] for key in list_keys(space)] == [space[key].shape for key in list_keys(space)]


def test_outputs_are_logits_then_means_in_the_order_of_the_space():
    logits = [0, 1, 0, 0, 1, 1, 0]  # gears, then mode
    weights = np.zeros((10, 3))
    weights[:, 0] = [*logits, 0.5, 0.25, -7]  # valve, then crates
    policy_kwargs = dict(initial_weights=weights)
    model = build_model(REINFORCE, MixedActionEnv(DICT_SPACE), "LinearPolicy", policy_kwargs)
    action = model.predict(np.float32([1, 0, 0]), deterministic=True)[0]
    np.testing.assert_equal(action, {"valve": 17.5, "gears": [[2, -2]], "crates": [[6], [0]], "mode": 0})
    assert model.policy.log_std_init == pytest.approx(-np.log(3) / 2)


def test_predict_and_get_distribution_apply_masks():
    model, masks = build_model(NPG, MaskedMixedActionEnv()), np.array([compute_mask(row) for row in OBSERVATIONS])
    distribution = model.policy.get_distribution(th.tensor(OBSERVATIONS), masks)
    np.testing.assert_array_equal(distribution.distribution[1].probs > 0, masks[:, :3])
    for _ in range(20):
        actions = model.predict(OBSERVATIONS, action_masks=masks)[0]
        assert all(mask[action[1] + 1] and action[2][0] for mask, action in zip(masks, actions, strict=True))
    with pytest.raises(ValueError, match="action_masks with 7 entries"):
        model.predict(OBSERVATIONS[0], action_masks=np.ones(9))


def test_behavior_policy_gives_each_part_its_distribution():
    env = MixedActionEnv()
    behavior_policy = (dict(mean=[0, 1], std=0.2), [0.2, 0.3, 0.5], [0.9, 0.1, 0.5, 0.5])
    build_model(ActorCritic, env, "LinearPolicy", behavior_policy=behavior_policy, learning_rate=0).learn(1500)
    assert np.mean(env.action_history, axis=0) == pytest.approx([0, 1, 0.3, 0.1, 0.5], abs=0.08)
    assert np.std(env.action_history, axis=0)[:2] == pytest.approx([0.2, 0.2], abs=0.02)


@pytest.mark.parametrize(
    ("behavior_policy", "message"),
    [
        ("uniform", "behavior_policy must specify each part.*tuple of 3"),
        ((dict(mean=0, std=1), [0.5, 0.5], "uniform"), r"behavior_policy\[1\] must specify 3 probabilities"),
        ((dict(mean=0, std=1), [0.5, 0.5, 0], "uniform"), "does not cover"),
    ],
)
def test_invalid_behavior_policy_raises(behavior_policy, message):
    with pytest.raises(ValueError, match=message):
        build_model(REINFORCE, MixedActionEnv(), behavior_policy=behavior_policy)


def test_tiny_std_weight_freezes_only_log_std():
    model = build_model(NPG, MixedActionEnv(), "LinearPolicy", std_weight=1e-12).learn(11)
    linear, log_std_layer = model.policy.actor
    assert (linear.bias != 0).all()
    np.testing.assert_allclose(log_std_layer.log_std.detach(), model.policy.log_std_init, atol=1e-6)


@pytest.mark.parametrize(
    "make_env", [MaskedMixedActionEnv, partial(MixedActionEnv, DICT_SPACE)], ids=["masked-tuple", "dict"]
)
@pytest.mark.parametrize(
    "vectorize",
    [
        lambda make_env: VecNormalize(make_dummy_vec_env(2, make_env), norm_obs=False, norm_reward=False),
        lambda make_env: gym.vector.SyncVectorEnv([make_env] * 2),
        lambda make_env: gym.vector.SyncVectorEnv([make_env] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
    ],
    ids=["VecNormalize", "next-step", "same-step"],
)
def test_vector_env_trains_like_dummy_vec_env(vectorize, make_env):
    expected_model = build_model(ActorCritic, make_dummy_vec_env(2, make_env)).learn(40)
    model = build_model(ActorCritic, vectorize(make_env)).learn(40)
    np.testing.assert_allclose(get_weights(model.policy), get_weights(expected_model.policy), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="Spawned workers take seconds to import torch")
@pytest.mark.parametrize(
    "vectorize",
    [partial(SubprocVecEnv, start_method="fork"), partial(gym.vector.AsyncVectorEnv, context="fork")],
    ids=["SubprocVecEnv", "AsyncVectorEnv"],
)
def test_worker_processes_train_like_dummy_vec_env(vectorize):
    env = vectorize([MaskedMixedActionEnv] * 2)
    try:
        model = build_model(NPG, env).learn(44)
    finally:
        env.close()
    assert_same_policy(model.policy, build_model(NPG, make_dummy_vec_env(2, MaskedMixedActionEnv)).learn(44).policy)


@pytest.mark.parametrize(
    ("make_env", "evaluate"),
    [(partial(MixedActionEnv, DICT_SPACE), evaluate_policy), (MaskedMixedActionEnv, evaluate_masked_policy)],
)
def test_compiled_evaluation_equals_evaluate_policy(make_env, evaluate):
    model, envs = randomize_actor(build_model(NPG, make_env())), [make_dummy_vec_env(2, make_env) for _ in range(2)]
    for env in envs:
        env.seed(3)
    assert run_compiled_evaluation(model, envs[0], 4, True) == evaluate(model, envs[1], 4, return_episode_rewards=True)
    np.testing.assert_array_equal(*(env.get_attr("action_history") for env in envs))


def test_eval_callback_saves_a_model_that_predicts_the_same_actions(tmp_path):
    callback = EvalCallback(
        make_dummy_vec_env(1, MixedActionEnv, action_space=DICT_SPACE), eval_freq=22, best_model_save_path=tmp_path
    )
    model = build_model(NPG, MixedActionEnv(DICT_SPACE), n_steps=21).learn(22, callback)
    assert_valid_action(DICT_SPACE, callback.locals["actions"][0])
    model.policy.save(tmp_path / "policy.pth")
    expected = flatten_actions(DICT_SPACE, model.predict(OBSERVATIONS, deterministic=True)[0])
    for loaded in (NPG.load(tmp_path / "best_model.zip"), MlpPolicy.load(tmp_path / "policy.pth")):
        actual = flatten_actions(DICT_SPACE, loaded.predict(OBSERVATIONS, deterministic=True)[0])
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        ([0] * 7 + [0, 5], "action 1 of part 0 is saturated at its upper bound, 3,"),
        ([20, 0, 0, 20, 0, 20, 0, 0, 0], "collapsed to one discrete action"),
    ],
)
def test_diagnostics_name_the_failing_part(bias, message):
    model = build_model(ActorCritic, MixedActionEnv(), "LinearPolicy", learning_rate=0)
    with th.no_grad():
        model.policy.actor[0].bias.copy_(th.tensor(bias))
    collector, diagnostics = model.learn(10).collector, TrainingDiagnostics(actor_step_count=-(10**6))
    (actual,) = [each for _ in range(3) for each in diagnostics.run_checks(collector, [])]
    assert message in actual


def test_metrics_have_the_joint_entropy_and_the_gaussian_std():
    model = build_model(ActorCritic, MixedActionEnv(), "LinearPolicy", dict(log_std_init=-1), learning_rate=0).learn(5)
    expected = {"entropy": np.log(3 * 2 * 2) + 2 * (np.log(2 * np.pi * np.e) / 2 - 1), "std": np.exp(-1)}
    assert model.collector.sampler.collect_metrics() == pytest.approx(expected)


@parametrize_stochastic_algorithms
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(arm=TUPLE_SPACE), "Part 'arm' of the action space must be a Box.*got Tuple.*top level"),
        (spaces.Tuple([spaces.Discrete(2), spaces.Text(3)]), "Part 1 of the action space must be a Box.*got Text"),
        (spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (0,))]), "Part 1 .* at least one component"),
        (spaces.Tuple([]), r"at least one part, got Tuple\(\)"),
        (spaces.Dict(), r"at least one part, got Dict\(\)"),
    ],
)
def test_unsupported_space_raises_at_construction(algorithm, space, message):
    with pytest.raises(ValueError, match=message):
        algorithm("MlpPolicy", MixedActionEnv(space))


@parametrize_spaces
def test_dpg_raises_at_construction(space):
    with pytest.raises(AssertionError, match=f"only supports .*Box.* but {type(space).__name__}"):
        DPG("MlpPolicy", MixedActionEnv(space))


def test_overridden_predict_hook_raises():
    class CustomPolicy(MlpPolicy):
        def _predict(self, observation, deterministic=False):
            return super()._predict(observation, deterministic)

    with pytest.raises(ValueError, match="override predict instead"):
        build_model(NPG, MixedActionEnv(), CustomPolicy).predict(OBSERVATIONS)
