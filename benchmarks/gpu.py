"""Measure the steps per second of CnnPolicy on 84×84 images, on the GPU and on the CPU, against SB3's A2C."""

import argparse
import os

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from common import Workload, create_env_workload, create_learning_workload, measure_rates, print_table
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import NPG, ActorCritic

IMAGE_SIZE, FRAME_COUNT, SQUARE_SIZE = 84, 4, 6
ACTION_DISPLACEMENTS = SQUARE_SIZE * np.array([[0, 1], [0, -1], [1, 0], [-1, 0]])
#: The class and the non-default arguments of each case.
CASES = {
    "ActorCritic": (ActorCritic, {}),
    "ActorCritic, `trace_lambda=0`": (ActorCritic, dict(trace_lambda=0.0)),
    "NPG": (NPG, {}),
    "A2C": (A2C, {}),
    "A2C, `n_steps=1`": (A2C, dict(n_steps=1)),
}


class MovingSquareEnv(gym.Env):
    """Move a bright square to the center of an image. The spaces match Atari's, and the step cost is negligible."""

    observation_space = gym.spaces.Box(0, 255, (FRAME_COUNT, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    action_space = gym.spaces.Discrete(len(ACTION_DISPLACEMENTS))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.integers(IMAGE_SIZE - SQUARE_SIZE, size=2)
        self.frames = np.zeros(self.observation_space.shape, np.uint8)
        return self.render_frames(), {}

    def step(self, action):
        self.position = np.clip(self.position + ACTION_DISPLACEMENTS[action], 0, IMAGE_SIZE - SQUARE_SIZE)
        distance = np.abs(self.position - (IMAGE_SIZE - SQUARE_SIZE) / 2).sum()
        return self.render_frames(), -distance / IMAGE_SIZE, False, False, {}

    def render_frames(self) -> np.ndarray:
        row, column = self.position
        self.frames = np.roll(self.frames, 1, axis=0)
        self.frames[0] = 0
        self.frames[0, row : row + SQUARE_SIZE, column : column + SQUARE_SIZE] = 255
        return self.frames


def create_vec_env(n_envs: int):
    return make_vec_env(lambda: gym.wrappers.TimeLimit(MovingSquareEnv(), 100), n_envs, seed=0)


def create_workload(case: str, n_envs: int, device: str) -> Workload:
    algorithm, arguments = CASES[case]
    model = algorithm("CnnPolicy", create_vec_env(n_envs), device=device, seed=0, **arguments)
    return create_learning_workload(model, n_envs * getattr(model, "n_steps", 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, nargs="+", default=[1, 8], help="the numbers of environments")
    env_counts = parser.parse_args().envs
    if not torch.cuda.is_available():
        parser.error("this benchmark requires a GPU, but torch.cuda.is_available() is False")
    print(f"{torch.cuda.get_device_name()}; {os.cpu_count()} cores, with {torch.get_num_threads()} threads for torch")
    print(f"torch {torch.__version__}, stable-baselines3 {stable_baselines3.__version__}")

    rows = []
    for n_envs in env_counts:
        env_rate = measure_rates({"env": create_env_workload(create_vec_env(n_envs))})["env"]
        print(f"{n_envs} environments with no learner: {env_rate:,.0f} steps per second", flush=True)
        for case in CASES:
            device_rates = measure_rates(
                {device: create_workload(case, n_envs, device) for device in ("cuda", "cpu")}, seconds=1.0
            )
            rows.append([case, n_envs, device_rates["cuda"], device_rates["cpu"]])
    print_table(["Algorithm", "Environments", "GPU, steps per second", "CPU, steps per second"], rows)


if __name__ == "__main__":
    main()
