"""Find stored runs in the output directory, and write runs and reports atomically."""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from sb3_pg.compare.records import RunResult, TrainingJob
from sb3_pg.compare.storage.inputs import METADATA_DIRECTORY
from sb3_pg.compare.storage.sources import SourceChangeDetector, SourceStamps

RECORD_FILE = "run.json"
#: The subdirectory with the stamps of the runs' dependencies
VERSIONS_DIRECTORY = "code_versions"


def check_output_directory(output_directory: Path) -> None:
    """Raise ``ValueError`` if writing to ``output_directory`` could overwrite files that are not from a comparison."""
    if output_directory.exists() and not output_directory.is_dir():
        raise ValueError(f"out must be a directory, got the file {output_directory}.")
    is_comparison = (output_directory / METADATA_DIRECTORY).exists() or (
        (output_directory / "report.html").exists() and any(output_directory.rglob(RECORD_FILE))
    )
    if not is_comparison and any(not path.name.startswith(".") for path in output_directory.glob("*")):
        raise ValueError(
            f"out={output_directory} contains files that are not from a comparison. Choose a new or empty directory."
        )


@contextlib.contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on ``output_directory``. Raise ``ValueError`` if another comparison holds it."""
    (output_directory / METADATA_DIRECTORY).mkdir(parents=True, exist_ok=True)
    lock = FileLock(output_directory / METADATA_DIRECTORY / "lock")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        raise ValueError(f"Another comparison is running in {output_directory}.") from None
    try:
        yield
    finally:
        lock.release()


class RunStore:
    """Read and write the runs in an output directory."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        #: Stamps by digest. Thousands of runs share a few code versions, so each is stored once.
        self._versions: dict[str, SourceStamps] = {}

    def find_runs(
        self, jobs: list[TrainingJob], detector: SourceChangeDetector
    ) -> tuple[list[RunResult | None], list[str]]:
        """
        Find the stored run of each job.

        Runs with another fingerprint or stale dependencies are archived in ``earlier/``, which the Zoo's plots ignore.
        They are restored when they match again.

        :return: The run or None for each job, and the names of the changed dependencies
        """
        output_directory = self.output_directory
        for job in jobs:
            run_directory = output_directory / job.directory
            if run_directory.exists() and not (run_directory / RECORD_FILE).exists():
                raise ValueError(f"{run_directory} is not a run of a comparison: it has no {RECORD_FILE}. Move it.")
        changed: set[str] = set()
        valid_runs: dict[Path, RunResult] = {}
        for experiment in (job.experiment for job in jobs if job.run_number == 1):
            for record_path in list((output_directory / experiment.directory).glob(f"*/{RECORD_FILE}")):
                if record_path.parent.name.rpartition("_")[0] == experiment.env_config.directory_name:
                    stored_fingerprint, run = self._read_record(record_path)
                    stale_names = detector.find_changed(run.sources)
                    changed.update(stale_names)
                    if stored_fingerprint != experiment.fingerprint or stale_names or not run.sources:
                        self._archive_run(record_path.parent.relative_to(output_directory), stored_fingerprint)
                    else:
                        valid_runs[record_path.parent] = run
        archives_by_fingerprint: dict[str, list[Path]] = {}
        for archive in sorted((output_directory / "earlier").glob("*")):
            archives_by_fingerprint.setdefault(archive.name.rpartition("-")[0], []).append(archive)
        runs = [
            valid_runs.get(output_directory / job.directory)
            or self._restore_run(job, archives_by_fingerprint.get(job.experiment.fingerprint, []), detector)
            for job in jobs
        ]
        return runs, sorted(changed)

    def _archive_run(self, run_directory: Path, fingerprint: str) -> None:
        """Move a run to ``earlier/FINGERPRINT-N``. ``N`` distinguishes code versions with the same fingerprint."""
        archives = (
            self.output_directory / "earlier" / f"{fingerprint}-{number}" / run_directory
            for number in itertools.count(1)
        )
        _move_directory(
            self.output_directory / run_directory, next(archive for archive in archives if not archive.exists())
        )

    def _restore_run(self, job: TrainingJob, archives: list[Path], detector: SourceChangeDetector) -> RunResult | None:
        """Restore and return an archived run of ``job`` whose dependencies are unchanged, or return None."""
        for record_path in (archive / job.directory / RECORD_FILE for archive in archives):
            if (
                record_path.exists()
                and (run := self._read_record(record_path)[1]).sources
                and not detector.find_changed(run.sources)
            ):
                _move_directory(record_path.parent, self.output_directory / job.directory)
                return run
        return None

    def _read_record(self, record_path: Path) -> tuple[str, RunResult]:
        """Return the fingerprint and result in ``record_path``. If the stamps file is missing, ``sources`` is empty."""
        try:
            fields = json.loads(record_path.read_bytes())
            run, version = RunResult(**fields["run"]), fields.get("code", "")
            if (
                version not in self._versions
                and (file := self.output_directory / VERSIONS_DIRECTORY / f"{version}.json").exists()
            ):
                self._versions[version] = json.loads(file.read_bytes())
            run.sources = self._versions.get(version, {})
            return fields["fingerprint"], run
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{record_path} is corrupt ({error}). Delete its directory to repeat that run.") from error

    def save_run(self, job: TrainingJob, run: RunResult, files: dict[str, bytes]) -> None:
        """Write a run to a staging directory, then rename it to the job's directory."""
        stamps = json.dumps(run.sources).encode()
        version = hashlib.sha256(stamps).hexdigest()[:16]
        if version not in self._versions:
            _write_atomically(self.output_directory, f"{VERSIONS_DIRECTORY}/{version}.json", stamps)
        run.sources = self._versions.setdefault(version, run.sources)

        staging = self.output_directory / METADATA_DIRECTORY / "run"
        shutil.rmtree(staging, ignore_errors=True)
        fields = {name: value for name, value in vars(run).items() if name != "sources"}
        record_json = json.dumps({"fingerprint": job.experiment.fingerprint, "code": version, "run": fields})
        for name, content in {**files, RECORD_FILE: record_json.encode()}.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_bytes(content)
        _move_directory(staging, self.output_directory / job.directory)


