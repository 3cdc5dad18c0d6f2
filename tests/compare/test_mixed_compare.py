"""``compare`` with a Tuple action space."""

import gymnasium as gym
import pytest
from helpers.mixed_actions import MaskedMixedActionEnv, SwitchAndDial


def test_compare_scores_an_algorithm_and_a_controller_and_draws_their_episodes(run_small_comparison, tmp_path):
    controllers = {"optimal": lambda x: (int(x[0] > 0), 5 + 3 * x)}
    result = run_small_comparison(["ac"], {"dial": SwitchAndDial}, draw_figures=True, controllers=controllers)
    assert result.summary.finished[0] == 2 and result.summary.iqm[1] == pytest.approx(20)
    assert (tmp_path / "out" / "dial_episode.png").is_file()


def make_dict_observation_env():
    """Create a masked environment whose observations exclude the compiled evaluation loop."""
    env = MaskedMixedActionEnv()
    return gym.wrappers.TransformObservation(env, lambda x: {"x": x}, gym.spaces.Dict(x=env.observation_space))


@pytest.mark.parametrize("make_env", [MaskedMixedActionEnv, make_dict_observation_env])
def test_compare_tunes_under_masks_that_exist_only_after_a_reset(make_env, run_small_comparison):
    result = run_small_comparison(["ac"], {"masked": make_env}, n_timesteps=14, tune=2)
    assert result.runs.status.tolist() == ["finished"] * 2
