"""Records: Python objects whose fields and methods compiled code can access.

The annotated fields of a record are scalars, arrays, other records, random generators or callbacks. They are stored in
one block of 64-bit words: a scalar by value, and the others by address. Compiled code receives a pointer to that block,
so passing a record has constant cost, and Python and compiled code share its values.

Every method is Python that Numba can compile. A method decorated with ``@kernel`` is compiled separately, cached on
disk, and called through a table, so a subclass can override it without recompiling its callers. Any other method is
inlined into its callers.

A record that contains another kind of object, such as an autograd tape, is not native. Its methods then run in the
interpreter.
"""

import ctypes
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, ClassVar, get_args, get_origin, get_type_hints

import numpy as np

from sb3_pg.jit import lowering, user_code
from sb3_pg.jit.arrays import ArraySpec
from sb3_pg.jit.constants import check_rule_constants
from sb3_pg.jit.kernel_table import get_kernel_table

#: The annotation of a field that is a Python function without arguments. Its exceptions propagate through kernels.
Callback = Callable[[], Any]
_RESERVED_ATTRIBUTES = (
    "dtype",
    "is_native",
    "is_linked",
    "words",
    "address",
    "int_words",
    "float_words",
    "entry_points",
    "_numba_type_",
)


def noop() -> None:
    """Do nothing. This is the default of a callback field, and compiled code skips the call."""


class RecordField:
    """The descriptor of one field. It stores the value in the instance's ``__dict__`` and encodes it in its words."""

    #: The number of 64-bit words that the field occupies.
    word_count = 1

    def __init__(self, name: str, word_offset: int, annotation: Any):
        self.name, self.word_offset, self.annotation = name, word_offset, annotation

    def create_default(self, dtype: np.dtype) -> Any:
        """Return the value of the field if the constructor receives none. ``dtype`` is that of the weights."""
        raise TypeError(f"Missing a value for the required field {self.name!r}")

    def encode_value(self, record: Record, value: Any) -> list[int]:
        """Return the ``word_count`` integers that represent ``value`` in compiled code."""
        raise NotImplementedError

    def __set__(self, record: Record, value: Any) -> None:
        for offset, word in enumerate(self.encode_value(record, value)):
            record.int_words[self.word_offset + offset] = word
        record.__dict__[self.name] = value


class _ScalarField(RecordField):
    def create_default(self, dtype: np.dtype) -> Any:
        return 0

    def __get__(self, record: Record | None, owner: type) -> Any:
        if record is None:
            return self
        return self.annotation((record.float_words if self.annotation is float else record.int_words)[self.word_offset])

    def __set__(self, record: Record, value: Any) -> None:
        words = record.float_words if self.annotation is float else record.int_words
        words[self.word_offset] = self.annotation(value)


def _format_array_type(array: np.ndarray) -> str:
    flags = f"writable={array.flags.writeable}, contiguous={array.flags.c_contiguous}"
    return f"a {array.ndim}-d array of {array.dtype} ({flags})"


class _ArrayField(RecordField):
    def __init__(self, name: str, word_offset: int, annotation: Any):
        super().__init__(name, word_offset, annotation)
        self.spec = get_args(annotation)[1]
        self.word_count = 1 + self.spec.ndim

    def create_default(self, dtype: np.dtype) -> Any:
        return np.zeros((0,) * self.spec.ndim, self.spec.dtype or dtype)

    def encode_value(self, record: Record, value: Any) -> list[int]:
        dtype, ndim = self.spec.dtype or record.dtype, self.spec.ndim
        is_array = isinstance(value, np.ndarray)
        is_valid = is_array and value.dtype == dtype and value.ndim == ndim and value.flags.c_contiguous
        if not (is_valid and (value.flags.writeable or self.spec.read_only)):
            actual = _format_array_type(value) if is_array else type(value).__name__
            raise TypeError(
                f"{self.name} must be a writable, contiguous {ndim}-d array of {np.dtype(dtype)}, got {actual}"
            )
        return [value.ctypes.data, *value.shape]


