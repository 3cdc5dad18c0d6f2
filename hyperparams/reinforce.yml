# REINFORCE. docs/benchmarks.md has the scores of the tuned entries.
default:
  policy: MlpPolicy
  n_timesteps: 200000

CartPole-v1:
  policy: LinearPolicy
  n_timesteps: 30000
  learning_rate: 0.1
  gamma: 0.98
  normalize_advantage: false
  policy_kwargs: {normalize_observations: false, bias: false}

MountainCarContinuous-v0:
  policy: LinearPolicy
  n_timesteps: 100000
  n_episodes: 4
  learning_rate: lin_0.4
  restraint: 0
  normalize_advantage: false
  policy_kwargs: {log_std_init: 1.5, std: fixed, bias: false}

Pendulum-v1:
  policy: LinearPolicy
  n_timesteps: 200000
  gamma: 0.95
  normalize_advantage: false
  policy_kwargs: {features: tiles}

LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 900000

# The swimmer first converges to a local optimum with a return of 30. A large learning rate escapes it.
Swimmer-v4: &swimmer
  policy: LinearPolicy
  n_timesteps: 1200000
  n_envs: 8
  n_episodes: 8
  baseline: leave_one_out
  learning_rate: lin_0.1
  settling_steps: null
  gamma: 0.9999
  restraint: 0
  normalize_advantage: false
  policy_kwargs: {log_std_init: 0, bias: false}
Swimmer-v5: *swimmer

Hopper-v4: &hopper
  policy: MlpPolicy
  n_timesteps: 900000
  n_episodes: 5
  learning_rate: lin_0.0025
  settling_steps: null
  gamma: 0.995
  restraint: 0
  normalize_advantage: false
  policy_kwargs: {net_arch: {pi: [32, 32]}, log_std_init: -0.4}
Hopper-v5: *hopper

# The optimal policy is stochastic, so evaluation must sample its actions.
sb3_pg/ShortCorridor-v0:
  policy: LinearPolicy
  n_timesteps: 50000
  gamma: 1
  deterministic_eval: false
