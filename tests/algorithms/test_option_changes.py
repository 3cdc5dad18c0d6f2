"""Options that are assigned after construction, and options that a variant does not use."""

import inspect
import warnings
from copy import deepcopy

import numpy as np
import pytest
from helpers.models import (
    CallAtTimestep,
    RandomObservationEnv,
    assert_same_run,
    build_model,
    build_variant,
    get_weights,
    make_dummy_vec_env,
    parametrize_algorithms,
    parametrize_stochastic_algorithms,
    save_and_load,
    save_to_buffer,
)
from stable_baselines3 import DDPG
from stable_baselines3.common.callbacks import BaseCallback

from sb3_pg import DPG, REINFORCE

MAIN_VARIANTS = ["reinforce", "ac", "ac-tiles", "ac-off-policy", "dpg-gradient", "dpg-replay", "npg-network"]
#: (variant, constructor arguments, assigned options)
CHANGES = [
    *((variant, {}, dict(gamma=0.5)) for variant in [*MAIN_VARIANTS, "npg-lstsq", "dpg-lstsq"]),
    *((variant, {}, dict(learning_rate=0.02)) for variant in [*MAIN_VARIANTS, "ac-optimizer"]),
    *((variant, dict(learning_rate=0.0), dict(learning_rate=0.02)) for variant in MAIN_VARIANTS),
    *((variant, {}, dict(learning_rate=lambda progress: 0.02 * progress)) for variant in MAIN_VARIANTS),
    *((variant, {}, dict(max_grad_norm=1e-3)) for variant in [*MAIN_VARIANTS, "ac-optimizer"]),
    *((variant, dict(max_grad_norm=1e-3), dict(max_grad_norm=None)) for variant in MAIN_VARIANTS),
    *(
        (variant, dict(trace_lambda=old_value), dict(trace_lambda=new_value))
        for variant in ("ac", "ac-tiles", "ac-compatible", "ac-average-reward", "ac-off-policy")
        for old_value, new_value in ((0.8, 0.3), (0.8, 0.0), (0.0, 0.8))
    ),
    *((variant, {}, dict(ent_coef=0.3)) for variant in ("reinforce", "ac-tiles", "npg-network")),
    ("ac-off-policy", {}, dict(critic_learning_rate=0.3)),
    ("dpg-gq-natural", {}, dict(critic_learning_rate=0.3)),
    ("ac-textbook", {}, dict(discount_updates=False)),
    ("reinforce", {}, dict(n_episodes=1)),
    ("dpg-replay", {}, dict(batch_size=7, tau=0.5, train_freq=2)),
    ("npg-lstsq", {}, dict(n_steps=5, target_kl=0.1, gae_lambda=0.2, critic_memory=0.0)),
]
parametrize_changes = pytest.mark.parametrize(
    ("variant", "initial_kwargs", "changes"),
    CHANGES,
    ids=[f"{variant}-{'-'.join(changes)}" for variant, _, changes in CHANGES],
)


def make_option_setter(**changes):
    def set_options(model):
        for name, value in changes.items():
            setattr(model, name, value)

    return set_options


class CallAtTrainingStart(BaseCallback):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_training_start(self):
        self.function(self.model)

    def _on_step(self):
        return True


@parametrize_changes
def test_assignment_before_first_step_matches_constructor_argument(variant, initial_kwargs, changes):
    expected = build_variant(variant, **{**initial_kwargs, **changes}).learn(40)
    assert_same_run(
        build_variant(variant, **initial_kwargs).learn(40, CallAtTrainingStart(make_option_setter(**changes))), expected
    )
    assert (
        get_weights(build_variant(variant, **initial_kwargs).learn(40).policy) != get_weights(expected.policy)
    ).any()


@parametrize_changes
def test_assignment_mid_episode_matches_load_argument(variant, initial_kwargs, changes):
    stopped = build_variant(variant, **initial_kwargs).learn(50, CallAtTimestep(17, lambda model: False))
    assert not stopped._last_episode_starts.any()
    rebuilt = save_and_load(stopped, deepcopy(stopped.env), force_reset=False, **changes)
    rebuilt.replay_buffer = deepcopy(getattr(stopped, "replay_buffer", None))
    rebuilt.learn(33, reset_num_timesteps=False)
    assert_same_run(
        build_variant(variant, **initial_kwargs).learn(50, CallAtTimestep(17, make_option_setter(**changes))), rebuilt
    )
    make_option_setter(**changes)(stopped)
    assert_same_run(stopped.learn(33, reset_num_timesteps=False), rebuilt)


