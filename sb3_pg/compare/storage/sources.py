"""
Stamp the modules that a run loaded, and detect changes to them.

A module's stamp is the name and version of its distribution, or else a digest of its file. A run records every module
in its process, used or not, so invalidation is conservative.
"""

import contextlib
import hashlib
import os
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from sb3_pg.compare.storage import inputs

#: Module name -> its stamp and, unless it is a library's, its file. A name with a space is another dependency, such
#: as ``"file prices.csv"``.
SourceStamps = dict[str, list[str]]

_STDLIB_DIRECTORY = sysconfig.get_path("stdlib") + os.sep
#: Each module's digest when it was first seen. A reload gives it a new spec.
_import_time_digests: dict[str, tuple[ModuleSpec, str]] = {}
#: The modules and the result of the last call of ``stamp_loaded_modules``
_last_modules: dict[str, ModuleType] = {}
_last_sources: SourceStamps = {}
#: Modules that were imported for something other than the runs
_untracked_modules: set[str] = set()


def stamp_loaded_modules(since: float = float("inf")) -> SourceStamps:
    """
    Stamp the modules of this process with their contents at import time.

    The main script is excluded: it changes with every new seed or algorithm, and its classes are digested by value.

    :param since: A Unix time. A newly seen module that was modified after it gets the stamp ``UNKNOWN``.
    """
    global _last_modules, _last_sources
    modules = sys.modules.copy()
    # Scanning thousands of modules would add 10% to a short run, and most runs import nothing.
    if modules == _last_modules and all(
        _get_file_spec(modules[name]) is _import_time_digests[name][0]
        for name in _list_file_stamped_modules(_last_sources)
    ):
        return dict(_last_sources)
    sources: SourceStamps = {}
    releases = set()
    for name, module in sorted(modules.items()):
        spec = _get_file_spec(module)
        if spec is None or spec.name != name or spec.origin is None or is_stdlib_file(spec.origin):
            continue
        if not (release := _get_module_release(name, spec.origin)):
            sources[name] = [_get_import_time_digest(spec, spec.origin, since), spec.origin]
        elif release not in releases:
            releases.add(release)
            sources[name] = [release, ""]
    _last_modules, _last_sources = modules, sources
    return dict(sources)


def _list_file_stamped_modules(sources: SourceStamps) -> list[str]:
    """Return the modules whose stamp is a file digest."""
    return [name for name, (_, file) in sources.items() if file]


@contextlib.contextmanager
def exclude_imports() -> Iterator[None]:
    """Record the modules that the block imports, for :func:`unload_excluded_modules`."""
    previous_modules = set(sys.modules)
    try:
        yield
    finally:
        _untracked_modules.update(sys.modules.keys() - previous_modules)


def unload_excluded_modules(required_modules: set[str]) -> None:
    """
    In a forked worker, unload the user's modules that :func:`exclude_imports` recorded, except ``required_modules``.
    """
    for name in (_untracked_modules - required_modules) & sys.modules.keys():
        spec = _get_file_spec(sys.modules[name])
        if spec and spec.origin and not (is_stdlib_file(spec.origin) or find_dist_info(spec.origin)):
            if name.partition(".")[0] != "sb3_pg":
                del sys.modules[name]


class SourceChangeDetector:
    """
    Compare recorded stamps with this machine's current code and inputs. Each file is read once.

    :param compute_stamp: Returns the current stamp of a dependency that is not a module
    """

    def __init__(self, compute_stamp: Callable[[str], str] = inputs.compute_stamp) -> None:
        self._get_current_stamp = cache(
            lambda name, file: compute_stamp(name) if " " in name else _compute_module_stamp(name, file)
        )

    def find_changed(self, sources: SourceStamps) -> list[str]:
        """Return the dependencies that differ from their stamps, ignoring libraries that are not installed locally."""
        return [
            name
            for name, (stamp, file) in sources.items()
            if stamp == inputs.UNKNOWN or self._get_current_stamp(name, file) not in (stamp, None)
        ]


def is_stdlib_file(file: str) -> bool:
    """Return whether ``file`` belongs to the standard library."""
    return file.startswith(_STDLIB_DIRECTORY) and "-packages" + os.sep not in file


@cache
def find_dist_info(file: str) -> Path | None:
    """Return the ``.dist-info`` directory whose RECORD lists ``file``, or None, as for an editable install."""
    directory = file
    while directory != (directory := os.path.dirname(directory)):
        if dist_info := _index_installed_files(directory).get(file[len(directory) + 1 :].replace(os.sep, "/")):
            return dist_info
    return None


@cache
def _index_installed_files(directory: str) -> dict[str, Path]:
    """Map each relative path in the RECORD files of ``directory`` to its ``.dist-info`` directory."""
    records = Path(directory).glob("*.dist-info/RECORD")
    record_lines = ((record.parent, record.read_text("utf-8").splitlines()) for record in records)
    return {line.partition(",")[0]: dist_info for dist_info, lines in record_lines for line in lines}


def get_release(file: str) -> str:
    """Return the name and version of the distribution that installed the data file ``file``, or an empty string."""
    return _get_module_release("", file)


@cache
def _get_module_release(name: str, file: str) -> str:
    """Return a distribution's name and version, or "" for a local or git install, whose files can change."""
    dist_info = find_dist_info(file)
    if dist_info is None or name.partition(".")[0] == "sb3_pg" or (dist_info / "direct_url.json").exists():
        return ""
    return dist_info.stem


def _get_file_spec(module: object) -> ModuleSpec | None:
    """Return the spec of a module that has a file. Read ``__dict__``, so that a lazy module is not loaded."""
    if not issubclass(type(module), ModuleType):
        return None
    spec = object.__getattribute__(module, "__dict__").get("__spec__")
    return spec if spec is not None and spec.has_location else None


def _digest_file(file: str) -> str:
    """Digest the contents of ``file``, or of the zip archive that contains it."""
    for path in (Path(file), *Path(file).parents):
        if path.is_file():
            return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return "missing"


def _get_import_time_digest(spec: ModuleSpec, file: str, since: float) -> str:
    """Return the digest of a module as it was imported, or ``UNKNOWN`` if its file was modified since."""
    if spec.name not in _import_time_digests or _import_time_digests[spec.name][0] is not spec:
        is_modified = (
            os.path.isfile(file) and min(since, _get_bytecode_mtime(spec)) < os.path.getmtime(file) <= time.time()
        )
        _import_time_digests[spec.name] = spec, inputs.UNKNOWN if is_modified else _digest_file(file)
    return _import_time_digests[spec.name][1]


def _get_bytecode_mtime(spec: ModuleSpec) -> float:
    """Return the modification time of the module's bytecode cache, or infinity if Python does not update it."""
    if spec.cached and not sys.dont_write_bytecode and os.access(spec.cached, os.W_OK):
        return os.path.getmtime(spec.cached)
    return float("inf")


def _compute_module_stamp(name: str, recorded_file: str) -> str | None:
    """Compute the current stamp of the module ``name``, or return None if it has no file on this machine."""
    file = _find_module_file(name) or recorded_file
    return (_get_module_release(name, file) or _digest_file(file)) if file else None


def _find_module_file(name: str) -> str | None:
    """Return the file that importing ``name`` would read, without importing it."""
    if name in sys.modules:
        spec = _get_file_spec(sys.modules[name])
    else:
        package, *parts = name.split(".")
        spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
        for part in parts:
            spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    return spec.origin if spec and spec.has_location else None