class _NestedRecordField(RecordField):
    def encode_value(self, record: Record, value: Any) -> list[int]:
        if (
            isinstance(value, self.annotation)
            and value.is_native
            and (value.supports_any_dtype or value.dtype == record.dtype)
        ):
            if record.is_linked:
                value.link()
            return [value.address]
        if record.is_native and self.name in vars(record):
            expected = f"a compilable {self.annotation.__name__} of {record.dtype}"
            raise TypeError(f"{self.name} of a compiled record must be {expected}, got {value!r}")
        record.is_native = False
        return [0]


class _GeneratorField(RecordField):
    word_count = 4

    def encode_value(self, record: Record, value: Any) -> list[int]:
        interface = value.bit_generator.ctypes
        functions = interface.next_uint64, interface.next_uint32, interface.next_double
        return [interface.state_address, *(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)]


class _CallbackField(RecordField):
    def create_default(self, dtype: np.dtype) -> Any:
        return noop

    def encode_value(self, record: Record, value: Any) -> list[int]:
        return [0 if value is noop else id(value)]


def _get_field_class(annotation: Any) -> type[RecordField] | None:
    """Return the descriptor class for ``annotation``, or None if compiled code cannot access such an attribute."""
    if get_origin(annotation) is Annotated and isinstance(get_args(annotation)[1], ArraySpec):
        return _ArrayField
    if isinstance(annotation, type) and issubclass(annotation, Record):
        return _NestedRecordField
    if annotation in (float, int, bool):
        return _ScalarField
    return {np.random.Generator: _GeneratorField, Callback: _CallbackField}.get(annotation)


def kernel[Function: Callable[..., Any]](method: Function) -> Function:
    """Mark a method as a separately compiled kernel. Its arguments and result must be annotated.

    A kernel that allocates or receives a new array must return an array, or use ``@mark_allocating``. It must
    not return an array field to Python, because the result would not own its memory.
    """
    name = method.__name__

    @wraps(method)
    def call_kernel(self: Record, *args: Any) -> Any:
        is_native = self.is_native
        for argument in args:
            is_native = is_native and getattr(argument, "is_native", True)
        if not is_native:
            return method(self, *args)
        for operand in (self, *args):
            if not getattr(operand, "is_linked", True):
                operand.link()
        return self.entry_points[name](self, *args)

    call_kernel.is_kernel = True  # type: ignore[attr-defined]
    return call_kernel  # type: ignore[return-value]


