"""The SB3 policy classes, which map observations to actions."""

from sb3_pg.policies.policies import CnnPolicy, LinearPolicy, MlpPolicy, MultiInputPolicy, Policy

__all__ = ["CnnPolicy", "LinearPolicy", "MlpPolicy", "MultiInputPolicy", "Policy"]
