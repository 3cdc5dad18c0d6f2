"""
Hooks that record the inputs of a block of code.

An audit hook reports opened files, directory listings, subprocesses and sockets. ``os.stat`` and ``os.environ`` raise
no audit events, so they are wrapped while the block runs. Native code raises none either, so ``sys.monitoring`` finds
the file paths that are in scope at each call site of the user's code.
"""

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import PurePath
from types import CodeType, FrameType, ModuleType
from typing import Any
from unittest.mock import patch

from sb3_pg.compare.storage import inputs, sources
from sb3_pg.compare.storage.fingerprint import is_library, iterate_identifiers

#: Modules that read only code, caches of code and system information. Modules have stamps of their own.
_INFRASTRUCTURE = tuple(
    f"{name}."
    for name in (
        *("importlib._bootstrap", "_frozen_importlib", "importlib.metadata", "linecache", "inspect", "tempfile"),
        *("platform", "sysconfig", "ctypes.util", "threadpoolctl", "numba", "llvmlite", "sb3_pg.jit"),
        *("stable_baselines3.common.logger", "torch.utils.tensorboard", "tensorboard"),
    )
)
#: Modules through which the user's code reads an environment variable or loads a shared library
_ACCESSORS = {__name__, "os", "collections.abc", "_collections_abc", "posixpath", "ntpath", "ctypes"}
_PROCESS_EVENTS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork", "os.forkpty"}
_PROCESS_EVENTS |= {"_posixsubprocess.fork_exec", "_winapi.CreateProcess"}
_EVENTS = {"open", "os.listdir", "os.scandir", "sqlite3.connect", "tempfile.mkdtemp", "tempfile.mkstemp"}
_EVENTS |= {"socket.connect", "socket.sendto", "ctypes.dlopen", "os.mkdir", *_PROCESS_EVENTS}
_SYSTEM_DIRECTORIES = ("/proc/", "/sys/", "/dev/")
_PACKAGE_DIRECTORY = f"{PurePath(__file__).parents[2]}{os.sep}"
_MAX_PATH_LENGTH = 4096

_active_recorder: InputRecorder | None = None
_last_recorder: InputRecorder | None = None
_thread_state = threading.local()


