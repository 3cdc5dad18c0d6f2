"""Compiled encoding of flat observations into an approximator's inputs."""

import numpy as np

from sb3_pg.jit import Floats, Matrix, Record, Table, Vector, copy, function, kernel


@function
def all_finite(values: np.ndarray) -> bool:
    """Return whether ``values`` contains no NaN and no infinity."""
    is_finite = True
    for value in values.flat:
        is_finite &= abs(value) < np.inf
    return is_finite


class FeatureKernel(Record):
    """A fixed feature map of one observation. This base class is the identity."""

    @kernel
    def apply(self, x: Vector, features: Vector) -> None:
        """Write the features of the 1-d observation ``x``. A sparse map writes the active features' indices."""
        copy(x, features)

    def check_shapes(self, shapes_match: bool) -> None:
        if not shapes_match:
            raise ValueError("Expected a feature map's buffers to match the sizes of x and features")


class Preprocessor(Record):
    """A float64 map of one observation, applied before the cast to the weights' dtype. By default the identity."""

    supports_any_dtype = True

    @kernel
    def apply(self, x: Floats, result: Floats) -> None:
        """Write the preprocessed 1-d observation ``x`` to ``result``."""
        copy(x, result)


class Encoding(Record):
    """Applies expansion, standardisation, the cast to the weights' dtype and a feature map, in that order."""

    input_size: int
    size: int
    expands: bool
    expansion: Preprocessor
    expanded: Floats
    standardizes: bool
    standardization: Preprocessor
    standardized: Floats
    #: Whether there is a feature map, and its input.
    has_features: bool
    feature_input: Vector
    features: FeatureKernel

    @kernel
    def encode(self, obs: Table, result: Matrix) -> None:
        """Encode ``obs``, of shape (n, ``input_size``), into ``result``, of shape (n, ``size``)."""
        if obs.shape[1] != self.input_size or result.shape[1] != self.size:
            raise ValueError("Expected obs of shape (n, input_size) and result of shape (n, size)")
        for i in range(len(obs)):
            x = obs[i]
            if self.expands:
                self.expansion.apply(x, self.expanded)
                x = self.expanded
            if self.standardizes:
                self.standardization.apply(x, self.standardized)
                x = self.standardized
            if self.has_features:
                copy(x, self.feature_input)
                self.features.apply(self.feature_input, result[i])
            else:
                copy(x, result[i])

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        """Return the encoding of ``obs`` as a new array of shape (n, ``size``)."""
        result = np.empty((len(obs), self.size), self.dtype)
        self.encode(np.require(obs, np.float64, ["C", "W"]), result)
        return result


class ActorCriticEncoding(Record):
    """The actor's encoding and the critic's. If ``is_shared``, it is computed once."""

    actor: Encoding
    critic: Encoding
    is_shared: bool

    @kernel
    def encode(self, obs: Table, actor_x: Matrix, x: Matrix) -> None:
        """Encode ``obs`` into ``actor_x`` for the actor and into ``x`` for the critic."""
        self.actor.encode(obs, actor_x)
        if self.is_shared:
            copy(actor_x, x)
        else:
            self.critic.encode(obs, x)
