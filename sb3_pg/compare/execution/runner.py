"""Execute the jobs that have no stored run, store each result, and display progress."""

import contextlib
import time
from pathlib import Path
from textwrap import shorten
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from sb3_pg.compare.execution.cluster import DaskCluster
from sb3_pg.compare.execution.pool import WorkerPool
from sb3_pg.compare.names import format_sweep_values
from sb3_pg.compare.records import FINISHED, UNFINISHED, JobResults, RunResult, TrainingJob
from sb3_pg.compare.reporting.formatting import format_number
from sb3_pg.compare.storage.dependencies import get_tracker
from sb3_pg.compare.storage.sources import SourceChangeDetector
from sb3_pg.compare.storage.store import RunStore

#: The maximum number of finished runs that are printed for one list of jobs
MAX_PRINTED_RUNS = 60
_REFRESH_SECONDS = 0.2


class JobRunner:
    """Execute every stage of a comparison on one set of workers. After Ctrl-C, only load stored runs."""

    def __init__(self, output_directory: Path, workers: WorkerPool | DaskCluster, console: Console) -> None:
        self.store, self.workers, self.console = RunStore(output_directory), workers, console
        self.is_interrupted = False

    def run_jobs(self, jobs: list[TrainingJob], title: str) -> JobResults:
        """Return each job with its stored or new result. ``title`` labels the jobs in the terminal."""
        runs, changed_dependencies = self.store.find_runs(jobs, SourceChangeDetector(get_tracker().compute_stamp))
        missing_indices = [index for index, run in enumerate(runs) if run is None]
        if not self.is_interrupted:
            self.console.print(
                f"{title}: {len(jobs) - len(missing_indices)} already done, {len(missing_indices)} to do"
            )
            if missing_indices and changed_dependencies:
                self._print_line(
                    Text(f"Changed since the stored runs: {shorten(', '.join(changed_dependencies), 200)}")
                )
            try:
                if missing_indices:
                    self._execute_missing_jobs(jobs, missing_indices, runs)
            except KeyboardInterrupt:
                self.is_interrupted = True
                self.workers.close()
        return [(job, run or RunResult(UNFINISHED, "Interrupted")) for job, run in zip(jobs, runs, strict=True)]

    def _print_line(self, text: Text) -> None:
        self.console.print(text, soft_wrap=True)

    def _execute_missing_jobs(
        self, jobs: list[TrainingJob], missing_indices: list[int], runs: list[RunResult | None]
    ) -> None:
        """Execute the jobs at ``missing_indices``, store their outputs, and write their results into ``runs``."""
        columns = TextColumn("Training"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        # Disable the refresh thread and stream redirection, because workers are forked while the bar is active.
        progress_options: Any = {
            "auto_refresh": False,
            "redirect_stdout": False,
            "redirect_stderr": False,
            "transient": True,
        }
        stride, completed_count, last_refresh_time = (
            -(-len(jobs) // MAX_PRINTED_RUNS),
            len(jobs) - len(missing_indices),
            0.0,
        )
        progress_by_index: dict[int, float] = {}
        events = self.workers.run_jobs([jobs[index] for index in missing_indices])
        with contextlib.closing(events), Progress(*columns, console=self.console, **progress_options) as progress:
            bar_id = progress.add_task("", total=len(jobs))
            for event in events:
                if isinstance(event, str):
                    self._print_line(Text(event))
                elif event is not None:
                    index, message = missing_indices[event[0]], event[1]
                    if isinstance(message, float):
                        progress_by_index[index] = message
                    else:
                        job, (run, files) = jobs[index], message
                        if run.status != UNFINISHED:
                            self.store.save_run(job, run, files)
                        runs[index], completed_count = run, completed_count + 1
                        progress_by_index.pop(index, None)
                        if run.status != FINISHED or (len(jobs) - completed_count) % stride == 0:
                            self._print_line(_format_run_line(f"[{completed_count}/{len(jobs)}]", job, run))
                if time.monotonic() > last_refresh_time + _REFRESH_SECONDS:
                    progress.update(bar_id, completed=completed_count + sum(progress_by_index.values()), refresh=True)
                    last_refresh_time = time.monotonic()


def _format_run_line(counter: str, job: TrainingJob, run: RunResult) -> Text:
    """Format the terminal line for a completed job."""
    experiment = job.experiment
    name = (
        f"{experiment.name} ({format_sweep_values(experiment.sweep_values)})"
        if experiment.sweep_values
        else experiment.name
    )
    prefix = f"{counter} {name} on {experiment.env_config.name}, seed {job.seed}: "
    if run.status == FINISHED:
        return Text(
            f"{prefix}{run.scores[-1]:.4g} after {run.steps[-1]:,} steps in {format_number(run.seconds[-1], 2)} s"
        )
    return Text(f"{prefix}{run.status}: {run.reason}", "red")
