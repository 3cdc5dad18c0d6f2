"""Send the script's module values to a worker that is not a fork, and set them as the worker imports each module."""

import os
import socket
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import cloudpickle

from sb3_pg.compare.storage.fingerprint import CACHE_WRAPPER_TYPE, is_library
from sb3_pg.compare.storage.module_values import ABSENT, copy_contents, set_value, take_snapshot


class ValueTransfer:
    """The pickled values of ``modules``. In a worker it is also an import hook."""

    def __init__(self, modules: list[ModuleType]) -> None:
        self._host = socket.gethostname()
        #: Module name -> key -> the digest, and the pickle unless the value has none
        self._values: dict[str, dict[str, tuple[str, bytes | None]]] = {}
        #: Module name -> the keys that could not be set in this worker
        self.failures: dict[str, list[str]] = {}
        for module in modules:
            snapshot = take_snapshot(module)
            self._values[module.__name__] = {
                key: (digest, _pickle_value(snapshot.values[key][0])) for key, digest in snapshot.digests.items()
            }

    def install(self) -> None:
        """Set the values of the imported modules, and replace the import hook of an earlier comparison."""
        for previous in [finder for finder in sys.meta_path if isinstance(finder, ValueTransfer)]:
            sys.meta_path.remove(previous)
            for name in previous._values.keys() - self._values.keys():
                if not is_library(name):
                    sys.modules.pop(name, None)
        imported_names = [name for name in self._values if name in sys.modules]
        sys.meta_path.insert(0, self)
        for name in imported_names:
            self.apply_values(sys.modules[name])

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Return the spec that the other finders return, with a loader that also sets the values."""
        if name in self._values:
            for finder in sys.meta_path:
                if finder is not self and (spec := finder.find_spec(name, path, target)):
                    if spec.loader is not None:
                        spec.loader = _ValueLoader(spec.loader, self)  # type: ignore[assignment]
                    return spec
        return None

    def apply_values(self, module: ModuleType) -> None:
        """Set each value of ``module`` that differs from the script's."""
        snapshot = take_snapshot(module)
        for key, (digest, pickled) in self._values[module.__name__].items():
            if snapshot.digests.get(key) == digest:
                continue
            current = snapshot.values.get(key, (ABSENT, None))[0]
            try:
                value = cloudpickle.loads(pickled or b"")
                if value is current and isinstance(current, CACHE_WRAPPER_TYPE):
                    current.cache_clear()
                elif not (self._is_local_path(current, value) or copy_contents(value, current)):
                    set_value(module, key, value)
            except Exception:
                self.failures.setdefault(module.__name__, []).append(key)

    def _is_local_path(self, current: Any, value: Any) -> bool:
        """Return whether ``current`` is this machine's counterpart of the path ``value`` on the script's machine."""
        if self._host == socket.gethostname() or not all(isinstance(x, (str, os.PathLike)) for x in (current, value)):
            return False
        return os.path.isabs(value) and os.path.exists(current) and not os.path.exists(value)


def _pickle_value(value: Any) -> bytes | None:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:
        return None


class _ValueLoader:
    """Delegate to ``loader``, and apply ``transfer`` after the module has executed."""

    def __init__(self, loader: Any, transfer: ValueTransfer) -> None:
        self._loader, self._transfer = loader, transfer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._transfer.apply_values(module)
