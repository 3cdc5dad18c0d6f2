CartPole-v1:
  policy: LinearPolicy
  n_timesteps: 400
  trace_lambda: 0.9