def _move_directory(source: Path, target: Path) -> None:
    """Rename ``source`` to ``target``, creating the parent directories."""
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


def _write_atomically(output_directory: Path, name: str, content: bytes) -> None:
    """Write ``content`` to a temporary file, then rename it to ``output_directory / name``."""
    (output_directory / name).parent.mkdir(exist_ok=True)
    (output_directory / METADATA_DIRECTORY / "file").write_bytes(content)
    os.replace(output_directory / METADATA_DIRECTORY / "file", output_directory / name)


@contextlib.contextmanager
def explain_write_errors(output_directory: Path) -> Iterator[None]:
    """Add the output directory and the remedy to the error of a full disk, and delete the partial files."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        shutil.rmtree(output_directory / METADATA_DIRECTORY / "run", ignore_errors=True)
        with contextlib.suppress(OSError):
            (output_directory / METADATA_DIRECTORY / "file").unlink()
        raise OSError(
            error.errno,
            f"Cannot write to {error.filename or output_directory}: {error.strerror}. The runs stored in "
            f"{output_directory} are intact. Free disk space and run the comparison again to resume it.",
        ) from error


def write_tables(output_directory: Path, files: dict[str, bytes]) -> None:
    """Write ``files`` ahead of :func:`write_outputs`, so that a failure in rendering does not lose them."""
    for name, content in files.items():
        _write_atomically(output_directory, name, content)


def write_outputs(output_directory: Path, files: dict[str, bytes]) -> None:
    """Write ``files``, and delete the earlier comparison's outputs that are not among them."""
    manifest_path = output_directory / METADATA_DIRECTORY / "outputs.txt"
    for name in manifest_path.read_text(encoding="utf-8").splitlines() if manifest_path.exists() else []:
        if name not in files and not name.endswith(".yml"):  # A .yml file may be in use as a conf_file.
            (output_directory / name).unlink(missing_ok=True)
    _write_atomically(output_directory, f"{METADATA_DIRECTORY}/{manifest_path.name}", "\n".join(files).encode())
    for name, content in files.items():
        _write_atomically(output_directory, name, content)
