"""The defaults for tabular policies, which have one row of weights per discrete observation."""

import pytest

from sb3_pg import NPG, ActorCritic, LinearPolicy, MlpPolicy


@pytest.mark.parametrize("feature_spec", ["raw", "onehot", {"kind": "raw"}, {"kind": "onehot"}])
def test_equivalent_tabular_feature_specs_give_identical_weights(feature_spec):
    default_model, explicit_model = (
        NPG("LinearPolicy", "CliffWalking-v1", n_steps=100, seed=0, policy_kwargs=policy_kwargs).learn(200)
        for policy_kwargs in ({}, {"features": feature_spec})
    )
    weights = default_model.policy.parameters_to_vector()
    assert len(weights) == 48 * (4 + 1) and weights.any()
    assert (explicit_model.policy.parameters_to_vector() == weights).all()


def test_non_tabular_critic_has_bias():
    policy_kwargs = {"critic_features": lambda state: [state // 12, state % 12]}
    policy = ActorCritic("LinearPolicy", "CliffWalking-v1", policy_kwargs=policy_kwargs).policy
    assert policy.actor[0].bias is None
    assert policy.critic[0].bias is not None


@pytest.mark.parametrize(
    ("policy_kwargs", "expected_class"),
    [({}, LinearPolicy), ({"net_arch": None}, LinearPolicy), ({"net_arch": [8]}, MlpPolicy)],
)
def test_mlp_policy_without_net_arch_is_tabular(policy_kwargs, expected_class):
    assert type(ActorCritic("MlpPolicy", "FrozenLake-v1", policy_kwargs=policy_kwargs).policy) is expected_class
