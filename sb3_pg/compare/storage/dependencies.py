"""
Track the inputs and module values that the runs of one comparison depend on.

A module is stamped with the values that it had before the comparison first created an environment. Changes that the
environments then make, such as filling a cache, are determined by those values and by the recorded inputs.
"""

import contextlib
import os
import pickle
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType
from typing import Any

from sb3_pg.compare.storage import inputs, sources
from sb3_pg.compare.storage.fingerprint import ValueDigester, compute_fingerprint, is_library
from sb3_pg.compare.storage.input_hooks import InputRecorder
from sb3_pg.compare.storage.module_values import ModuleSnapshot, take_snapshot
from sb3_pg.compare.storage.value_transfer import ValueTransfer

_VALUES_PREFIX = "values of "
_NOT_IMPORTED = "not imported"
#: Of these packages, only the modules that define an environment's classes are tracked.
_FRAMEWORKS = ("gymnasium", "sb3_pg")
#: A comparison changes process-wide state: Gymnasium's registry, ``sys.stdout``, random generators and rcParams.
_COMPARISON_LOCK = threading.RLock()


@dataclass
class _SideEffects:
    """The values of one module that a comparison changed in this process, and the inputs that it had read."""

    initial_snapshot: ModuleSnapshot
    digests_after: dict[str, str | None]
    stamps: inputs.Stamps


_side_effects: dict[str, _SideEffects] = {}
_tracker: DependencyTracker | None = None


