"""A trained policy with the observation preprocessing that it was trained with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_pg.inference.history import HistoryTransform
from sb3_pg.inference.policy_structure import get_input_columns
from sb3_pg.loop.vector_envs.description import WrapperRecord
from sb3_pg.policies import Policy
from sb3_pg.policies.observations import ObservationCodec


@dataclass
class TrainedPolicy:
    """A policy with its history transform and its ``VecNormalize``, if it has them.

    ``flat_obs`` is always a batch of shape (rows, policy observation size), with history and before normalization.
    """

    policy: Policy
    #: The model's ``predict``, which a subclass may override; for a saved model, the policy's.
    predict: Callable[..., tuple[np.ndarray, Any]]
    has_trained_critic: bool
    #: The model's environment, if it has one.
    env: VecEnv | None
    #: The description of ``env``, or of the environment that the model was saved with.
    env_layers: list[WrapperRecord]
    history: HistoryTransform | None
    vec_normalize: VecNormalize | None = None

    @property
    def raw_layout(self) -> ObservationCodec:
        """The layout of the environment's observations before history is added."""
        return self.policy.observations if self.history is None else self.history.raw_layout

    @property
    def normalizes_frames(self) -> bool:
        """Whether ``VecNormalize`` is applied before frame stacking."""
        return self.history is not None and self.history.normalizes_frames

    @property
    def vec_normalize_layout(self) -> ObservationCodec:
        """The layout of the observations that ``VecNormalize`` receives."""
        return self.raw_layout if self.normalizes_frames else self.policy.observations

    def preprocess_obs(self, flat_obs: np.ndarray) -> Any:
        """Apply ``VecNormalize`` to ``flat_obs``, and return a batch in the policy's observation format."""
        layout = self.policy.observations
        if self.normalizes_frames and (normalization := self.get_normalization()) is not None:
            mean, std, clip = normalization
            return layout.unflatten(np.clip((flat_obs - mean) / std, -clip, clip))
        observation = layout.unflatten(flat_obs)
        return observation if self.vec_normalize is None else self.vec_normalize.normalize_obs(observation)

    def predict_actions(self, flat_obs: np.ndarray, action_masks: Any = None, deterministic: bool = True) -> np.ndarray:
        """Return the action for each row of ``flat_obs``, in the environment's units."""
        mask_kwargs = {} if action_masks is None else {"action_masks": action_masks}
        return self.predict(self.preprocess_obs(flat_obs), deterministic=deterministic, **mask_kwargs)[0]

    def get_normalization(self) -> np.ndarray | None:
        """Return the mean, standard deviation and clip limit that ``VecNormalize`` applies, of shape (3, columns).

        Return None if observations are not normalized.
        """
        wrapper, layout = self.vec_normalize, self.vec_normalize_layout
        if wrapper is None or not wrapper.norm_obs:
            return None
        obs_rms = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
        normalization = np.repeat([[0.0], [1.0], [np.inf]], layout.width, axis=1)
        for part in layout.components:
            if part.key in obs_rms:
                normalization[0, part.columns] = obs_rms[part.key].mean.ravel()
                normalization[1, part.columns] = np.sqrt(obs_rms[part.key].var.ravel() + wrapper.epsilon)
                normalization[2, part.columns] = wrapper.clip_obs
        if self.history is not None and self.normalizes_frames:
            return normalization[:, self.history.get_signal_indices()]
        return normalization

    def get_obs_statistics(self) -> np.ndarray:
        """Return the training mean and standard deviation of ``flat_obs``, of shape (2, columns); NaN if unknown."""
        policy, normalization = self.policy, self.get_normalization()
        normalizer, statistics = policy.normalizer, np.full((2, policy.observations.width), np.nan)
        if normalizer.enabled and normalizer.count.item():
            columns = get_input_columns(policy)[normalizer.columns]
            inverse_std = normalizer.compute_gain().numpy()
            std = np.divide(1, inverse_std, out=np.zeros_like(inverse_std), where=inverse_std > 0)
            statistics[:, columns] = np.array([normalizer.mean.numpy(), std])[:, normalizer.columns]
        if normalization is not None:
            statistics = np.where(np.isfinite(normalization[2]), normalization[:2], statistics)
        return statistics

    def get_raw_obs_statistics(self) -> np.ndarray:
        """Return ``get_obs_statistics`` for the columns of ``raw_layout``."""
        if self.history is None:
            return self.get_obs_statistics()
        statistics, latest_columns = np.full((2, self.raw_layout.width), np.nan), self.history.get_latest_columns()
        statistics[:, list(latest_columns)] = self.get_obs_statistics()[:, list(latest_columns.values())]
        return statistics
