"""The script that reproduces the published figures, with shortened experiments."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from matplotlib.image import imread
from torch.nn.utils import parameters_to_vector


@pytest.fixture(autouse=True)
def scripts_on_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "zoo_scripts")


@pytest.fixture
def run_figures_script(monkeypatch, tmp_path):
    import figures
    from published import bandit, control, corridor

    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # Its thread would outlive the test.
    short_corridor = dict(EPISODE_COUNT=4, WINDOW_SIZE=2, CHECKPOINTS=(2, 3, 4, 4))
    short_bandit = dict(DIMENSIONS=[10], LEARNING_RATES=[0.25, 1000.0], STDS=[0.1], CHECKPOINTS=[100, 2000])
    puddle = control.TASKS["Puddle world"]._replace(total_timesteps=500, eval_time_limit=5)
    grids = dict.fromkeys(control.METHODS, ((1e6, 1e6, 1e6), (0.001, 0.1, 0.1)))
    short_control = dict(TASKS={"Puddle world": puddle}, EVALUATION_COUNT=2, GRIDS=grids, SWEEP_SEEDS=range(2))
    for module, constants in ((corridor, short_corridor), (bandit, short_bandit), (control, short_control)):
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)
    return lambda *extra_args: figures.main(["--workers", "1", "--out", str(tmp_path), *extra_args])


def test_script_writes_all_figures_and_reuses_cached_runs(run_figures_script, tmp_path):
    run_figures_script("--runs", "2")
    for name in ("corridor", "bandit", "control"):
        assert np.ptp(imread(tmp_path / f"{name}.png")) > 0.5
    tables = (tmp_path / "bandit.md").read_text(encoding="utf-8")
    _, _, _, rate, _, cost, *_ = next(row for row in tables.splitlines() if "| COPDAC-B |" in row).split("|")
    assert rate.strip() == "1/4"  # The other rate diverges.
    assert float(cost) < 0.1
    # The other setting of the control grid diverges too.
    assert (tmp_path / "control.md").read_text(encoding="utf-8").count("| 0.001, 0.1, 0.1 |") == 4

    deleted_file, *cached_files = (tmp_path / "runs" / "run_bandit").iterdir()
    modification_times = [file.stat().st_mtime_ns for file in cached_files]
    deleted_file.unlink()
    run_figures_script("--runs", "2", "--only", "bandit")
    assert deleted_file.exists()
    assert [file.stat().st_mtime_ns for file in cached_files] == modification_times
    assert (tmp_path / "bandit.md").read_text(encoding="utf-8") == tables


def test_quick_flag_skips_control_sweep(run_figures_script, tmp_path):
    run_figures_script("--quick", "--only", "control")
    assert len(list((tmp_path / "runs" / "run_control").iterdir())) == 8  # Two runs of each method.


def test_corridor_reference_matches_analytic_return():
    from published.corridor_reference import simulate_run

    returns, p = simulate_run(0.0, 0.0, 20_000, np.random.default_rng(0)), 0.05
    assert returns.mean() == pytest.approx(-2 * (2 - p) / (p * (1 - p)), abs=4 * returns.std() / len(returns) ** 0.5)


def test_timed_mountain_car_matches_gymnasium_dynamics():
    from published.control_runs import TimedMountainCar

    env, reference_env = TimedMountainCar(), gym.make("MountainCarContinuous-v0")
    expected_observation, expected_terminated = reference_env.reset(seed=0)[0], False
    env.reset(seed=0)
    while not expected_terminated:
        action = np.float32([2 if expected_observation[1] > 0 else -2])
        expected_observation, _, expected_terminated, _, _ = reference_env.step(action)
        observation, reward, terminated, _, _ = env.step(action)
        np.testing.assert_allclose(observation, expected_observation, atol=1e-4)
        assert (reward, terminated) == (-1, expected_terminated)


def test_compiled_behavior_policy_matches_python_function():
    from published import control
    from published.control_runs import make_model

    compiled_model, reference_model = (
        make_model("offpac", control.TASKS["Pendulum"], (0.001, 0.1), seed=0) for _ in range(2)
    )

    def compute_behavior_parameters(observation):
        with th.no_grad():
            mean = reference_model.policy.get_distribution(th.as_tensor(observation[None])).mode()
        return mean.numpy(), 2**0.5  # The variance is half of the range from −2 to 2.

    reference_model.behavior_policy = compute_behavior_parameters
    actual, expected = (
        parameters_to_vector(model.learn(500).policy.parameters()).detach()
        for model in (compiled_model, reference_model)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)
