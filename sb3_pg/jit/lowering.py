"""Registers records as a Numba type, through its low-level extension API. ``records.py`` describes their layout."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, imputils, types, utils
from numba.core.typeconv import Conversion
from numba.core.typing import templates
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_builtin,
    lower_cast,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)

from sb3_pg.jit.compiler import create_dispatcher
from sb3_pg.jit.compiler_lock import compute_once
from sb3_pg.jit.errors import COMPILER_ERRORS
from sb3_pg.jit.user_code import bind_compiled_helpers, is_package_code

_WORD_TYPE = ir.IntType(64)
_SCALAR_TYPES = {float: types.float64, int: types.int64, bool: types.boolean, type(None): types.none}
_GENERATOR_TYPE = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
_BIT_GENERATOR_TYPE = types.NumPyRandomBitGeneratorType("bit_generator")


class NestedCompilationError(Exception):
    """Wraps the compilation error of a user's method as its ``__cause__``.

    Numba would catch an error of its own classes, and nest it in the error of each caller.
    """


class RecordType(types.Type):
    """The Numba type of a record class with one weight dtype. A value is a pointer to the record's words."""

    def __init__(self, cls: Any, dtype: np.dtype):
        self.cls, self.weight_dtype = cls, dtype
        super().__init__(f"{cls.__module__}.{cls.__qualname__}[{dtype}]")

    @property
    def key(self) -> Any:
        return self.cls, self.weight_dtype

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by name, because some classes are created at run time. Unpickling an unknown name raises KeyError."""
        return _get_record_type_by_name, (self.name,)

    def get_method_dispatcher(self, name: str) -> Any:
        """Return the dispatcher of a method that is compiled into its callers."""
        return get_method_dispatcher(self.cls, name)

    def can_convert_to(self, typingctx: Any, other: Any) -> Any:
        is_subtype = (
            isinstance(other, RecordType)
            and issubclass(self.cls, other.cls)
            and self.weight_dtype == other.weight_dtype
        )
        return Conversion.safe if is_subtype else None


_RECORD_TYPES: dict[str, RecordType] = {}


def _get_record_type_by_name(name: str) -> RecordType:
    return _RECORD_TYPES[name]


@compute_once
def get_record_type(cls: Any, dtype: np.dtype) -> RecordType:
    """Return the Numba type of the record class ``cls``, and register it for unpickling."""
    record_type = RecordType(cls, np.dtype(np.float64) if cls.supports_any_dtype else dtype)
    _RECORD_TYPES[record_type.name] = record_type
    return record_type


def get_numba_type(annotation: Any, dtype: np.dtype) -> Any:
    """Return the Numba type for ``annotation``, or None for a callback. ``dtype`` is that of the weights."""
    if get_origin(annotation) is Annotated:
        spec = get_args(annotation)[1]
        return types.Array(numba.from_dtype(np.dtype(spec.dtype or dtype)), spec.ndim, "C", readonly=spec.read_only)
    if annotation is np.random.Generator:
        return _GENERATOR_TYPE
    return get_record_type(annotation, dtype) if hasattr(annotation, "kernel_names") else _SCALAR_TYPES.get(annotation)


@compute_once
def get_kernel_signature(cls: Any, name: str, dtype: np.dtype) -> Any:
    """Return the signature of kernel ``name`` from its first declaration, so that all overrides share it."""
    declaration = next(inspect.unwrap(vars(base)[name]) for base in reversed(cls.__mro__) if name in vars(base))
    annotations = get_type_hints(declaration, include_extras=True)
    return_type = get_numba_type(annotations.pop("return"), dtype)
    return return_type(
        get_record_type(cls, dtype), *(get_numba_type(annotation, dtype) for annotation in annotations.values())
    )


def has_only_scalar_arguments(signature: Any) -> bool:
    return all(value_type in _SCALAR_TYPES.values() for value_type in signature.args[1:])


@register_model(RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, dmm: Any, fe_type: RecordType):
        super().__init__(dmm, fe_type, _WORD_TYPE.as_pointer())


@unbox(RecordType)
def _unbox_record(typ: RecordType, obj: Any, c: Any) -> NativeValue:
    address = c.pyapi.object_getattr_string(obj, "address")
    words = c.builder.bitcast(c.pyapi.long_as_voidptr(address), _WORD_TYPE.as_pointer())
    c.pyapi.decref(address)
    return NativeValue(words)


@lower_cast(RecordType, RecordType)
def _cast_to_base(context: Any, builder: Any, source: RecordType, target: RecordType, words: Any) -> Any:
    return words


# Fields


def _get_word_pointer(builder: Any, words: Any, word_offset: int, value_type: Any = _WORD_TYPE) -> Any:
    return builder.bitcast(builder.gep(words, [_WORD_TYPE(word_offset)]), value_type.as_pointer())


def create_borrowed_array(context: Any, builder: Any, value_type: Any, data: Any, shape: list[Any]) -> Any:
    """Emit a C-contiguous array over ``data`` with no ``meminfo``, so that it needs no reference counting."""
    strides = [_WORD_TYPE(context.get_abi_sizeof(context.get_data_type(value_type.dtype)))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(value_type)(context, builder)
    context.populate_array(
        array, data=data, shape=shape, strides=strides[: len(shape)], itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()


def _load_array(context: Any, builder: Any, value_type: Any, words: Any, word_offset: int) -> Any:
    """Emit a borrowed array from the pointer and shape at ``word_offset``. The Python record owns the memory."""
    data = builder.load(
        _get_word_pointer(builder, words, word_offset, context.get_data_type(value_type.dtype).as_pointer())
    )
    shape = [builder.load(_get_word_pointer(builder, words, word_offset + 1 + axis)) for axis in range(value_type.ndim)]
    return create_borrowed_array(context, builder, value_type, data, shape)


def _load_generator(context: Any, builder: Any, words: Any, word_offset: int) -> Any:
    bit_generator = cgutils.create_struct_proxy(_BIT_GENERATOR_TYPE)(context, builder)
    for offset, name in enumerate(("state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double")):
        setattr(bit_generator, name, builder.load(_get_word_pointer(builder, words, word_offset + offset)))
    generator = cgutils.create_struct_proxy(_GENERATOR_TYPE)(context, builder)
    generator.bit_generator = bit_generator._getvalue()
    return generator._getvalue()


@lower_getattr_generic(RecordType)
def _load_field(context: Any, builder: Any, record_type: RecordType, words: Any, name: str) -> Any:
    field = record_type.cls.fields[record_type.cls.attribute_prefix + name]
    value_type = get_numba_type(field.annotation, record_type.weight_dtype)
    if isinstance(value_type, types.Array):
        return _load_array(context, builder, value_type, words, field.word_offset)
    if value_type == _GENERATOR_TYPE:
        return _load_generator(context, builder, words, field.word_offset)
    if value_type == types.boolean:
        return cgutils.as_bool_bit(builder, builder.load(_get_word_pointer(builder, words, field.word_offset)))
    return builder.load(_get_word_pointer(builder, words, field.word_offset, context.get_value_type(value_type)))


@lower_setattr_generic(RecordType)
def _store_field(context: Any, builder: Any, sig: Any, args: Any, name: str) -> None:
    (record_type, actual_type), (words, value) = sig.args, args
    field = record_type.cls.fields[record_type.cls.attribute_prefix + name]
    if record_type.cls.attribute_prefix:
        raise errors.TypingError(
            f"it sets self.{name}, but parameters are read-only. Store mutable values in the state"
        )
    if field.annotation not in _SCALAR_TYPES:
        raise errors.TypingError(f"it rebinds the field {name}. Assign to its elements instead, as in {name}[:] = ...")
    value = context.cast(builder, value, actual_type, _SCALAR_TYPES[field.annotation])
    value = builder.zext(value, _WORD_TYPE) if field.annotation is bool else value
    builder.store(value, _get_word_pointer(builder, words, field.word_offset, value.type))


# Calls


def _call_kernel(context: Any, builder: Any, sig: Any, args: Any, name: str) -> Any:
    """Emit an indirect call of kernel ``name`` through the record's ``KernelTable``, and propagate its exceptions."""
    if isinstance(sig.return_type, types.Array) and not context.enable_nrt:
        raise TypeError(f"{name} returns an array, so a kernel that calls it must be decorated with @mark_allocating")
    convention = context.call_conv
    kernel_table = builder.load(_get_word_pointer(builder, args[0], 0, _WORD_TYPE.as_pointer()))
    pointer_type = convention.get_function_type(sig.return_type, sig.args).as_pointer()
    word_offset = 2 * sig.args[0].cls.kernel_names.index(name)
    slot = _get_word_pointer(builder, kernel_table, word_offset, pointer_type)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(slot))):
        _emit_python_call(context, builder, _load_object(builder, kernel_table, word_offset + 1))
    function = builder.load(slot)
    status, result = convention.call_function(builder, function, sig.return_type, sig.args, args)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return imputils.impl_ret_new_ref(context, builder, sig.return_type, result)


