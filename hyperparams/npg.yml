# NPG. docs/benchmarks.md has the scores of the tuned entries.
default:
  policy: MlpPolicy
  n_timesteps: 200000

CartPole-v1:
  policy: LinearPolicy
  n_timesteps: 30000

Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 1000000
  n_steps: 8192
  target_kl: lin_0.05
  gamma: 0.99
  gae_lambda: 0.9
  cg_damping: 0.01

MountainCar-v0:
  policy: LinearPolicy
  n_timesteps: 300000
  critic_memory: 0.5
  policy_kwargs: {features: tiles}

MountainCarContinuous-v0:
  policy: LinearPolicy
  n_timesteps: 40000
  target_kl: lin_0.2
  critic_memory: 0.5
  policy_kwargs: {log_std_init: 1.5, std: fixed, bias: false}

Pendulum-v1:
  policy: LinearPolicy
  n_timesteps: 60000
  n_envs: 4
  n_steps: 300
  target_kl: lin_0.1
  gamma: 0.96
  gae_lambda: 0.9
  critic_memory: 0.3
  policy_kwargs:
    features: rff
    critic_features: {kind: rff, n_features: 128}
    normalize_observations: false

# With a lower gamma or gae_lambda the discounted landing reward is too small, and the lander learns to hover.
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 1200000
  n_steps: 4096
  target_kl: lin_0.08
  gamma: 0.997
  gae_lambda: 0.99
  cg_damping: 0.01
  policy_kwargs: {net_arch: {pi: [32]}}

# A bias term would make the swimmer turn.
Swimmer-v4: &swimmer
  policy: LinearPolicy
  n_timesteps: 200000
  n_envs: 8
  n_steps: 250
  target_kl: 0.1
  gamma: 0.998
  gae_lambda: 0.8
  cg_damping: 0.1
  critic_memory: 0.2
  policy_kwargs:
    critic_features: {kind: rff, n_features: 192}
    bias: false
Swimmer-v5: *swimmer

# With a learned σ and a higher gamma, the policy often converges to standing still.
Hopper-v4: &hopper
  policy: MlpPolicy
  n_timesteps: 500000
  n_steps: 1024
  target_kl: lin_0.07
  gamma: 0.99
  policy_kwargs: {net_arch: {pi: [32]}, log_std_init: -0.4, std: fixed}
Hopper-v5: *hopper

# With a larger σ, the cheetah flips over and converges to moving on its back.
HalfCheetah-v4: &cheetah
  policy: MlpPolicy
  n_timesteps: 400000
  target_kl: lin_0.1
  gamma: 0.98
  gae_lambda: 0.9
  policy_kwargs: {log_std_init: -2.0, std: fixed}
HalfCheetah-v5: *cheetah

# The optimal policy is stochastic, so evaluation must sample its actions.
sb3_pg/ShortCorridor-v0:
  policy: LinearPolicy
  n_timesteps: 50000
  gamma: 1
  deterministic_eval: false
