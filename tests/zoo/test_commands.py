"""The Zoo's commands, each run in a separate process in an empty directory."""

import re

import numpy as np
import pytest
import torch as th
import yaml
from helpers.video_frames import read_video_frames
from stable_baselines3.common.save_util import load_from_pkl

import sb3_pg
from sb3_pg import DPG, ActorCritic
from sb3_pg.zoo import ALGORITHMS, hyperparams_file

ENV_FLAGS = "--env Constant-v0 --gym-packages my_envs"


def load_evaluation_returns(run_directory):
    with np.load(run_directory / "evaluations.npz") as log:
        return log["results"]


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_train_and_enjoy_use_default_entry_for_unlisted_env(algo, sb3_pg_command, tmp_path):
    output = sb3_pg_command(f"train --algo {algo} {ENV_FLAGS} --env-kwargs reward:3 -n 64 --eval-freq 32")
    assert "Using 'default' hyperparameters" in output and "compiled" in output
    run_directory = tmp_path / "logs" / algo / "Constant-v0_1"
    assert 64 <= getattr(sb3_pg, ALGORITHMS[algo]).load(run_directory / "Constant-v0.zip").num_timesteps < 96
    np.testing.assert_array_equal(load_evaluation_returns(run_directory), np.full((2, 5), 5 * 3))
    assert "Mean reward: 15.00" in sb3_pg_command(f"enjoy --algo {algo} {ENV_FLAGS} -n 10 --no-render")


def test_builtin_zoo_algorithms_train_and_load(sb3_pg_command, tmp_path):
    (tmp_path / "custom.yml").write_text("default: {policy: LinearPolicy, n_timesteps: 1e2, learning_rate: 1e-2}")
    sb3_pg_command(f"train --algo ars {ENV_FLAGS} -conf custom.yml")
    assert "Mean reward: 5.00" in sb3_pg_command(f"enjoy --algo ars {ENV_FLAGS} -n 10 --no-render")
    assert "rl_zoo3/hyperparams/ppo.yml" in sb3_pg_command("train --algo ppo -n 1 -params n_envs:1 n_epochs:1")


def test_each_algorithm_has_hyperparams_file_with_default_entry():
    for algo in ALGORITHMS:
        assert {"policy", "n_timesteps"} <= yaml.safe_load(hyperparams_file(algo).read_bytes())["default"].keys()
    assert "CartPole-v1" in yaml.safe_load(hyperparams_file("ppo").read_bytes())
    with pytest.raises(ValueError, match=r"'pp0'.*reinforce.*ppo"):
        hyperparams_file("pp0")


@pytest.mark.parametrize("command", ["enjoy", "enjoy -f rl-trained-agents", "record-video -f rl-trained-agents"])
def test_missing_model_error_names_directory_without_download(command, sb3_pg_command):
    output = sb3_pg_command(f"{command} --algo ac", fails=True)
    assert re.search(r"(logs|rl-trained-agents).ac folder was not found", output)
    assert "download" not in output and "Traceback" not in output


def test_resumed_training_restores_weights_and_replay_buffer(sb3_pg_command, tmp_path):
    train_command = (
        f"train --algo dpg {ENV_FLAGS} -params n_envs:1 critic:q buffer_size:1e3 batch_size:4 learning_starts:10"
    )
    sb3_pg_command(f"{train_command} -n 40 --save-freq 20 --save-replay-buffer")
    assert "rl_model_20_steps.zip" in sb3_pg_command(
        f"enjoy --algo dpg {ENV_FLAGS} --load-checkpoint 20 -n 5 --no-render"
    )
    resume_flags = "-i logs/dpg/Constant-v0_1/Constant-v0.zip -n 30 --save-replay-buffer"
    assert "'learning_rat'" in sb3_pg_command(f"{train_command} learning_rat:0 {resume_flags}", fails=True)
    sb3_pg_command(f"{train_command} learning_rate:0 critic_learning_rate:1e-3 {resume_flags}")
    first, second = (DPG.load(tmp_path / f"logs/dpg/Constant-v0_{run_id}/Constant-v0.zip").policy for run_id in (1, 2))
    th.testing.assert_close(first.actor.state_dict(), second.actor.state_dict())
    assert not th.equal(first.critic[-1].weight, second.critic[-1].weight)
    assert load_from_pkl(tmp_path / "logs/dpg/Constant-v0_2/replay_buffer.pkl").size() == 40 + 30


