CartPole-v1:
  policy: LinearPolicy
  n_timesteps: 400
  learning_rate: 0.1
  gamma: 0.98
  normalize_advantage: false
  policy_kwargs:
    normalize_observations: false
    bias: false
