!!python/object/apply:collections.OrderedDict
- - - gamma
    - 0.98
  - - learning_rate
    - 0.1
  - - n_timesteps
    - 400
  - - normalize_advantage
    - false
  - - policy
    - LinearPolicy
  - - policy_kwargs
    - bias: false
      normalize_observations: false
