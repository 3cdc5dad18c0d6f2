"""``DPG.train`` updates from the replay buffer alone."""

import numpy as np
import pytest
from helpers.models import assert_same_policy, build_model, build_variant, get_weights, make_box
from helpers.scripted_env import ScriptedEnv
from stable_baselines3.common.logger import Logger

from sb3_pg import DPG


def add_transition(model, obs=0.0, action=0.0, reward=1.0, done=True):
    model.replay_buffer.add(np.float32([[obs]]), np.float32([[obs]]), np.float32([[action]]), [reward], [done], [{}])


def build_scalar_model(**kwargs):
    return build_model(DPG, ScriptedEnv(1, lambda t, a: 0.0, action_space=make_box(1, low=0, high=10)), **kwargs)


def test_train_makes_the_updates_that_learn_makes():
    kwargs = dict(learning_starts=19, train_freq=20, replay_share=1, settling_steps=None)
    online = build_model(DPG, gradient_steps=5, batch_size=32, **kwargs).learn(20)
    offline = build_model(DPG, gradient_steps=0, batch_size=4, **kwargs).learn(20)
    initial_weights = get_weights(offline.policy)
    offline.set_logger(Logger(None, []))
    offline.train(gradient_steps=5, batch_size=32)
    assert_same_policy(offline.policy, online.policy)
    assert (get_weights(offline.policy) != initial_weights).any()
    assert (offline.batch_size, offline.num_timesteps, offline.logger.name_to_value["train/n_updates"]) == (4, 20, 5)


def test_statistics_are_computed_from_logged_transitions():
    model = build_scalar_model(gamma=0.5, batch_size=1000)
    for obs, reward, done in [(100, 2, False), (104, 2, True)] * 20:
        add_transition(model, obs, reward=reward, done=done)
    model.train(1)
    normalizer = model.policy.normalizer
    assert normalizer.mean.item() == pytest.approx(102, abs=0.4)  # The standard error is 0.063.
    assert normalizer.sample_var.item() == pytest.approx(4, abs=0.4)
    assert normalizer.value_scale == pytest.approx(np.sqrt((2**2 + 3**2) / 2))
    state = normalizer.state_dict()["values"].clone()
    model.train(1)
    assert (normalizer.state_dict()["values"] == state).all()


@pytest.mark.parametrize("seed", range(2))
def test_policy_is_learned_from_logged_bandit_data(seed):
    """The best action is 5 + 3 x, where the observation is 5,000 + 100 x."""
    model = build_scalar_model(seed=seed, buffer_size=1000, batch_size=64, policy_kwargs={"net_arch": [32, 32]})
    for x, action in np.random.default_rng(seed).uniform([-1, 0], [1, 10], (1000, 2)):
        scaled_action = model.policy.scale_action(np.array([action]))[0]
        add_transition(model, 5000 + 100 * x, scaled_action, -100 * (action - 5 - 3 * x) ** 2)
    model.train(2000)
    x = np.linspace(-0.9, 0.9, 19)
    actions = model.predict(np.float32(5000 + 100 * x[:, None]), deterministic=True)[0][:, 0]
    assert np.abs(actions - 5 - 3 * x).mean() < 0.5  # The error of the initial policy is 1.4.


@pytest.mark.parametrize(
    ("transition", "message"),
    [
        (None, "buffer has 0 steps"),
        (dict(action=7), r"scaled to \[-1, 1\].*scale_action"),
        (dict(reward=np.nan), "rewards must be finite"),
        (dict(obs=np.inf), "observations must be finite"),
    ],
)
def test_invalid_data_raises_before_any_change(transition, message):
    model = build_scalar_model()
    if transition:
        add_transition(model, **transition)
    with pytest.raises(ValueError, match=message):
        model.train(1, 9)
    assert_same_policy(model.policy, build_scalar_model().policy)
    assert model.settings.batch_size == 4


def test_rows_are_validated_again_after_a_reset():
    model = build_scalar_model()
    add_transition(model)
    model.train(1, 4)
    model.replay_buffer.reset()
    add_transition(model, action=2.0)
    with pytest.raises(ValueError, match="actions must be scaled"):
        model.train(1, 4)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="buffer_size > 0 for train"):
        build_variant("dpg-gradient").train(1, 4)
    for name, arguments in {"gradient_steps": (-1, 4), "batch_size": (1, 0)}.items():
        with pytest.raises(ValueError, match=name):
            build_scalar_model().train(*arguments)
