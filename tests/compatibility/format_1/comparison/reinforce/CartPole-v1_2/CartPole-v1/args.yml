!!python/object/apply:collections.OrderedDict
- - - algo
    - reinforce
  - - env
    - CartPole-v1
  - - env_kwargs
    - null
  - - seed
    - 1000
