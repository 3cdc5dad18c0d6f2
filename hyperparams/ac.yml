# ActorCritic. docs/benchmarks.md has the scores of the tuned entries.
default:
  policy: MlpPolicy
  n_timesteps: 200000

CartPole-v1:
  policy: LinearPolicy
  n_timesteps: 30000

Acrobot-v1:
  policy: LinearPolicy
  n_timesteps: 20000
  step_rule: sgd
  learning_rate: 0.01
  critic_learning_rate: 0.003
  restraint: 0.05
  policy_kwargs:
    critic_features: rff
    normalize_observations: false
    bias: false

# Coarse tiles reach the target fastest. With the default tiles, the final episodes are about 13 steps shorter.
MountainCar-v0:
  policy: LinearPolicy
  n_timesteps: 100000
  trace_lambda: 0.9
  policy_kwargs:
    features: {kind: tiles, n_tiles: 2}
    critic_features: tiles

MountainCarContinuous-v0:
  policy: LinearPolicy
  n_timesteps: 30000
  trace_lambda: 0.9
  restraint: 0
  policy_kwargs: {log_std_init: 1.0, std: fixed, critic_features: tiles}

Pendulum-v1:
  policy: LinearPolicy
  n_timesteps: 100000
  policy_kwargs: {features: tiles}

# The optimal policy is stochastic, so evaluation must sample its actions.
sb3_pg/ShortCorridor-v0:
  policy: LinearPolicy
  n_timesteps: 50000
  gamma: 1
  deterministic_eval: false