class DependencyTracker:
    """Collect dependencies in the script's process. Each worker continues with a copy."""

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self.recorder = InputRecorder()
        self._snapshots: dict[str, ModuleSnapshot] = {}
        #: Module name -> the stamp of its values, and the identifiers that they refer to
        self._modules: dict[str, tuple[str, set[str]]] = {}
        self._examined_names: set[str] = set()
        #: Module name -> the inputs of an earlier comparison that it may have cached. ``""`` stands for any module.
        self._inherited_stamps: dict[str, inputs.Stamps] = {}
        self._transfer: ValueTransfer | None = None
        self.is_planning = True

    def capture_modules(self) -> None:
        """Take a snapshot of each of the user's modules that has none yet."""
        for name in sorted(sys.modules.keys() - self._examined_names):
            self._examined_names.add(name)
            module = sys.modules.get(name)
            if type(module) is ModuleType and name not in ("__main__", "__mp_main__") and module.__name__ == name:
                if not is_library(name):
                    self._capture_module(module)

    def _capture_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in self._modules:
            return
        snapshot = self._exclude_side_effects(take_snapshot(module))
        self._snapshots[name] = snapshot
        is_native = not is_library(name) and str(vars(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
        stamp = inputs.UNKNOWN if snapshot.opaque_keys or is_native else compute_fingerprint(snapshot.digests)
        self._modules[name] = stamp, snapshot.identifiers

    def _exclude_side_effects(self, snapshot: ModuleSnapshot) -> ModuleSnapshot:
        """Restore the digests of values that only an earlier comparison changed, and reset stale caches."""
        name = snapshot.module.__name__
        effects = _side_effects.get(name)
        if effects is None or effects.initial_snapshot.module is not snapshot.module:
            return snapshot
        initial_snapshot = effects.initial_snapshot
        keys = [key for key, digest in effects.digests_after.items() if snapshot.digests.get(key) == digest]
        stamps = {key: stamp for key, stamp in effects.stamps.items() if not key.startswith(inputs.UNVERIFIABLE)}
        if any(inputs.compute_stamp(key) != stamp for key, stamp in stamps.items()):
            for key in keys:
                with contextlib.suppress(AttributeError, TypeError):  # A read-only attribute
                    initial_snapshot.restore_value(key)
            snapshot = take_snapshot(snapshot.module)
            if any(snapshot.digests.get(key) != initial_snapshot.digests.get(key) for key in keys):
                self._inherited_stamps[name] = stamps
            return snapshot
        for key in keys:
            if key in initial_snapshot.digests:
                snapshot.digests[key], snapshot.values[key] = (
                    initial_snapshot.digests[key],
                    initial_snapshot.values[key],
                )
            else:
                del snapshot.digests[key], snapshot.values[key]
        if keys:
            self._inherited_stamps[name] = effects.stamps
        return snapshot

    def add_roots(self, roots: list[Any]) -> None:
        """Track the modules that ``roots`` refer to: the factories, classes and hyperparameters of the runs."""
        digester = ValueDigester()
        digester.compute_digest(roots)
        self.recorder.identifiers |= digester.collect_identifiers()
        for type_name in digester.opaque_types:
            self.recorder.stamps[f"{inputs.UNVERIFIABLE} {type_name} object"] = inputs.UNKNOWN

    def add_library_class(self, env_class: type) -> None:
        """Track the constants of the installed modules that implement ``env_class``."""
        names = {base.__module__ for base in env_class.__mro__ if is_library(base.__module__)}
        names = {name for name in names if name.partition(".")[0] not in sys.stdlib_module_names}
        packages = {name.partition(".")[0] for name in names} - set(_FRAMEWORKS)
        self.recorder.env_packages |= packages
        names.update(name for name in list(sys.modules) if name.partition(".")[0] in packages)
        for name in names:
            if type(module := sys.modules.get(name)) is ModuleType and module.__name__ == name:
                self._capture_module(module)
                self.recorder.identifiers.add(name)

    def save_side_effects(self) -> None:
        """Store how the modules differ from their snapshots, for the next comparison in this process."""
        for name in self.find_reachable_modules() & self._snapshots.keys():
            initial_snapshot = self._snapshots[name]
            after = take_snapshot(initial_snapshot.module).digests
            changed = {
                key: after.get(key)
                for key in initial_snapshot.digests | after
                if after.get(key) != initial_snapshot.digests.get(key)
            }
            _side_effects.pop(name, None)
            if changed:
                stamps = self._inherited_stamps.get(name, {}) | self.recorder.stamps
                _side_effects[name] = _SideEffects(initial_snapshot, changed, stamps)

    def find_reachable_modules(self, other_names: Iterable[str] = ()) -> set[str]:
        """Return the modules that the executed code and the roots name, directly or through other modules' values."""
        identifiers, candidates = set(self.recorder.identifiers), {*self._modules, *other_names}
        reachable: set[str] = set()
        while new_names := {name for name in candidates - reachable if {name, name.rpartition(".")[2]} & identifiers}:
            reachable |= new_names
            identifiers.update(*(self._modules[name][1] for name in new_names & self._modules.keys()))
        return reachable

    def get_stamps(self, module_stamps: sources.SourceStamps) -> sources.SourceStamps:
        """Return the input and value stamps of the latest run, in a process with the modules ``module_stamps``."""
        user_modules = [name for name, (_, file) in module_stamps.items() if file and not is_library(name)]
        stamps: inputs.Stamps = {}
        for name in self.find_reachable_modules(user_modules):
            stamps |= self._inherited_stamps.get(name, {})
            stamps[_VALUES_PREFIX + name] = self._modules[name][0] if name in self._modules else _NOT_IMPORTED
        stamps |= self._inherited_stamps.get("", {}) | self.recorder.stamps
        stamps |= {f"{inputs.UNVERIFIABLE} {key}": inputs.UNKNOWN for key in self.get_untransferred_keys()}
        return {name: [stamp, ""] for name, stamp in sorted(stamps.items())}

    def get_untransferred_keys(self) -> list[str]:
        """Return the keys whose values could not be pickled, and so differ between the script and this worker."""
        failures = self._transfer.failures if self._transfer else {}
        return [f"{name}.{key}" for name in sorted(self.find_reachable_modules()) for key in failures.get(name, [])]

    def compute_stamp(self, name: str) -> str:
        """Compute the current stamp of a dependency that :meth:`get_stamps` returned."""
        if not name.startswith(_VALUES_PREFIX):
            return inputs.compute_stamp(name)
        module_name = name.removeprefix(_VALUES_PREFIX)
        if is_library(module_name) and module_name in sys.modules:
            self._capture_module(sys.modules[module_name])
        return self._modules[module_name][0] if module_name in self._modules else _NOT_IMPORTED

    def serialize(self) -> bytes:
        """Pickle the tracker for :func:`install_tracker` in a worker that is not a fork of this process."""
        transfer = ValueTransfer([snapshot.module for snapshot in self._snapshots.values()])
        recorded = self.recorder.stamps, self.recorder.identifiers, self.recorder.env_packages
        state = self._modules, self._inherited_stamps, recorded, transfer
        return self.id.encode() + pickle.dumps(state)


def get_tracker() -> DependencyTracker:
    """Return the tracker of the active comparison, or a new tracker outside a comparison."""
    if _tracker is not None:
        return _tracker
    tracker = DependencyTracker()
    tracker.is_planning = False
    return tracker


def install_tracker(serialized: bytes) -> None:
    """In a worker, continue from the script's tracker and set the script's module values."""
    global _tracker
    if _tracker is not None and serialized.startswith(_tracker.id.encode()):
        return
    previous, tracker = _tracker, DependencyTracker()
    tracker.id, tracker.is_planning = serialized[: len(tracker.id)].decode(), False
    recorder, state = tracker.recorder, pickle.loads(serialized[len(tracker.id) :])
    tracker._modules, tracker._inherited_stamps, recorded, transfer = state
    recorder.stamps, recorder.identifiers, recorder.env_packages = recorded
    if previous is not None:  # A cluster's worker may have cached the inputs of its earlier comparisons.
        tracker._inherited_stamps[""] = previous._inherited_stamps.get("", {}) | previous.recorder.stamps
    _tracker, tracker._transfer = tracker, transfer
    transfer.install()


@contextlib.contextmanager
def track_dependencies() -> Iterator[DependencyTracker]:
    """Activate a new tracker in the block. Comparisons in other threads wait until it ends."""
    global _tracker
    with _COMPARISON_LOCK:
        previous, _tracker = _tracker, (tracker := DependencyTracker())
        try:
            tracker.capture_modules()
            yield tracker
        finally:
            _tracker = previous
            tracker.save_side_effects()


@contextlib.contextmanager
def record_inputs() -> Iterator[None]:
    """Record the inputs of a block that creates or runs environments."""
    tracker = get_tracker()
    if tracker.is_planning:
        tracker.capture_modules()
    with tracker.recorder.record_inputs():
        yield


def _reset_lock() -> None:
    global _COMPARISON_LOCK
    _COMPARISON_LOCK = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
