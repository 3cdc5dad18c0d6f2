"""Type annotations for C-contiguous arrays, and array functions for compiled code."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload


class ArraySpec(NamedTuple):
    """The dtype and the number of dimensions of an array. A ``dtype`` of None means the dtype of the weights."""

    dtype: Any
    ndim: int
    read_only: bool = False


#: Arrays with the dtype of the weights.
Vector = Annotated[np.ndarray, ArraySpec(None, 1)]
Matrix = Annotated[np.ndarray, ArraySpec(None, 2)]
#: Arrays of float64, whatever the dtype of the weights.
Floats = Annotated[np.ndarray, ArraySpec(np.float64, 1)]
Table = Annotated[np.ndarray, ArraySpec(np.float64, 2)]

Indices = Annotated[np.ndarray, ArraySpec(np.int64, 1)]
IndexMatrix = Annotated[np.ndarray, ArraySpec(np.int64, 2)]
BoolVector = Annotated[np.ndarray, ArraySpec(np.bool_, 1)]
BoolMatrix = Annotated[np.ndarray, ArraySpec(np.bool_, 2)]
ByteMatrix = Annotated[np.ndarray, ArraySpec(np.uint8, 2)]
#: Arrays of float32, for the constants of feature maps and for SB3's buffers.
Float32Vector = Annotated[np.ndarray, ArraySpec(np.float32, 1)]
Float32Matrix = Annotated[np.ndarray, ArraySpec(np.float32, 2)]


def aligned_zeros(shape: tuple[int, int], dtype: Any) -> np.ndarray:
    """Allocate a zero matrix that starts on a 64-byte cache line.

    A SIMD load or store that crosses two cache lines takes twice as long.
    """
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    buffer = np.zeros(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)


def flatten_values(value: Any) -> Any:
    """Return the elements of a scalar, sequence or array as a 1-d sequence, in Python or in compiled code."""
    return np.ravel(value)


def _is_numeric_vector(numba_type: Any) -> bool:
    return getattr(numba_type, "ndim", 1) == 1 and isinstance(numba_type.dtype, (types.Number, types.Boolean))


@overload(flatten_values)
def _overload_flatten_values(value):  # type: ignore[no-untyped-def]  # Numba requires the signature of the lambdas.
    if isinstance(value, (types.Number, types.Boolean)):
        return lambda value: (value,)
    if isinstance(value, (types.Array, types.UniTuple)) and _is_numeric_vector(value):
        return lambda value: value
    return lambda value: np.asarray(value).ravel()


@overload(np.clip)
def _overload_scalar_clip(a, a_min, a_max):  # type: ignore[no-untyped-def]
    """Implement ``np.clip`` for scalars. Numba's implementation accepts only arrays."""
    if all(isinstance(argument, types.Number) for argument in (a, a_min, a_max)):
        return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)
