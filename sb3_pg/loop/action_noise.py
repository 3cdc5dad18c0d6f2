"""Connects SB3's action noise to a deterministic policy."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.noise import (
    ActionNoise,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    VectorizedActionNoise,
)

from sb3_pg.collection.collector import Collector
from sb3_pg.distributions.deterministic import Deterministic
from sb3_pg.generators import redirect_global_generator
from sb3_pg.jit.records import noop


def vectorize_noise(noise: ActionNoise | None, n_envs: int, action_size: int) -> ActionNoise | None:
    """Return ``noise`` with an independent process for each environment, after validating its size."""
    if isinstance(noise, VectorizedActionNoise) and noise.n_envs != n_envs:
        noise = noise.base_noise
    if noise is not None and n_envs > 1 and not isinstance(noise, VectorizedActionNoise):
        noise = VectorizedActionNoise(noise, n_envs)
    mean = getattr(getattr(noise, "base_noise", noise), "_mu", 0)
    if np.size(mean) not in (1, action_size):
        raise ValueError(f"Expected action_noise to have 1 or {action_size} components, got {np.size(mean)}")
    return noise


class NoiseSampler:
    """Draws SB3's action noise from a model's own generator.

    :param episode_starts: Shape (n_envs,). Where it is set, that environment's noise is reset before the draw.
    :param unit: Shape (action_size,). The size of a unit of noise in the policy's action units.
    :param output: Shape (n_envs, action_size). Receives the noise.
    """

    def __init__(
        self,
        noise: ActionNoise,
        rng: np.random.Generator,
        episode_starts: np.ndarray,
        noise_unit: np.ndarray,
        output: np.ndarray,
    ):
        self.noise, self.rng, self.episode_starts, self.noise_unit, self.output = (
            noise,
            rng,
            episode_starts,
            noise_unit,
            output,
        )
        self._legacy_rng = np.random.RandomState(rng.bit_generator)

    def write_noise(self) -> None:
        """Sample the noise of one step into ``output``."""
        noise = self.noise
        if True in self.episode_starts.tolist():
            if isinstance(noise, VectorizedActionNoise):
                noise.reset(np.flatnonzero(self.episode_starts).tolist())
            else:
                noise.reset()
        processes = noise.noises if type(noise) is VectorizedActionNoise else [noise]
        if all(type(process) in (NormalActionNoise, OrnsteinUhlenbeckActionNoise) for process in processes):
            sample = self._sample_builtin_noise(processes)
        else:
            with redirect_global_generator(self.rng):
                sample = noise()
        np.multiply(sample.reshape(len(self.output), -1), self.noise_unit, self.output)

    def _sample_builtin_noise(self, processes: list[Any]) -> np.ndarray:
        """Step SB3's two processes without NumPy's global generator, which another thread may be using."""
        samples = []
        for process in processes:
            if type(process) is NormalActionNoise:
                sample = self._legacy_rng.normal(process._mu, process._sigma)
            else:
                drift = process._theta * process._dt * (process._mu - process.noise_prev)
                diffusion = process._sigma * math.sqrt(process._dt) * self._legacy_rng.normal(size=process._mu.shape)
                sample = process.noise_prev = process.noise_prev + drift + diffusion
            samples.append(sample)
        result = np.array(samples, processes[0]._dtype)
        if result.size % 2:  # Samples come in pairs. A cached one would be missing from a saved model.
            self._legacy_rng.normal()
        return result


def connect_action_noise(collector: Collector, noise: ActionNoise | None) -> None:
    """Make a deterministic policy explore with ``noise``, or with its own Gaussian noise if that is None."""
    distribution, step = collector.sampler.distribution, collector.step
    assert isinstance(distribution, Deterministic)
    distribution.noise = np.zeros((0 if noise is None else len(step.obs), distribution.width))
    arguments = collector.sampler.generator.rng, step.episode_starts, collector.codec.noise_unit, distribution.noise
    distribution.draw_noise = noop if noise is None else NoiseSampler(noise, *arguments).write_noise