class InputRecorder:
    """Accumulate the inputs of all :meth:`record_inputs` blocks, because a module may cache them between blocks."""

    def __init__(self) -> None:
        self.stamps: inputs.Stamps = {}
        #: The user's modules whose code ran, and the identifiers in that code
        self.identifiers: set[str] = set()
        #: The installed packages that implement the environments. Their reads count as the user's do.
        self.env_packages: set[str] = set()
        self._file_versions: dict[str, tuple[int, ...]] = {}
        self._opened_paths: set[str] = set()
        self._written_paths: set[str] = set()
        self._temporary_paths: set[str] = set()
        self._working_directory = os.getcwd()
        self._unrelated_threads = set(threading.enumerate())

    @contextlib.contextmanager
    def record_inputs(self) -> Iterator[None]:
        """Record the current thread and the threads that it starts. The caller serializes these blocks."""
        global _active_recorder
        if _active_recorder is not None:
            yield
            return
        _install_audit_hook()
        self._unrelated_threads.discard(threading.current_thread())
        read_variable = type(os.environ).__getitem__

        def record_variable(environment: Any, name: Any) -> Any:
            _dispatch_to_recorder("_record_variable", name)
            return read_variable(environment, name)

        with (
            patch.object(os, "stat", _StatWrapper(os.stat)),
            patch.object(type(os.environ), "__getitem__", record_variable),
            _monitor_calls(self),
        ):
            _active_recorder = self
            try:
                yield
            finally:
                _active_recorder = None

    def has_file(self, value: Any) -> bool:
        """Return whether ``value`` is the path of a recorded file."""
        return issubclass(type(value), (str, bytes, PurePath)) and os.fsdecode(value) in self._file_versions

    def _add_input(self, kind: str, name: str) -> None:
        if (input_name := f"{kind} {name}") not in self.stamps:
            self.stamps[input_name] = inputs.compute_stamp(input_name)

    def _add_file(self, path: str) -> None:
        """Stamp the file at ``path``. If it is read with two different contents, its stamp is ``UNKNOWN``."""
        version: tuple[int, ...] = ()
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)
            version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if self._file_versions.get(path) != version:
            self._file_versions[path] = version
            stamp = inputs.compute_stamp(input_name := f"{inputs.FILE} {path}")
            if self.stamps.setdefault(input_name, stamp) != stamp:
                self.stamps[input_name] = inputs.UNKNOWN

    def _normalize_path(self, argument: Any) -> str | None:
        """Return the path of a data file, or None for a descriptor and for a temporary, system or library file."""
        if not isinstance(argument, (str, bytes, os.PathLike)):
            return None
        path = os.fsdecode(argument)
        absolute = ancestor = os.path.abspath(path)
        if absolute.startswith(_SYSTEM_DIRECTORIES) or sources.is_stdlib_file(absolute):
            return None
        is_package_path = "-packages" + os.sep in absolute or absolute.startswith(_PACKAGE_DIRECTORY)
        if is_package_path and (sources.get_release(absolute) or os.path.isdir(absolute)):
            return None
        while ancestor not in self._temporary_paths:
            if ancestor == (ancestor := os.path.dirname(ancestor)):
                # A relative path stays relative, because it names another file in another working directory.
                return path if os.getcwd() == self._working_directory else absolute
        return None

    def _is_called_by_user(self) -> bool:
        caller = next((name for name in _iterate_caller_modules() if name not in _ACCESSORS), "")
        return _is_user_module(caller) or caller.partition(".")[0] in self.env_packages

    def _record_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event.startswith("tempfile."):
            self._temporary_paths.add(os.path.abspath(os.fsdecode(arguments[0])))
        elif event == "ctypes.dlopen":
            if self._is_called_by_user():
                self._add_input(inputs.UNVERIFIABLE, f"shared library {arguments[0]}")
        elif _is_called_by_infrastructure():
            return
        elif event in _PROCESS_EVENTS:
            self._add_input(inputs.UNVERIFIABLE, "subprocess")
        elif event.startswith("socket."):
            self._add_input(inputs.UNVERIFIABLE, "network connection")
        elif path := self._normalize_path("." if arguments[0] is None else arguments[0]):
            if event == "open":
                self._record_open(path, arguments[2])
            elif event == "os.mkdir":  # An output directory
                self._written_paths.add(path)
                self.stamps.pop(f"{inputs.PATH} {path}", None)
            elif event != "sqlite3.connect":
                self._add_input(inputs.DIRECTORY, path)
            elif path != ":memory:":
                path = path.removeprefix("file:").partition("?")[0]
                self._add_file(path)
                self._add_file(f"{path}-wal")

    def _record_open(self, path: str, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._opened_paths.add(path)
            self._add_file(path)
        elif path not in self._opened_paths:  # An output, such as a log: its contents are not an input.
            self._written_paths.add(path)
            self._file_versions.pop(path, None)
            self.stamps.pop(f"{inputs.FILE} {path}", None)

    def _record_stat(self, argument: Any) -> None:
        if not _is_called_by_infrastructure() and (path := self._normalize_path(argument)):
            is_temporary_root = os.path.join(tempfile.gettempdir(), "").startswith(os.path.join(path, ""))
            if path not in self._written_paths and not is_temporary_root:
                self._add_input(inputs.PATH, path)
                self._record_candidate(path)

    def _record_candidate(self, value: Any) -> None:
        """Record ``value`` if it is the path of an existing data file, which native code may open."""
        if isinstance(value, (str, bytes)) and len(value) > _MAX_PATH_LENGTH:
            return
        if isinstance(value, (str, bytes, os.PathLike)) and os.path.isfile(value):
            path = self._normalize_path(value)
            if path and path not in self._written_paths and not path.endswith((".py", ".pyc")):
                self._add_file(path)

    def _record_variable(self, name: Any) -> None:
        if isinstance(name, (str, bytes)) and self._is_called_by_user():
            self._add_input(inputs.VARIABLE, os.fsdecode(name))

    def _record_code(self, frame: FrameType) -> None:
        self.identifiers.add(frame.f_globals["__name__"])
        self.identifiers.update(iterate_identifiers(frame.f_code))
        referenced = (frame.f_globals.get(name) for name in frame.f_code.co_names)
        self.identifiers.update(value.__name__ for value in referenced if type(value) is ModuleType)

    def _record_call(self, frame: FrameType, first_argument: Any) -> None:
        names = frame.f_code.co_names
        values = [first_argument, *frame.f_code.co_consts, *frame.f_locals.values(), *map(frame.f_globals.get, names)]
        for value in values:
            self._record_candidate(value)
            for owner in (value, *type(value).__mro__[:-1]):  # Such as self.path and settings.PATH
                with contextlib.suppress(AttributeError, TypeError):
                    attributes = object.__getattribute__(owner, "__dict__")
                    for name in attributes.keys() & names:
                        self._record_candidate(attributes[name])


def _dispatch_to_recorder(method_name: str, *arguments: Any) -> None:
    """Call a method of the active recorder, with the hooks disabled in this thread."""
    recorder = _active_recorder
    if recorder is None or getattr(_thread_state, "is_in_hook", False):
        return
    _thread_state.is_in_hook = True
    try:
        if threading.current_thread() not in recorder._unrelated_threads:
            getattr(recorder, method_name)(*arguments)
    except Exception as error:  # An exception in a hook would propagate into the user's code.
        recorder.stamps[f"{inputs.UNVERIFIABLE} input ({type(error).__name__})"] = inputs.UNKNOWN
    finally:
        _thread_state.is_in_hook = False


def _iterate_caller_modules() -> Iterator[str]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame.f_globals.get("__name__") or ""
        frame = frame.f_back


def _is_user_module(name: str) -> bool:
    return bool(name) and not is_library(name)


def _is_called_by_infrastructure() -> bool:
    for name in _iterate_caller_modules():
        if f"{name}.".startswith(_INFRASTRUCTURE):
            return True
        if _is_user_module(name):
            break
    return False


@cache
def _install_audit_hook() -> None:
    """Install the audit hook once, because Python cannot remove it. It is inactive outside a recording."""

    def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            _dispatch_to_recorder("_record_event", event, arguments)

    sys.addaudithook(handle_event)


class _StatWrapper:
    """A recording ``os.stat``. It equals the original, which ``shutil`` looks up in ``os.supports_fd``."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, path: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            _dispatch_to_recorder("_record_stat", path)
        return self._function(path, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)


@contextlib.contextmanager
def _monitor_calls(recorder: InputRecorder) -> Iterator[None]:
    """Monitor the user's calls in the block. Each callback disables its location, so it runs once per call site."""
    global _last_recorder
    monitoring, events = sys.monitoring, sys.monitoring.events
    tool_id = _reserve_tool_id()
    if tool_id is None:
        recorder.stamps[f"{inputs.UNVERIFIABLE} calls (no free sys.monitoring tool id)"] = inputs.UNKNOWN
        yield
        return

    def handle_start(code: CodeType, offset: int) -> Any:
        frame = sys._getframe(1)
        if _is_user_module(frame.f_globals.get("__name__") or ""):
            _dispatch_to_recorder("_record_code", frame)
            monitoring.set_local_events(tool_id, code, events.CALL)
        return monitoring.DISABLE

    def handle_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> Any:
        _dispatch_to_recorder("_record_call", sys._getframe(1), first_argument)
        # A call site that receives a path may receive another one later.
        is_path = _active_recorder is not None and _active_recorder.has_file(first_argument)
        return None if is_path else monitoring.DISABLE

    monitoring.register_callback(tool_id, events.PY_START, handle_start)
    monitoring.register_callback(tool_id, events.CALL, handle_call)
    if recorder is not _last_recorder:
        _last_recorder = recorder
        monitoring.restart_events()
    monitoring.set_events(tool_id, events.PY_START)
    try:
        yield
    finally:
        monitoring.set_events(tool_id, events.NO_EVENTS)


@cache
def _reserve_tool_id() -> int | None:
    """
    Reserve ``sys.monitoring`` tool id 4 or 3. Python assigns the others to debuggers, profilers and similar tools.
    """
    for tool_id in (4, 3):
        if sys.monitoring.get_tool(tool_id) is None:
            sys.monitoring.use_tool_id(tool_id, "sb3_pg")
            return tool_id
    return None
