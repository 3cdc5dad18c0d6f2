"""Tests of recorded episodes against closed forms, and of episode plots against the recordings."""

import inspect
import io
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_pg import NPG
from sb3_pg.analysis import draw_episodes, mean_return, plot_episode, record_episode
from sb3_pg.envs import History


class IntegratorEnv(gym.Env):
    """Adds the action to its position in place, and never terminates."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, width=1):
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.integers(1, 1000, self.observation_space.shape).astype(np.float32)
        return self.position, {}

    def step(self, action):
        self.position += action[0]
        return self.position, -self.position[0], False, False, {}


def test_episode_records_transitions_and_truncates_at_max_steps():
    episode = record_episode(lambda observation: 5, IntegratorEnv(), 3, max_steps=4)
    initial_position = IntegratorEnv().reset(seed=3)[0][0]
    np.testing.assert_array_equal(episode.observations[:, 0], initial_position + np.arange(5))
    np.testing.assert_array_equal(episode.actions, np.ones((4, 1)))  # Clipped to the action bounds.
    np.testing.assert_array_equal(episode.rewards, -initial_position - np.arange(1, 5))
    assert episode.cut


def test_history_columns_are_excluded():
    wrapped, unwrapped = (
        record_episode(lambda x: -0.5, env, max_steps=4)
        for env in (History(IntegratorEnv(2), frames=3), IntegratorEnv(2))
    )
    np.testing.assert_equal(vars(wrapped), vars(unwrapped))


class PulseController:
    """Returns 1 for the first two steps of each episode, and then 0."""

    def reset(self):
        self.step_count = 0

    def act(self, observation):
        (_,) = observation  # Fails if the observation includes history.
        self.step_count += 1
        return float(self.step_count <= 2)


def test_all_controller_types_use_same_initial_states(tmp_path):
    unwrapped = gym.wrappers.TimeLimit(IntegratorEnv(), 3)
    wrapped = History(unwrapped, frames=2)
    initial_position = np.mean([IntegratorEnv().reset(seed=seed)[0] for seed in (5, 6)])
    model = NPG("LinearPolicy", wrapped, policy_kwargs={"initial_weights": [[-1, 1]]})
    model.policy.actor[0].bias.data[:] = 0.5  # The action is 0.5 minus the previous displacement.
    model.save(tmp_path / "model")
    cases = [
        (lambda x: 1, 1 + 2 + 3),
        (PulseController(), 1 + 2 + 2),
        (model, 0.5 + 0.5 + 1),
        (tmp_path / "model.zip", 2),
    ]
    for env in (unwrapped, wrapped):
        for controller, total_displacement in cases:
            assert mean_return(controller, env, 2, seed=5) == pytest.approx(-3 * initial_position - total_displacement)
    lines = (
        plot_episode({"custom": PulseController(), "learned": model}, wrapped, tmp_path / "episode.pdf").axes[1].lines
    )
    assert [line.get_ydata()[:3].tolist() for line in lines] == [[1, 1, 0], [0.5, 0, 0.5]]


class RampController:
    """Returns 0.25, 0.5 and so on, and has no ``reset`` method."""

    action = 0.0

    def act(self, observation):
        self.action += 0.25
        return self.action


def test_controller_state_is_not_shared_between_episodes(tmp_path):
    env, instance = gym.wrappers.TimeLimit(IntegratorEnv(), 2), RampController()
    (tmp_path / "custom.py").write_text(inspect.getsource(RampController) + "Controller = RampController")
    zero_action_return = mean_return(lambda observation: 0, env, 3)
    for controller in (RampController, instance, tmp_path / "custom.py"):
        assert mean_return(controller, env, 3) == pytest.approx(zero_action_return - 0.25 - 0.75)
    assert mean_return(PulseController, env, 3) == pytest.approx(zero_action_return - 1 - 2)
    assert instance.action == 0
    instance.lock = threading.Lock()
    with pytest.raises(ValueError, match="Add a reset method"):
        mean_return(instance, env)


def test_discrete_and_tuple_spaces_are_recorded_by_value():
    lake_episode = record_episode(lambda state: 1, gym.make("FrozenLake-v1", is_slippery=False))
    assert lake_episode.observations.ravel().tolist() == [0, 4, 8, 12] and not lake_episode.cut
    blackjack_episode = record_episode(lambda hand: 0, gym.make("Blackjack-v1"), 1)
    assert tuple(blackjack_episode.observations[0]) == gym.make("Blackjack-v1").reset(seed=1)[0]


@pytest.mark.parametrize("value", [None, 4, 0.5, [0, 1], "left"])
def test_invalid_action_raises(value):
    with pytest.raises(ValueError, match="The controller returned"):
        record_episode(lambda state: value, gym.make("FrozenLake-v1"))


def test_plot_has_one_line_per_episode_and_literal_names():
    episodes = {
        "_up $\\oops$": record_episode(lambda observation: 1, IntegratorEnv(2), max_steps=5),
        "down": record_episode(lambda observation: -1, IntegratorEnv(2), max_steps=9),
    }
    figure = draw_episodes(episodes, observation_names=["x", "$\\y$"], action_names=["push"])
    figure.savefig(io.BytesIO())
    assert [panel.get_title("left") for panel in figure.axes] == ["x", "$\\y$", "push", "reward"]
    for line, episode in zip(figure.axes[1].lines, episodes.values(), strict=True):
        np.testing.assert_array_equal(line.get_ydata(), episode.observations[:, 1])
    assert [text.get_text().partition(":")[0] for text in figure.legends[0].texts] == list(episodes)


def test_plot_title_reports_omitted_signals():
    figure = draw_episodes({"wide": record_episode(lambda observation: 0, IntegratorEnv(300), max_steps=2)})
    assert len(figure.axes) == 17 and "first 15 of 300" in figure.get_suptitle()


@pytest.mark.parametrize("seed", range(0, 1100, 100))
def test_mean_return_samples_actions_and_warns_about_low_deterministic_return(seed):
    model = NPG("LinearPolicy", "sb3_pg/ShortCorridor-v0", seed=0)  # The uniform policy has an exact return of -12.
    rng_state = model.policy.generator().bit_generator.state
    sampled = mean_return(model, "sb3_pg/ShortCorridor-v0", seed=seed, deterministic=False)
    assert sampled == pytest.approx(-12, abs=5)
    assert sampled == mean_return(model, "sb3_pg/ShortCorridor-v0", seed=seed, deterministic=False)
    with pytest.warns(UserWarning, match="deterministic=False"):
        assert mean_return(model, "sb3_pg/ShortCorridor-v0", 3, seed) == -1000
    assert model.policy.generator().bit_generator.state == rng_state


def test_mean_return_cannot_sample_from_exported_policy():
    with pytest.raises(ValueError, match="deterministic=False needs a model"):
        mean_return("controller.py", "CartPole-v1", deterministic=False)
