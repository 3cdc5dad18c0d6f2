"""An accumulating matrix product for compiled code, through SciPy's BLAS. ``np.dot`` cannot accumulate."""

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import get_cython_function_address

from sb3_pg.jit.caching.kernel_cache import BLAS_INTEGER_SIZE
from sb3_pg.jit.compiler import intrinsic

_GEMM_NAMES = {types.float32: "sgemm", types.float64: "dgemm"}
for _name in _GEMM_NAMES.values():
    binding.add_symbol(f"sb3_pg_{_name}", get_cython_function_address("scipy.linalg.cython_blas", _name))


@intrinsic
def add_product(typing_context: Any, a: Any, transpose_a: Any, b: Any, transpose_b: Any, total: Any) -> Any:
    """Compute ``total += a @ b`` for C-contiguous matrices, without checking their shapes.

    ``a`` has shape (n, k), or (k, n) if ``transpose_a``. ``b`` has shape (k, m), or (m, k) if ``transpose_b``.
    ``total`` has shape (n, m).
    """

    def emit_code(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        a_array, b_array, result = (context.make_array(sig.args[i])(context, builder, args[i]) for i in (0, 2, 4))
        shapes = [cgutils.unpack_tuple(builder, matrix.shape) for matrix in (a_array, b_array, result)]
        integer_type = ir.IntType(8 * BLAS_INTEGER_SIZE)
        (a_rows, a_columns), (_, b_columns), (n, m) = (
            [builder.trunc(k, integer_type) for k in shape] for shape in shapes
        )
        a_flag, b_flag = (builder.select(args[i], ir.IntType(8)(ord("T")), ir.IntType(8)(ord("N"))) for i in (1, 3))
        inner_size, one = builder.select(args[1], a_rows, a_columns), context.get_constant(total.dtype, 1.0)
        # BLAS is column-major, so this computes totalᵀ += bᵀ aᵀ. Every argument is passed by pointer.
        arguments = [b_flag, a_flag, m, n, inner_size, one]
        arguments += [b_array.data, b_columns, a_array.data, a_columns, one, result.data, m]
        pointers = [
            argument if argument.type.is_pointer else cgutils.alloca_once_value(builder, argument)
            for argument in arguments
        ]
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, f"sb3_pg_{_GEMM_NAMES[total.dtype]}"),
            pointers,
        )
        return context.get_dummy_value()

    return types.none(a, types.boolean, b, types.boolean, total), emit_code
