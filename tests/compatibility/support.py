"""Helpers that the tests of all formats share."""

import numpy as np
from helpers.models import get_weights

#: The steps of each environment between a saved model and its recorded ``next_weights``.
NEXT_STEP_COUNT = 24


def select_section(record, prefix):
    """Return the entries of ``record`` whose keys start with ``prefix``, without that prefix."""
    return {key.removeprefix(prefix): value for key, value in record.items() if key.startswith(prefix)}


def compute_predictions(policy, observations):
    """Return the deterministic actions and the critic's values."""
    values = policy.predict_values(policy.obs_to_tensor(observations)[0]).detach().numpy()
    return dict(actions=policy.predict(observations, deterministic=True)[0], values=values)


def compute_actor_output(policy, observations):
    """Return the actor's output on as many leading columns of ``observations`` as the policy reads."""
    observations = observations[:, : policy.observation_space.shape[0]]
    return policy.actor_output(policy.obs_to_tensor(observations)[0]).detach().numpy()


def flatten_optimizer_state(policy):
    """Concatenate all tensors of the torch optimizer's state into one vector."""
    parameter_states = policy.optimizer.state_dict()["state"].values()
    return np.concatenate([np.ravel(tensor) for state in parameter_states for tensor in state.values()])


def learn_next_steps(model):
    """Continue training for ``NEXT_STEP_COUNT`` steps of each environment, and return the weights."""
    return get_weights(model.learn(NEXT_STEP_COUNT * model.n_envs, reset_num_timesteps=False).policy)


def assert_next_weights_match(model, record):
    """Compare the change of the weights, within 0.2% of its largest entry to allow for another CPU's rounding."""
    expected_change = record["next_weights"] - record["weights"]
    actual_change = learn_next_steps(model) - record["weights"]
    np.testing.assert_allclose(actual_change, expected_change, atol=2e-3 * np.abs(expected_change).max())
