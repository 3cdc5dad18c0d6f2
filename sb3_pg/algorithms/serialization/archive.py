"""Reads and writes the members that a model file adds to SB3's zip: the format version and the learning state."""

import io
import pickle
import zipfile
from typing import Any

import numpy as np
from stable_baselines3.common.save_util import open_path

from sb3_pg.algorithms.serialization import format_1, format_2
from sb3_pg.files import open_atomic_file

FORMAT_VERSION = 3
_FORMAT_FILE, _STATE_FILE = "sb3_pg_format", "sb3_pg_state.pkl"


def _pack_array(array: np.ndarray) -> Any:
    """Encode a large sparse array, such as a tile-coding trace, as ``(shape, flat indices, values)``."""
    if array.size < 1000:
        return array
    nonzero_mask = array != 0
    if np.count_nonzero(nonzero_mask) > array.size // 3:
        return array
    indices = np.flatnonzero(nonzero_mask)
    return array.shape, indices.astype(np.min_scalar_type(array.size)), array.ravel()[indices]


def _unpack_array(packed: Any) -> np.ndarray:
    if not isinstance(packed, tuple):
        return packed
    shape, indices, values = packed
    array = np.zeros(shape, values.dtype)
    array.ravel()[indices] = values
    return array


def write_archive(path: Any, sb3_zip: io.BytesIO, algorithm_name: str, contents: dict[str, Any]) -> None:
    """Append the format version and the state file to ``sb3_zip``, and write it to ``path`` atomically.

    :param contents: Built-in values and arrays only, so that the format does not depend on sb3_pg's classes.
    """
    packed = {**contents, "state": {name: _pack_array(array) for name, array in contents["state"].items()}}
    with zipfile.ZipFile(sb3_zip, "a") as archive:
        archive.writestr(_FORMAT_FILE, f"{FORMAT_VERSION} {algorithm_name}")
        with archive.open(_STATE_FILE, "w", force_zip64=True) as member:
            pickle.dump(packed, member, protocol=5)
    with open_atomic_file(path, ".zip") as file:
        file.write(sb3_zip.getbuffer())


def read_archive(path: Any) -> tuple[io.BytesIO, str, dict[str, Any]]:
    """Validate a model file, and return the migrated SB3 zip, the algorithm's name and the state file's contents."""
    file = open_path(path, "r", suffix="zip")
    try:
        if file.seekable():
            file.seek(0)
        sb3_zip = io.BytesIO(file.read())
    finally:
        if file is not path:
            file.close()
    try:
        with zipfile.ZipFile(sb3_zip) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}  # Reading checks each CRC.
    except Exception as error:  # The exception type depends on which byte is corrupt.
        raise ValueError(f"{path} is damaged or is not a saved model: {error}") from error
    if _FORMAT_FILE not in members and "policy.pth" in members:
        raise ValueError(f"{path} was not saved by sb3_pg's REINFORCE, ActorCritic, DPG or NPG")
    version, _, algorithm_name = members.get(_FORMAT_FILE, b"0").decode().partition(" ")
    if not version.isdecimal() or int(version) > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, newer than this sb3_pg's {FORMAT_VERSION}; upgrade sb3_pg")
    for name in ("data", "policy.pth", _FORMAT_FILE, _STATE_FILE):
        if name not in members:
            raise ValueError(f"{path} is damaged or is not a saved model: {name} is missing")
    contents = pickle.loads(members[_STATE_FILE])
    if int(version) == 1:
        contents["memory"] = {name: _unpack_array(value) for name, value in contents["memory"].items()}
        members["data"], contents = format_1.upgrade_model(algorithm_name, members["data"], contents)
    if int(version) <= 2:
        members["data"] = format_2.upgrade_attributes(members["data"])
        sb3_zip = io.BytesIO()
        with zipfile.ZipFile(sb3_zip, "w") as archive:
            for name, member in members.items():
                archive.writestr(name, member)
    state = {name: _unpack_array(value) for name, value in contents["state"].items()}
    return sb3_zip, algorithm_name, {**contents, "state": state, "format_version": int(version)}
