# DPG, for Box actions. docs/benchmarks.md has the scores of the tuned entries.
default:
  policy: MlpPolicy
  n_timesteps: 200000

MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: 10000

Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 12000
  learning_rate: 0.003
  critic_learning_rate: 0.003
  gamma: 0.97
  n_steps: 3
  learning_starts: 200
  train_freq: 1
  batch_size: 32
  tau: 0.05
  replay_share: 1
  policy_kwargs: {net_arch: {pi: [32], qf: [32, 32]}, n_critics: 1, log_std_init: -1.1}

LunarLanderContinuous-v3:
  policy: MlpPolicy
  n_timesteps: 200000
  learning_rate: lin_0.0005
  critic_learning_rate: lin_0.002
  gamma: 0.995
  n_steps: 6
  learning_starts: 1000
  train_freq: 2
  batch_size: 64
  tau: 0.04
  policy_kwargs: {net_arch: {pi: [32, 32]}, n_critics: 1, log_std_init: -1.1}

HalfCheetah-v4: &cheetah
  policy: MlpPolicy
  n_timesteps: 250000
  learning_rate: 0.0005
  critic_learning_rate: 0.002
  n_steps: 1
  train_freq: 2
  batch_size: 64
  tau: 0.02
  replay_share: 1
HalfCheetah-v5: *cheetah

sb3_pg/Reach-v0:
  policy: MultiInputPolicy
  n_timesteps: 10000
  buffer_size: 50000
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: {goal_selection_strategy: future, n_sampled_goal: 4}
