"""A policy that has converged stays converged. benchmarks/stability.py runs the same check for longer."""

import pytest
from gymnasium.wrappers import TimeLimit
from helpers.contextual_tasks import Tracking

from sb3_pg import NPG, REINFORCE, ActorCritic


@pytest.mark.parametrize("algorithm", [REINFORCE, ActorCritic, NPG])
@pytest.mark.parametrize("settling_steps", ["auto", None])
@pytest.mark.parametrize("seed", range(2))
def test_linear_policy_stays_optimal_after_convergence(algorithm, settling_steps, seed):
    model = algorithm("LinearPolicy", TimeLimit(Tracking(), 100), settling_steps=settling_steps, seed=seed)
    model.learn(200_000)
    returns = [Tracking.compute_return(model.learn(50_000, reset_num_timesteps=False)) for _ in range(16)]
    assert min(returns) > -1
