!!python/object/apply:collections.OrderedDict
- - - algo
    - ac
  - - env
    - CartPole-v1
  - - env_kwargs
    - null
  - - seed
    - 0