def _load_object(builder: Any, words: Any, word_offset: int) -> Any:
    return builder.load(_get_word_pointer(builder, words, word_offset, cgutils.voidptr_t))


def _emit_python_call(context: Any, builder: Any, function: Any) -> None:
    """Emit a call of a Python function without arguments. This is safe because kernels never release the GIL."""
    python_api = context.get_python_api(builder)
    result = python_api.call_function_objargs(function, [])
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
        context.call_conv.return_exc(builder)
    python_api.decref(result)


def _call_python(context: Any, builder: Any, sig: Any, args: Any, name: str) -> Any:
    """Emit a call of the callback field ``name``."""
    callback = _load_object(builder, args[0], sig.args[0].cls.fields[name].word_offset)
    with builder.if_then(cgutils.is_not_null(builder, callback)):
        _emit_python_call(context, builder, callback)
    return context.get_dummy_value()


@compute_once
def get_method_dispatcher(cls: Any, name: str) -> Any:
    """Return the dispatcher of a method that is not a kernel. It is inlined into its callers."""
    create_method_dispatcher = partial(
        create_dispatcher,
        checks_bounds=cls.checks_bounds,
        use_refcounting=True,
        exact_rounding=cls.rounds_exactly,
        python_callable=False,
        inlined=True,
    )
    return create_method_dispatcher(bind_compiled_helpers(getattr(cls, name), create_method_dispatcher))