def test_entry_env_kwargs_apply_to_evaluation_and_video(sb3_pg_command, tmp_path):
    entry = "policy: LinearPolicy, n_timesteps: 20, env_kwargs: {reward: 7}, normalize: true, frame_stack: 2"
    (tmp_path / "custom.yml").write_text(f"Constant-v0: {{{entry}}}")
    sb3_pg_command(f"train --algo ac {ENV_FLAGS} -conf custom.yml --eval-freq 10 -P")
    np.testing.assert_array_equal(load_evaluation_returns(tmp_path / "logs/ac/Constant-v0_1"), np.full((2, 5), 5 * 7))
    sb3_pg_command(f"record-video --algo ac {ENV_FLAGS} -n 6 -o videos")
    (video,) = (tmp_path / "videos").glob("*.mp4")
    frames = read_video_frames(video)
    assert len(frames) >= 6 and np.mean(frames) == pytest.approx(20 * 7, abs=3)


def test_deterministic_eval_false_samples_evaluation_actions(sb3_pg_command, tmp_path):
    train_command = (
        "train --algo ac --env ActionReward-v0 --gym-packages my_envs -n 16 --eval-freq 16 --eval-episodes 40 --seed 0"
    )
    uniform_policy_flags = "-params policy:LinearPolicy learning_rate:0"
    sb3_pg_command(
        f"{train_command} -f mode {uniform_policy_flags}",
        f"{train_command} -f sampled {uniform_policy_flags} deterministic_eval:false",
    )
    assert load_evaluation_returns(tmp_path / "mode/ac/ActionReward-v0_1").std() == 0
    assert load_evaluation_returns(tmp_path / "sampled/ac/ActionReward-v0_1").mean() == pytest.approx(5 / 2, abs=0.7)


@pytest.mark.parametrize("algo", ["reinforce", "ac", "npg"])
def test_short_corridor_entry_evaluates_stochastic_policy(algo, sb3_pg_command, tmp_path):
    # Every deterministic policy reaches the time limit with a return of -1000. The optimal return is -11.66.
    sb3_pg_command(f"train --algo {algo} --env sb3_pg/ShortCorridor-v0 --seed 0 --eval-episodes 100")
    final_returns = load_evaluation_returns(tmp_path / "logs" / algo / "sb3_pg-ShortCorridor-v0_1")[-1]
    assert final_returns.mean() > -15


def test_evaluation_truncates_episodes_without_time_limit(sb3_pg_command):
    train_command = (
        "train --algo ac --env my/NoTimeLimit-v0 --gym-packages my_envs -n 16 --eval-freq 16 --eval-episodes 1"
    )
    assert "episode_reward=10000.00" in sb3_pg_command(train_command)


def test_concurrent_runs_use_separate_directories_and_can_be_plotted(sb3_pg_command, tmp_path):
    train_command = f"train --algo ac {ENV_FLAGS} -n 64 --eval-freq 32"
    sb3_pg_command(*(f"{train_command} --seed {reward} --env-kwargs reward:{reward}" for reward in (2, 6)))
    assert {ActorCritic.load(path).seed for path in tmp_path.glob("logs/ac/Constant-v0_[12]/Constant-v0.zip")} == {2, 6}

    table = sb3_pg_command("all_plots -a ac npg -e Constant-v0 -o results --save all.png")
    assert re.search(r"Constant-v0 *\| *20 \+/- 7 *\| *no data", table)  # 10 and 30: a deviation of 10, over √2
    sb3_pg_command("plot-train -a ac -e Constant-v0 -w 2 --save train.png", "plot-from-file -i results --save file.png")
    assert {path.name for path in tmp_path.glob("*.png")} == {"all.png", "train.png", "file.png", "file-2.png"}

    assert "No run on Pendulum-v1" in sb3_pg_command("plot-train -a ac -e Pendulum-v1", fails=True)
    (tmp_path / "logs/ac/OtherConstant-v0_1").mkdir()
    assert "Constant-v0 and OtherConstant-v0" in sb3_pg_command("all-plots -a ac -e Constant", fails=True)
