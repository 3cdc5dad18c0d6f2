"""DPG solves a goal task with a sparse reward if its buffer relabels goals."""

from hindsight import EVAL_SEEDS, compute_success_rate
from stable_baselines3 import HerReplayBuffer

from sb3_pg import DPG

from .seeds import assert_majority_passes


def test_default_settings_solve_reach_with_her():
    def compute_final_rate(seed):
        model = DPG(
            "MultiInputPolicy", "sb3_pg/Reach-v0", replay_buffer_class=HerReplayBuffer, buffer_size=6000, seed=seed
        )
        return compute_success_rate(model.learn(6000), "Reach", EVAL_SEEDS)

    assert_majority_passes(compute_final_rate, lambda rate: rate >= 0.9)