@pytest.mark.parametrize("variant", MAIN_VARIANTS)
def test_assigned_lr_schedule_matches_learning_rate_schedule(variant):
    def schedule(progress):
        return 0.02 * progress

    model = build_variant(variant)
    model.lr_schedule = schedule
    model.learn(
        40, CallAtTimestep(17, make_option_setter(max_grad_norm=1e9))
    )  # The schedule survives another assignment.
    assert_same_run(model, build_variant(variant, learning_rate=schedule).learn(40))


def test_assigned_critic_learning_rate_is_unlinked():
    model = build_variant("dpg-replay")
    model.critic_learning_rate = 0.03
    model.learn(40, CallAtTrainingStart(make_option_setter(learning_rate=0.02)))
    assert_same_run(model, build_variant("dpg-replay", learning_rate=0.02, critic_learning_rate=0.03).learn(40))


@pytest.mark.parametrize(("old_value", "new_value"), [(6, 2), (2, 6)])
@pytest.mark.parametrize("saves_and_loads", [False, True])
def test_reinforce_batches_hold_complete_episodes_after_n_episodes_changes(old_value, new_value, saves_and_loads):
    def check_batch(callback_locals, _):
        batch = callback_locals["rollout_buffer"]
        if batch.full:
            np.testing.assert_array_equal(batch.times == 0, np.roll(batch.ends, 1))
            assert (batch.terminated | (batch.times == 6))[batch.ends].all()
            episode_counts.append(batch.ends.sum())
        return True

    for stop_timestep in range(2, 30, 2):
        model, episode_counts = (
            build_model(REINFORCE, make_dummy_vec_env(2), n_episodes=old_value).learn(
                100, CallAtTimestep(stop_timestep, lambda model: False)
            ),
            [],
        )
        if saves_and_loads:
            model = save_and_load(model, model.env, force_reset=False, n_episodes=new_value)
        model.n_episodes = new_value
        model.learn(100, check_batch, reset_num_timesteps=False)
        assert episode_counts[0] in (old_value, new_value) and set(episode_counts[1:]) == {new_value}


@pytest.mark.parametrize("variant", MAIN_VARIANTS)
def test_disabling_normalize_reward_keeps_value_scale(variant):
    model = build_variant(variant).learn(30)
    value_scale, model.normalize_reward = model.policy.normalizer.value_scale, False
    model.learn(30)
    assert value_scale == model.policy.normalizer.value_scale != 1
    assert model.rollout_buffer is not None or model.collector.transition.unit == value_scale


INVALID_CHANGES = [
    *((variant, "step_rule", "sgd") for variant in MAIN_VARIANTS),
    *((variant, "gamma", 2) for variant in MAIN_VARIANTS),
    ("reinforce", "baseline", "mean"),
    ("reinforce", "behavior_policy", dict(mean=0, std=-1)),
    ("reinforce-leave-one-out", "n_episodes", 1),
    ("ac", "preset", "textbook"),
    ("ac", "critic", "compatible"),
    ("ac", "behavior_policy", dict(mean=0, std=1)),
    ("ac", "learning_rate", "fast"),
    ("ac", "lr_schedule", 0.1),
    ("ac", "lr_schedule", lambda progress: -1),
    ("dpg-replay", "buffer_size", 100),
    ("dpg-replay", "batch_size", 10**12),
    ("dpg-lstsq", "n_steps", 10**12),
    ("npg-network", "n_steps", 10**12),
]


@pytest.mark.parametrize(("variant", "name", "value"), INVALID_CHANGES)
def test_invalid_assignment_raises_and_is_reverted(variant, name, value):
    model = build_variant(variant)
    with pytest.raises(ValueError, match=name):
        model.learn(60, CallAtTimestep(17, make_option_setter(**{name: value, "max_grad_norm": 1e-3})))
    save_to_buffer(model)
    assert_same_run(model.learn(43, reset_num_timesteps=False), build_variant(variant).learn(60))


