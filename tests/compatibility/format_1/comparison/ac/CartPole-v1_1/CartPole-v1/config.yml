!!python/object/apply:collections.OrderedDict
- - - n_timesteps
    - 400
  - - policy
    - LinearPolicy
