"""Tests of ``linear_gains``, ``plot_policy`` and ``sb3-pg explain`` against ``predict``."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_pg import NPG, REINFORCE, ActorCritic
from sb3_pg.analysis import linear_gains, plot_policy, warm_start
from sb3_pg.cli.explain import _parse_arguments, main
from sb3_pg.envs import History, from_toy_text

RNG = np.random.default_rng(0)


def randomize_actor(model):
    model.learn(50)
    th.manual_seed(0)
    for parameter in model.policy.actor.parameters():
        parameter.data.normal_(0, 0.2)
    return model


@pytest.mark.parametrize("normalized", [False, True])
def test_gains_reproduce_predict(normalized):
    env = make_vec_env(lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(10), np.float32(50)))
    env = VecNormalize(env, clip_obs=1e3) if normalized else env
    model = randomize_actor(ActorCritic("LinearPolicy", env, seed=0, policy_kwargs={"std": "state"}))
    observations, table = RNG.uniform(-1, 1, (100, 3)), linear_gains(model)
    expected = model.predict(env.normalize_obs(observations) if normalized else observations, deterministic=True)[0]
    assert np.ptp(expected) > 1
    np.testing.assert_allclose(np.clip(observations @ table.gains.T + table.offsets, 10, 50), expected, atol=1e-3)


@pytest.mark.parametrize("features", ["raw", "onehot"])
def test_gains_of_discrete_observations_are_named_by_value(features):
    model = randomize_actor(ActorCritic("LinearPolicy", "Blackjack-v1", seed=0, policy_kwargs={"features": features}))
    table = linear_gains(model, ["sum", "dealer", "ace"], ["stick", "hit"])
    active = ["sum=14", "dealer=3", "ace=1"] if features == "raw" else ["sum=14, dealer=3, ace=1"]
    preferences = table.gains[:, [table.inputs.index(name) for name in active]].sum(1) + table.offsets
    probabilities = model.policy.get_distribution(model.policy.obs_to_tensor((14, 3, 1))[0]).distribution.probs
    np.testing.assert_allclose(np.exp(preferences) / np.exp(preferences).sum(), probabilities[0].detach(), atol=1e-6)


def test_history_gains_are_named_by_signal_and_lag():
    env = History(gym.make("Pendulum-v1"), frames=2, traces=[0.75], actions=True)
    model = randomize_actor(ActorCritic("LinearPolicy", env, seed=0))
    table = linear_gains(model, ["cos", "sin", "speed"], ["torque"])
    previous_obs, (observation, *_) = env.reset(seed=0)[0][:3], env.step(np.float32([0.5]))
    current_obs, inputs = observation[:3], {"torque (t-1)": 0.5}
    for lag_label, values in {
        "t": current_obs,
        "t-1": previous_obs,
        "trace 0.75": 0.75 * previous_obs + 0.25 * current_obs,
    }.items():
        inputs |= {f"{name} ({lag_label})": value for name, value in zip(["cos", "sin", "speed"], values, strict=True)}
    action = table.gains @ [inputs[name] for name in table.inputs] + table.offsets
    np.testing.assert_allclose(np.clip(action, -2, 2), model.predict(observation, deterministic=True)[0], atol=1e-5)
    stacked = NPG("LinearPolicy", VecFrameStack(make_vec_env("sb3_pg/LQR-v0"), 2))
    assert linear_gains(stacked, ["x", "v"]).inputs == ["x (t-1)", "v (t-1)", "x (t)", "v (t)"]


class DiagonalEnv(gym.Env):
    """Both observation columns have the same value, uniform in [40, 60], although the space is [0, 100]."""

    observation_space = gym.spaces.Box(0, 100, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        return np.full(2, self.np_random.uniform(40, 60), np.float32), -1.0, False, False, {}


@pytest.mark.parametrize("wrap_env", [lambda env: env, lambda env: History(env, frames=2, actions=True)])
def test_plot_spans_and_marks_visited_states(wrap_env, tmp_path):
    model = ActorCritic(
        "LinearPolicy", wrap_env(DiagonalEnv()), seed=0, policy_kwargs={"critic_features": "raw"}
    ).learn(300)
    model.policy.critic[0].weight.data[0, :2] = th.tensor([1e3, -1e3])  # The value is extreme off the diagonal.
    rng_state = model.env.get_attr("np_random")[0].bit_generator.state
    value_panel = plot_policy(model).axes[2]
    mesh, markers = value_panel.collections
    assert value_panel.get_xlim() == pytest.approx((39, 61), abs=0.3)
    np.testing.assert_array_equal(*markers.get_offsets().T)
    assert np.abs(mesh.get_array()).max() < 500 and not np.ma.is_masked(mesh.get_array().diagonal()[10:-10])
    assert model.env.get_attr("np_random")[0].bit_generator.state == rng_state  # The plot ran a copy.
    model.save(tmp_path / "model")
    value_panel = plot_policy(tmp_path / "model.zip").axes[2]  # With no environment, the statistics set the range.
    assert value_panel.get_xlim() == pytest.approx((50 - 2 * 20 / 12**0.5, 50 + 2 * 20 / 12**0.5), abs=2)
    assert (
        len(value_panel.collections) == 1
        and len(plot_policy(tmp_path / "model.zip", env=DiagonalEnv()).axes[2].collections) == 2
    )


@pytest.mark.parametrize(
    ("make_env", "width", "displacements"),
    [
        (lambda: gym.make("FrozenLake-v1", map_name="8x8"), 8, [(-1, 0), (0, 1), (1, 0), (0, -1)]),
        (lambda: from_toy_text("CliffWalking-v1"), 12, [(0, -1), (1, 0), (0, 1), (-1, 0)]),
    ],
)
def test_grid_world_plot_shows_action_arrows_and_values(make_env, width, displacements, tmp_path):
    env = make_env()
    greedy_actions = RNG.integers(4, size=env.observation_space.n)
    model = ActorCritic("LinearPolicy", env, policy_kwargs={"initial_weights": 9 * np.eye(4)[greedy_actions].T})
    values = th.arange(len(greedy_actions), dtype=th.float32)
    model.policy.critic[0].weight.data[:, 0] = values
    model.save(tmp_path / "model")
    panel = plot_policy(tmp_path / "model.zip" if width == 8 else model).axes[0]
    mesh, *arrows = panel.collections
    arrow_directions = {
        y * width + x: (np.sign(u), np.sign(v))
        for quiver in arrows
        for x, y, u, v in zip(quiver.X, quiver.Y, quiver.U, quiver.V, strict=True)
    }
    cells = np.flatnonzero(np.isin(env.unwrapped.desc, [b"S", b"F"])) if width == 8 else np.arange(37)
    assert arrow_directions == {cell: displacements[greedy_actions[cell]] for cell in cells}
    np.testing.assert_array_equal(mesh.get_array().compressed(), values[cells])


def test_explain_command_plots_episode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    NPG("MlpPolicy", History(gym.make("Pendulum-v1", max_episode_steps=5), frames=2)).save("known")
    NPG("MlpPolicy", gym.wrappers.TransformAction(gym.make("Pendulum-v1"), np.negative, None)).save("unknown")
    main("known.zip --episode known.png --observation-names cos sin speed".split())
    with pytest.raises(ValueError, match="--env"):
        main("unknown.zip --episode unknown.png".split())
    for env, message in {"Nothing-v0": "Cannot make", "CartPole-v1": "action space"}.items():
        with pytest.raises(ValueError, match=message):
            main(f"unknown.zip --episode unknown.png --env {env}".split())
    main("unknown.zip --episode unknown.png --env Pendulum-v1 --env-kwargs g:3.7".split())
    assert (tmp_path / "known.png").is_file() and (tmp_path / "unknown.png").is_file()


def test_slice_plot_matches_policy_and_critic():
    model = randomize_actor(ActorCritic("MlpPolicy", "Pendulum-v1", seed=0))
    policy_panel, _, value_panel, _ = plot_policy(model, dims=(2, 0), at=[0, 0.5, 0], ranges=[(-4, 4), (-1, 0)]).axes
    assert (policy_panel.get_xlabel(), policy_panel.get_ylabel()) == ("obs[2]", "obs[0]")
    corner = np.float32([-1, 0.5, 4])  # The bottom right corner.
    assert policy_panel.collections[0].get_array()[0, -1] == pytest.approx(
        model.predict(corner, deterministic=True)[0][0], 1e-4
    )
    expected = model.policy.predict_values(th.tensor(corner[None])).item()
    assert value_panel.collections[0].get_array()[0, -1] == pytest.approx(expected, 1e-4)


def test_tabular_plot_without_critic_has_no_value_panel():
    weights = RNG.normal(size=(3, 5))
    model = REINFORCE(
        "LinearPolicy", "sb3_pg/RandomMDP-v0", preset="textbook", policy_kwargs={"initial_weights": weights}
    )
    (panel,) = plot_policy(model).axes
    np.testing.assert_allclose(
        [line.get_ydata() for line in panel.lines], np.exp(weights) / np.exp(weights).sum(0), 1e-5
    )


def test_plot_raises_for_invalid_slice():
    model = NPG("LinearPolicy", "sb3_pg/LQR-v0")
    model.env = None
    for message, options in {"no bounds": {}, "dims": {"dims": (0, 2)}, "at must be 2": {"at": [1]}}.items():
        with pytest.raises(ValueError, match=message):
            plot_policy(model, **options)


def test_explain_command_prints_gains_and_escapes_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = NPG("LinearPolicy", "sb3_pg/LQR-v0")
    warm_start(model, [[-0.25, -1.5]], 2, observations=RNG.normal(size=(50, 2)), n_steps=0).save("linear")
    main(["linear.zip", "--out", "p.svg", "--observation-names", "<b>$\\oops$", "='x'", "--action-names", "[red]"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[1:5] == [["[red]"], ["<b>$\\oops$", "-0.25"], ["='x'", "-1.5"], ["offset", "2"]]
    assert "<b>" not in (tmp_path / "p.svg").read_text("utf-8")
    NPG("MlpPolicy", "Pendulum-v1").save("network")
    with pytest.raises(ValueError, match=r"network.*--out"):
        main(["network.zip"])


def test_env_kwargs_are_parsed_like_train_command():
    arguments = ["dt:1e-3", "goal:None", "size:(2,3)", "lake:8x8", "map_name:'4x4'", "slippery:False"]
    env_kwargs = dict(
        _parse_arguments(["m.zip", "-o", "p.png", "--env", "Any-v0", "--env-kwargs", *arguments]).env_kwargs
    )
    assert env_kwargs == dict(dt=0.001, goal=None, size=(2, 3), lake="8x8", map_name="4x4", slippery=False)