@parametrize_algorithms
def test_schedule_that_raises_is_reverted(algorithm):
    model = build_model(algorithm)
    model.learning_rate = lambda: 0.1
    with pytest.raises(TypeError):
        model.learn(30)
    assert_same_run(model.learn(30), build_model(algorithm).learn(30))


@parametrize_stochastic_algorithms
@pytest.mark.parametrize("schedule", [lambda progress: 0.5 * progress, "lin_0.5"], ids=["function", "text"])
def test_ent_coef_schedule_matches_per_step_assignment(algorithm, schedule):
    def assign_ent_coef(callback_locals, _):
        callback_locals["self"].ent_coef = 0.5 * (1 - callback_locals["self"].num_timesteps / 64)
        return True

    scheduled = build_model(algorithm, ent_coef=schedule).learn(64)
    assert_same_run(scheduled, build_model(algorithm, ent_coef=0.5).learn(64, assign_ent_coef))
    assert (get_weights(scheduled.policy) != get_weights(build_model(algorithm, ent_coef=0.5).learn(64).policy)).any()
    assert save_and_load(scheduled).ent_coef(0.5) == 0.25


#: (variant, unused option, non-default value, default value of SB3 or sb3_pg)
UNUSED_OPTIONS = [
    ("reinforce-mean", "critic_learning_rate", 0.07, "auto"),
    ("reinforce-mean", "critic_batch_size", 8, "auto"),
    ("ac", "auxiliary_learning_rate", 0.1, "auto"),
    ("ac", "reward_learning_rate", 0.1, 0.01),
    ("ac-natural", "ent_coef", 0.1, 0.0),
    ("dpg-gradient", "tau", 0.1, 0.005),
    ("dpg-gradient", "batch_size", 8, 256),
    ("dpg-gradient", "buffer_size", 100, 1_000_000),
    ("dpg-gradient", "correction_learning_rate", 0.1, "auto"),
    ("dpg-gradient", "n_steps", 3, 1),
    ("dpg-lstsq", "critic_learning_rate", 0.07, "auto"),
    ("npg-lstsq", "learning_rate", 0.1, 1e-3),
    ("npg-lstsq", "max_grad_norm", 0.1, 0.5),
    ("npg-lstsq", "batch_size", 8, 64),
    ("npg-network", "critic_ridge", 0.1, 1e-3),
]


@pytest.mark.parametrize(("variant", "name", "value", "default"), UNUSED_OPTIONS)
def test_unused_option_warns_and_has_no_effect(variant, name, value, default):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        reference = build_variant(variant, **{name: default}).learn(40)
        save_and_load(reference, **{name: default})
    message = f"{name} has no effect in this {type(reference).__name__}: it needs"
    with pytest.warns(UserWarning, match=message) as caught:
        assert_same_run(build_variant(variant, **{name: value}).learn(40), reference)
    assert all(
        warning.filename == inspect.getfile(build_model) for warning in caught if message in str(warning.message)
    )
    with pytest.warns(UserWarning, match=message):
        save_and_load(reference, **{name: value})
    if reference.get_options()[name].on_change != "raise":
        with pytest.warns(UserWarning, match=message):
            assert_same_run(
                build_variant(variant).learn(40, CallAtTimestep(17, make_option_setter(**{name: value}))), reference
            )


def get_default_arguments(algorithm):
    parameters = inspect.signature(algorithm).parameters.values()
    return {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty and parameter.name[0] != "_"
    }


def test_dpg_accepts_all_ddpg_defaults():
    defaults = get_default_arguments(DDPG)
    assert {"n_steps", "optimize_memory_usage", "replay_buffer_class"} <= set(defaults)
    model = DPG("MlpPolicy", RandomObservationEnv(), **defaults).learn(103)
    assert model._n_updates == 3 and model.replay_buffer.size() == 103
    del defaults["policy_kwargs"]  # SB3's load compares it with the saved one.
    assert save_and_load(model, RandomObservationEnv(), **defaults).batch_size == defaults["batch_size"]


@parametrize_algorithms
def test_explicit_default_arguments_do_not_warn(algorithm):
    assert algorithm("LinearPolicy", RandomObservationEnv(), **get_default_arguments(algorithm)).gamma == 0.99
