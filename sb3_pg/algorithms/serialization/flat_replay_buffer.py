"""The migration of the replay buffers that sb3_pg 0.1.0 and 0.2.0 wrote.

Such a buffer is a ``ReplayBuffer`` of flat observations and of actions in the policy's units. Its ``dones`` mark only
terminations, so they keep their meaning in SB3's layout.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_pg.loop.replay import layout
from sb3_pg.loop.replay.construction import create_stock_buffer
from sb3_pg.policies import Policy
from sb3_pg.settings import DPGSettings


def _is_flat_buffer(buffer: Any, policy: Policy, settings: DPGSettings) -> bool:
    if type(buffer) is not ReplayBuffer or buffer.handle_timeout_termination:
        return False
    # With these arguments, and spaces that are already flat and unbounded, a current buffer has the same attributes.
    handles_timeouts = (settings.replay_buffer_kwargs or {}).get("handle_timeout_termination", True)
    if not handles_timeouts and (buffer.observation_space, buffer.action_space) == layout.get_buffer_spaces(policy):
        return False
    flat_action_space = spaces.Box(-np.inf, np.inf, (policy.actions.width,), np.float64)
    return buffer.action_space == flat_action_space and buffer.obs_shape == (policy.observations.width,)


def upgrade_replay_buffer(buffer: Any, policy: Policy, settings: DPGSettings) -> Any:
    """Return a copy in SB3's layout if ``buffer`` has the flat layout for ``policy``, and otherwise ``buffer``."""
    if not _is_flat_buffer(buffer, policy, settings):
        return buffer
    result, size = create_stock_buffer(policy, buffer.buffer_size * buffer.n_envs, buffer.n_envs), buffer.size()
    codec, action_codec = policy.observations, policy.actions
    for name in layout.OBSERVATION_ARRAY_NAMES:
        for part, array in zip(codec.components, layout.split_components(codec, getattr(result, name)), strict=True):
            values = getattr(buffer, name)[:size, :, part.columns]
            values = values if part.start is None else values + part.start
            array[:size] = (values if array.dtype.kind == "f" else values.round()).reshape(array[:size].shape)
    result.actions[:size] = (buffer.actions[:size] - action_codec.midpoint) / action_codec.noise_unit  # type: ignore[union-attr]
    result.rewards, result.dones, result.pos, result.full = buffer.rewards, buffer.dones, buffer.pos, buffer.full
    return result