def _get_method_type(cls: Any, name: str) -> Any:
    return types.Dispatcher(get_method_dispatcher(cls, name))


def _borrow_argument(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """Remove the ``meminfo`` of an array argument, to avoid reference counting. The caller keeps it alive."""
    if not isinstance(value_type, types.Array):
        return value
    array = context.make_array(value_type)(context, builder, value)
    array.meminfo = array.meminfo.type(None)
    return array._getvalue()


def _call_method(context: Any, builder: Any, sig: Any, args: Any, name: str) -> Any:
    method = _get_method_type(sig.args[0].cls, name)
    call = context.get_function(method, method.get_call_type(context.typing_context, sig.args, {}))
    context.add_linking_libs(getattr(call, "libs", ()))
    if isinstance(sig.return_type, (types.Number, types.NoneType)):  # The result cannot reference an argument.
        args = [
            _borrow_argument(context, builder, value_type, value)
            for value_type, value in zip(sig.args, args, strict=True)
        ]
    return call(builder, args)


def _check_arguments(typing_context: Any, name: str, actual_types: Any, expected_types: Any) -> None:
    """Raise ``TypingError`` unless the arguments match the signature of kernel ``name``. Numba does not check it."""
    if len(actual_types) != len(expected_types):
        raise errors.TypingError(f"{name} takes {len(expected_types)} arguments, got {len(actual_types)}")
    for index, (actual, expected) in enumerate(zip(map(types.unliteral, actual_types), expected_types, strict=True), 1):
        if typing_context.can_convert(actual, expected) is None:
            raise errors.TypingError(f"argument {index} of {name} must be {expected}, got {actual}")


@compute_once
def _get_bound_method_type(record_type: RecordType, name: str) -> Any:
    """Register the call of ``record.name``, which is a callback, kernel or method, and return its Numba type."""
    emit_call: Callable[..., Any]
    emit_call = (
        _call_python
        if name in record_type.cls.fields
        else _call_kernel
        if name in record_type.cls.kernel_names
        else _call_method
    )

    class RecordCallTemplate(templates.AbstractTemplate):
        key = (record_type, name)

        def generic(self, args: Any, kws: Any) -> Any:
            if emit_call is _call_python:
                return templates.signature(types.none, recvr=record_type)
            if emit_call is _call_kernel:
                kernel_signature = get_kernel_signature(record_type.cls, name, record_type.weight_dtype)
                if not kws:
                    _check_arguments(self.context, name, args, kernel_signature.args[1:])
                return (
                    None
                    if kws
                    else templates.signature(
                        kernel_signature.return_type, *kernel_signature.args[1:], recvr=record_type
                    )
                )
            args = tuple(map(types.unliteral, args))
            try:
                sig = _get_method_type(record_type.cls, name).get_call_type(self.context, (record_type, *args), kws)
            except COMPILER_ERRORS as error:
                if is_package_code(getattr(record_type.cls, name)):  # The caller is at fault; Numba adds its line.
                    raise
                raise NestedCompilationError from error
            return sig.replace(pysig=utils.pysignature(getattr(record_type.cls, name))).as_method()

    lower_builtin(RecordCallTemplate.key, RecordType, types.VarArg(types.Any))(partial(emit_call, name=name))
    numba.core.registry.cpu_target.target_context.refresh()
    return types.BoundFunction(RecordCallTemplate, record_type)


@infer_getattr
class _RecordAttributeTemplate(templates.AttributeTemplate):
    key = RecordType

    def generic_resolve(self, typ: RecordType, name: str) -> Any:  # type: ignore[override]
        name = typ.cls.attribute_prefix + name
        if name in typ.cls.fields:
            value_type = get_numba_type(typ.cls.fields[name].annotation, typ.weight_dtype)
            return _get_bound_method_type(typ, name) if value_type is None else value_type
        return _get_bound_method_type(typ, name) if inspect.isfunction(getattr(typ.cls, name, None)) else None
