"""Zero-cost views of arrays and records for compiled code. A view does not own a reference to its memory.

Bounds are checked only if the caller is compiled with bounds checks, or under ``NUMBA_BOUNDSCHECK=1``.
"""

from functools import reduce
from typing import Any

import numpy as np
from numba.core import cgutils, types

from sb3_pg.jit.compiler import create_function_dispatcher, intrinsic
from sb3_pg.jit.lowering import create_borrowed_array


def _define_view(array: Any, ndim: int, emit_start_and_shape: Any, *argument_types: Any) -> Any:
    """Return the signature and code generator of an intrinsic that views a C-contiguous array with ``ndim`` axes.

    :param emit_start_and_shape: Maps the builder, the array's size and the other arguments to the offset and shape of
        the view.
    """
    if not (isinstance(array, types.Array) and array.layout == "C"):
        return None
    view_type = array.copy(ndim=ndim)

    def emit_code(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        source = context.make_array(array)(context, builder, args[0])
        start, shape = emit_start_and_shape(builder, source.nitems, *args[1:])
        if context.enable_boundscheck:
            for offset in (start, builder.add(start, reduce(builder.mul, shape))):
                cgutils.do_boundscheck(context, builder, offset, builder.add(source.nitems, offset.type(1)))
        return create_borrowed_array(context, builder, view_type, builder.gep(source.data, [start]), shape)

    return view_type(array, *argument_types), emit_code


@intrinsic
def view_slice(typing_context: Any, array: Any, start: Any, length: Any) -> Any:
    """Return the view ``array.ravel()[start : start + length]``."""
    return _define_view(array, 1, lambda builder, size, start, length: (start, [length]), types.int64, types.int64)


@intrinsic
def view_flat(typing_context: Any, array: Any) -> Any:
    """Return the view ``array.ravel()``."""
    return _define_view(array, 1, lambda builder, size: (size.type(0), [size]))


@intrinsic
def view_matrix(typing_context: Any, array: Any, count: Any) -> Any:
    """Return the view ``array.reshape(count, -1)``."""
    return _define_view(
        array, 2, lambda builder, size, count: (size.type(0), [count, builder.sdiv(size, count)]), types.int64
    )


def _copy_array(source: np.ndarray, target: np.ndarray) -> None:
    """Copy ``source`` to ``target``, which must not overlap. ``target[...] = source`` takes seconds to compile."""
    if source.shape != target.shape:
        raise ValueError("source and target of an array copy must have the same shape")
    source_values, target_values = view_flat(source), view_flat(target)
    for j in range(len(target_values)):
        target_values[j] = source_values[j]


copy = create_function_dispatcher(_copy_array, checks_bounds=False)


@intrinsic
def get_record_at(typing_context: Any, prototype: Any, address: Any) -> Any:
    """Return the linked record at ``address``, which must be an instance of the declared class of ``prototype``."""

    def emit_code(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], args[0].type)

    return prototype(prototype, types.int64), emit_code