class Record:
    """The base class of all records.

    :param dtype: The dtype of the weights, and so of ``Vector`` and ``Matrix`` fields.
    :param values: The initial field values. By default a scalar is 0, an array is empty, and a callback does nothing.
    """

    #: A subclass appends its fields and kernels to those of its base class, so that their layouts are compatible.
    fields: ClassVar[dict[str, RecordField]] = {}
    kernel_names: ClassVar[list[str]] = []
    #: The size of the record in 64-bit words. Word 0 is the address of the kernel table.
    word_count: ClassVar[int] = 1
    #: The values that the class body assigns to fields.
    declared_values: ClassVar[dict[str, Any]] = {}
    #: The names of the fields that are saved and restored.
    persistent_fields: ClassVar[tuple[str, ...]] = ()
    #: Whether kernels are compiled with bounds checks. If not, each kernel must validate the shapes of its arguments.
    checks_bounds: ClassVar[bool] = True
    #: Whether no field depends on the dtype of the weights, so that a record of either dtype can contain this one.
    supports_any_dtype: ClassVar[bool] = False
    #: A prefix of the names of fields and methods, which compiled code omits.
    attribute_prefix: ClassVar[str] = ""
    #: Whether fast math is disabled, so that the kernels round as NumPy does.
    rounds_exactly: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.fields, cls.declared_values = dict(cls.fields), dict(cls.declared_values)
        annotations = get_type_hints(cls, include_extras=True)
        for name in inspect.get_annotations(cls):
            if field_class := _get_field_class(annotations[name]):
                if name in _RESERVED_ATTRIBUTES or hasattr(Record, name):
                    raise TypeError(f"{cls.__name__} cannot have a field named {name}: Record reserves that name")
                if name in vars(cls):
                    cls.declared_values[name] = vars(cls)[name]
                inherited_field = cls.fields.get(name)
                cls.fields[name] = field_class(
                    name, inherited_field.word_offset if inherited_field else cls.word_count, annotations[name]
                )
                cls.word_count += 0 if inherited_field else cls.fields[name].word_count
                setattr(cls, name, cls.fields[name])
        new_kernel_names = [
            name for name, value in vars(cls).items() if hasattr(value, "is_kernel") and name not in cls.kernel_names
        ]
        cls.kernel_names = [*cls.kernel_names, *new_kernel_names]

    @classmethod
    def get_user_functions(cls) -> list[Any]:
        """Return the methods that are defined outside sb3_pg, and the helper functions that they reference."""
        members = [value for base in cls.__mro__ for value in vars(base).values()]
        methods = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
        user_methods = [method for method in methods if not user_code.is_package_code(method)]
        helpers = [helper for method in user_methods for helper in user_code.find_helpers(method).values()]
        return [*user_methods, *helpers]

    def __init__(self, dtype: Any, **values: Any):
        self.dtype, self.is_native, self.is_linked = np.dtype(dtype), True, False
        self.words = np.zeros(self.word_count, np.int64)
        self.address = self.words.ctypes.data
        self.int_words, self.float_words = self.words.data, self.words.view(np.float64).data
        for name, field in self.fields.items():
            setattr(self, name, values.pop(name) if name in values else field.create_default(self.dtype))
        if values:
            raise TypeError(
                f"{type(self).__name__} has no field {next(iter(values))!r}. Its fields are {list(self.fields)}"
            )

    def link(self) -> None:
        """Store the address of the kernel table in this record and its nested records, and compile any user code."""
        for name, field in self.fields.items():
            if isinstance(field, _NestedRecordField) and not getattr(self, name).is_linked:
                getattr(self, name).link()
        cls: Any = type(self)
        self.entry_points = get_kernel_table(cls, np.dtype(np.float64) if cls.supports_any_dtype else self.dtype)
        check_rule_constants(cls)
        self.int_words[0] = self.entry_points.slots.ctypes.data
        self._numba_type_ = lowering.get_record_type(cls, self.dtype)
        self.is_linked = True

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the persistent fields by dotted name, such as ``"actor.step_rule.exp_avg"``. Arrays are not copied."""
        arrays = {}
        for name in self.persistent_fields:
            value = getattr(self, name)
            if isinstance(value, (np.ndarray, float, int)):
                arrays[name] = np.asarray(value)
            else:
                arrays.update({f"{name}.{key}": array for key, array in value.state_dict().items()})
        return arrays

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        """Copy the entries of ``state`` that match a field's name and shape, and leave the other fields unchanged.

        A collector that is rebuilt with other options relies on that. ``load`` validates a file's state first.
        """
        for name in self.persistent_fields:
            value = getattr(self, name)
            if not isinstance(value, (np.ndarray, float, int)):
                value.load_state_dict(extract_substate(state, name))
            elif isinstance(value, np.ndarray):
                if name in state and state[name].shape == value.shape:
                    value[...] = state[name]
            elif name in state and state[name].size == 1:
                setattr(self, name, state[name].item())

    def __getstate__(self) -> dict[str, Any]:
        # The words contain addresses in this process, so __setstate__ encodes them again.
        attributes = {name: value for name, value in vars(self).items() if name not in _RESERVED_ATTRIBUTES}
        return {**attributes, "dtype": self.dtype, **{name: getattr(self, name) for name in self.fields}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Record.__init__(self, state["dtype"], **{name: state[name] for name in self.fields})
        vars(self).update({name: value for name, value in state.items() if name not in self.fields})


def extract_substate(state: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    """Return the entries of ``state`` whose keys start with ``name`` and a dot, without that prefix."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
