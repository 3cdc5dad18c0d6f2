"""The analysis tools with Tuple and Dict action spaces."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers.mixed_actions import DICT_SPACE, OBSERVATIONS, TUPLE_SPACE, MixedActionEnv, SwitchAndDial, randomize_actor
from helpers.models import build_model

from sb3_pg import NPG, REINFORCE
from sb3_pg.analysis import (
    NoExactSolution,
    exact_solution,
    gradient_report,
    linear_gains,
    mean_return,
    plot_policy,
    record_episode,
    warm_start,
)
from sb3_pg.envs import CompiledEnv, History


def test_gains_reproduce_predict_in_the_order_of_the_space():
    model = randomize_actor(build_model(NPG, MixedActionEnv(), "LinearPolicy").learn(22))
    table = linear_gains(model)
    assert table.outputs[:4] == ["action[0][0]", "action[0][1]", "action[1]=-1", "action[1]=0"]
    for observation in OBSERVATIONS:
        outputs, action = table.gains @ observation + table.offsets, model.predict(observation, deterministic=True)[0]
        np.testing.assert_allclose(outputs[:2].clip(-2, 3), action[0], atol=1e-5)
        assert [outputs[2:5].argmax() - 1, *outputs[5:].reshape(2, 2).argmax(axis=1)] == [action[1], *action[2]]


def test_policy_plot_draws_each_part():
    space = spaces.Dict([("dial", spaces.Box(0, 10, (1,))), ("switch", spaces.Discrete(2))])
    weights = [[0, 0, 0], [2, 0, 0], [0.5, 0, 0]]
    model = build_model(REINFORCE, MixedActionEnv(space), "LinearPolicy", dict(initial_weights=weights))
    dial_panel, switch_panel = plot_policy(model, dims=[0], ranges=[-1, 1]).axes[:2]
    x, dial = dial_panel.lines[0].get_data()
    assert dial_panel.get_title() == "Policy: dial"
    np.testing.assert_allclose(dial, 5 + 2.5 * x, atol=1e-5)
    np.testing.assert_allclose(switch_panel.lines[1].get_ydata(), 1 / (1 + np.exp(-2 * x)), atol=1e-5)


def test_recorded_episode_has_a_clipped_column_for_each_component():
    action = {"mode": 1, "valve": 25, "gears": [2, -3], "crates": [1.6, 3]}
    episode = record_episode(lambda _: action, MixedActionEnv(DICT_SPACE))
    assert episode.action_names == ["valve", "gears[0, 0]", "gears[0, 1]", "crates[0, 0]", "crates[1, 0]", "mode"]
    assert (episode.actions == [20, 2, -3, 2, 3, 1]).all()


def test_mean_return_of_the_optimal_controller():
    assert mean_return(lambda x: (int(x[0] > 0), 5 + 3 * x), SwitchAndDial(), 3) == pytest.approx(20)


@pytest.mark.parametrize(("space", "action"), [(TUPLE_SPACE, 1), (TUPLE_SPACE, ([0, 0], 1)), (DICT_SPACE, {"mode": 1})])
def test_controller_with_the_wrong_structure_raises(space, action):
    with pytest.raises(ValueError, match=r"not an action of .*Expected a (tuple of 3|dict with the keys)"):
        mean_return(lambda _: action, MixedActionEnv(space))


def test_history_encodes_the_last_action():
    env = History(MixedActionEnv(), actions=True)
    assert env.reset(seed=0)[0][3:].tolist() == [0] * 7
    assert env.step((np.float32([-1, 2]), np.int64(1), np.int8([1, 0])))[0][3:].tolist() == [-1, 2, 0, 0, 1, 1, 0]


def test_gradient_report_matches_a_hand_derivation():
    """A step's expected reward is 1/2 + |x| w/4 − ((5 μ − 3 x)² + 25 σ²)/9, to first order in the difference w of the
    logits' gains. At zero weights, the gradient is ±E|x|/4 for those, 10/3 E[x²] for μ's gain and −50 σ²/9 for log σ.
    """
    policy_kwargs = dict(log_std_init=np.log(0.3), normalize_observations=False, bias=True, scale_actions=True)
    kwargs = dict(preset="textbook", gamma=0.0, discount_updates=False, n_episodes=1, baseline="none")
    model = build_model(REINFORCE, SwitchAndDial(), "LinearPolicy", {**policy_kwargs, "std": "learned"}, **kwargs)
    (estimator,) = gradient_report(model, n_samples=1000)
    expected = 20 * np.array([-1 / 8, 1 / 8, 10 / 9, 0, 0, 0, -0.5])
    assert (np.abs(estimator.mean - expected) < 5 * estimator.mean_error).all() and estimator.mean_error.max() < 1


def test_unsupported_tools_raise():
    model = build_model(NPG, MixedActionEnv(), "LinearPolicy")
    with pytest.raises(ValueError, match="warm_start does not support a Tuple or Dict action space"):
        warm_start(model, controller=lambda _: TUPLE_SPACE.sample())
    with pytest.raises(NoExactSolution, match="MixedActionEnv is not a finite MDP"):
        exact_solution(model.policy, MixedActionEnv(), horizon=7)


def test_compiled_env_raises():
    class MixedCompiledEnv(CompiledEnv):
        observation_space, action_space = spaces.Box(-1, 1, (1,)), TUPLE_SPACE

        def start(self, rng):
            return np.zeros(1)

        def transition(self, state, action, rng):
            return state, 0.0, False

    with pytest.raises(TypeError, match=r"MixedCompiledEnv\.action_space must be a Box.*got Tuple"):
        NPG("LinearPolicy", MixedCompiledEnv()).learn(1)
