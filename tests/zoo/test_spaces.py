"""The Zoo's commands with composite observation spaces and with action masks."""

import re

import pytest
import yaml

import sb3_pg
from sb3_pg.zoo import ALGORITHMS

TUNING_FLAGS = "-optimize --n-trials 1 --n-evaluations 1"


@pytest.mark.parametrize("env", ["Masked-v0", "MaskedBox-v0", "MaskedMixed-v0"])
def test_action_masks_apply_to_discrete_and_are_ignored_for_box(env, sb3_pg_command, tmp_path):
    run_flags = f"--algo ac --env {env} --gym-packages my_envs"
    assert "episode_reward=5.00" in sb3_pg_command(f"train {run_flags} -n 32 --eval-freq 16")
    assert "Value:  5.0" in sb3_pg_command(f"train {run_flags} -n 16 {TUNING_FLAGS}")
    assert "Mean reward: 5.00" in sb3_pg_command(f"enjoy {run_flags} -n 10 --no-render")
    sb3_pg_command(f"record-video {run_flags} -n 3 -o videos")
    assert len(list(tmp_path.glob("videos/*.mp4"))) == 1


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_default_entry_uses_multi_input_policy_for_dict_observations(algo, sb3_pg_command, tmp_path):
    assert "episode_reward=5.00" in sb3_pg_command(
        f"train --algo {algo} --env Dict-v0 --gym-packages my_envs -n 32 --eval-freq 32"
    )
    directory = tmp_path / "logs" / algo / "Dict-v0_1"
    assert type(getattr(sb3_pg, ALGORITHMS[algo]).load(directory / "Dict-v0.zip").policy) is sb3_pg.MultiInputPolicy
    saved_config = yaml.load((directory / "Dict-v0/config.yml").read_text(), yaml.BaseLoader)
    assert ["policy", "MultiInputPolicy"] in saved_config[0]


def test_dict_observations_support_tuning_and_enjoy_without_overriding_explicit_policy(sb3_pg_command):
    run_flags = "--algo ac --env Dict-v0 --gym-packages my_envs"
    assert "Value:  5.0" in sb3_pg_command(
        f"train {run_flags} -n 16", f"train {run_flags} -n 16 {TUNING_FLAGS} -f study"
    )
    assert "Mean reward: 5.00" in sb3_pg_command(f"enjoy {run_flags} -n 10 --no-render")
    output = sb3_pg_command(f"train {run_flags} -params policy:MlpPolicy", fails=True)
    assert "MultiInputPolicy" in output.partition("error:")[2]


@pytest.mark.parametrize(
    ("env", "subspace_key"),
    [("MiniGrid-Empty-5x5-v0", "'mission'"), ("NestedDict-v0", "'inner'"), ("Text-v0", "'order'")],
)
def test_unsupported_observation_error_suggests_working_wrapper(env, subspace_key, sb3_pg_command, tmp_path):
    run_flags = f"--algo ac --env {env} --gym-packages my_envs"
    output = sb3_pg_command(f"train {run_flags}", fails=True)
    assert subspace_key in output.partition("error:")[2] and "Traceback" not in output
    (suggested_flags,) = re.findall(r"Add (--hyperparams .*)", output)
    sb3_pg_command(f"train {run_flags} -n 16 --eval-freq 16 --eval-episodes 1 {suggested_flags}")
    assert sb3_pg.ActorCritic.load(tmp_path / f"logs/ac/{env}_1/{env}.zip").num_timesteps == 16
    assert "Episode Reward" in sb3_pg_command(f"enjoy {run_flags} -n 100 --no-render")
