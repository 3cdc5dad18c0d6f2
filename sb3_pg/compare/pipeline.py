"""Run the stages of a comparison: planning, hyperparameter search, training and reporting."""

import contextlib
from collections.abc import Mapping
from textwrap import shorten

from rich.console import Console
from rich.text import Text

from sb3_pg import checks
from sb3_pg.compare.execution.cluster import DaskCluster
from sb3_pg.compare.execution.controllers import record_median_episodes, score_controllers
from sb3_pg.compare.execution.pool import WorkerPool
from sb3_pg.compare.execution.runner import JobRunner
from sb3_pg.compare.planning.plan import plan_experiments
from sb3_pg.compare.records import Comparison, ComparisonRequest, ExperimentConfig, JobResults, TrainingJob
from sb3_pg.compare.reporting import report, terminal
from sb3_pg.compare.reporting.notes import describe_warnings
from sb3_pg.compare.reporting.tables import build_tables, collect_output_tables, format_csv
from sb3_pg.compare.search import best_configs
from sb3_pg.compare.search.sweep import GridSweep
from sb3_pg.compare.search.tuning import OptunaTuner
from sb3_pg.compare.storage import inputs, sources, store
from sb3_pg.compare.storage.dependencies import get_tracker


def run_comparison(request: ComparisonRequest) -> Comparison:
    """Run the comparison that ``request`` specifies, write its outputs and return its tables."""
    console, output_directory = Console(quiet=not request.verbose, highlight=False), request.out
    experiments = plan_experiments(
        request.algos, request.envs, request.evaluation, request.conf_file, request.env_kwargs
    )
    targets = _resolve_targets(request.target, experiments)
    searcher: GridSweep | OptunaTuner | None = None
    if request.sweep:
        searcher = GridSweep(experiments, request.sweep, request.seeds, targets)
    elif request.tune:
        searcher = OptunaTuner(experiments, request.tune)
    # Forked workers inherit these stamps, which a later edit does not alter.
    sources.stamp_loaded_modules()
    # Runs do not depend on controllers, so editing a controller must not invalidate them.
    with sources.exclude_imports():
        controller_results = score_controllers(request.controllers, experiments) if request.controllers else []
    get_tracker().capture_modules()

    workers = DaskCluster(request.scheduler) if request.scheduler else WorkerPool(request.workers)
    with store.lock_output_directory(output_directory):
        with contextlib.closing(workers):
            runner = JobRunner(output_directory, workers, console)
            search = searcher.run_search(runner) if searcher else None
            experiments = search.best_experiments if search else experiments
            # Order by seed, so that an interrupted comparison is balanced and machine load affects all algorithms.
            jobs = [
                TrainingJob(experiment, seed_index + 1)
                for seed_index in range(request.seeds)
                for experiment in experiments
                if not experiment.skip_reason
            ]
            results = runner.run_jobs(jobs, "Runs of the best settings" if search else "Runs")

        tables = build_tables(experiments, results, targets, list(request.sweep), controller_results)
        episodes, episode_notes = record_median_episodes(results, output_directory) if controller_results else ({}, [])
        episodes |= {(result.env, result.name): result.episode for result in controller_results if result.episode}
        tables.notes += [*describe_warnings(results), *(search.notes if search else []), *episode_notes]
        tables.notes += _describe_stale_dependencies(results + (search.results if search else []))
        frames = collect_output_tables(tables, search)
        outputs = {f"{name.replace('runs', 'results')}.csv": format_csv(frame) for name, frame in frames.items()}
        outputs |= best_configs.format_config_files(search) if search else {}
        store.write_tables(output_directory, outputs)
        store.write_outputs(
            output_directory,
            outputs | report.render_report(tables, experiments, results, search, episodes, request.command),
        )

    terminal.print_tables(console, tables, experiments, "steps" if request.evaluation.seconds else "seconds")
    if search:
        console.print(Text(f"The best settings are in {output_directory / 'best_*.yml'}."), soft_wrap=True)
        if commands := list(best_configs.format_train_commands(search, output_directory, request.gym_packages)):
            console.print(Text("\n  ".join(["To train with them:", *commands])), soft_wrap=True)
    console.print(Text(f"Report: {output_directory / 'report.html'}"), soft_wrap=True)
    if runner.is_interrupted:
        raise KeyboardInterrupt
    return Comparison(report=output_directory / "report.html", **frames)


def _describe_stale_dependencies(results: JobResults) -> list[str]:
    """Return notes on the runs' dependencies that differ from this machine's or cannot be verified."""
    detector = sources.SourceChangeDetector(get_tracker().compute_stamp)
    versions = {id(run.sources): run.sources for _, run in results}
    changed = sorted({name for stamps in versions.values() for name in detector.find_changed(stamps)})
    notes = []
    if modules := [name for name in changed if " " not in name]:
        notes.append(
            f"The code that ran is not the code on this disk: {shorten(', '.join(modules), 200)}. After an edit, "
            "restart Python or update the cluster's workers, and run the comparison again."
        )
    if changed_inputs := [name.removeprefix(f"{inputs.UNVERIFIABLE} ") for name in changed if " " in name]:
        notes.append(
            "The next comparison will repeat runs, because these inputs cannot be verified or have changed since they "
            f"were read: {shorten(', '.join(changed_inputs), 200)}. If a module caches a changed input, restart "
            "Python first."
        )
    return notes


def _resolve_targets(
    target: float | Mapping[str, float] | None, experiments: list[ExperimentConfig]
) -> dict[str, float]:
    """Return the target return by environment name. Raise ``ValueError`` for an unknown name."""
    env_names = [experiment.env_config.name for experiment in experiments]
    if target is None:
        return {}
    targets = target if isinstance(target, Mapping) else dict.fromkeys(env_names, target)
    for name in targets:
        if name not in env_names:
            raise ValueError(
                f"target has the key {name!r}, which is not one of the environments {sorted(set(env_names))}."
            )
    return {name: checks.number()("target", score) for name, score in targets.items()}
