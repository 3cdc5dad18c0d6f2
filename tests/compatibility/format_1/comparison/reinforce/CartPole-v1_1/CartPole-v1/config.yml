!!python/object/apply:collections.OrderedDict
- - - gamma
    - 0.98
  - - learning_rate
    - lin_0.1
  - - n_timesteps
    - 400
  - - policy
    - LinearPolicy
  - - policy_kwargs
    - bias: false
      normalize_observations: false
