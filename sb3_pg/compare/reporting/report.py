"""Render the self-contained HTML report and the figure files."""

import base64
import math
from collections.abc import Callable
from datetime import date
from functools import cache, partial
from importlib.resources import files
from typing import Any

import jinja2
import yaml
from matplotlib.figure import Figure

from sb3_pg.compare.names import convert_to_builtin, format_value, get_config_file_name
from sb3_pg.compare.records import (
    EVAL_SEED,
    SEARCH_SEED_OFFSET,
    SEED_SPACING,
    ExperimentConfig,
    JobResults,
    SearchResult,
    format_error,
)
from sb3_pg.compare.reporting import figures, formatting, search_figures, stats, style
from sb3_pg.compare.reporting.tables import ResultTables
from sb3_pg.inference.episode import Episode

#: The maximum number of sweep settings that the report lists per algorithm. ``sweep.csv`` has all of them.
MAX_LISTED_SETTINGS = 60


def render_report(
    tables: ResultTables,
    experiments: list[ExperimentConfig],
    results: JobResults,
    search: SearchResult | None,
    episodes: dict[tuple[str, str], Episode],
    command: str,
) -> dict[str, bytes]:
    """
    Render the report and the figures, keyed by file name. A figure's error is appended to ``tables.notes``.

    :param episodes: One episode of each algorithm and controller, keyed by environment and name
    """
    outputs: dict[str, bytes] = {}
    sections = []
    for env in tables.summary.env.unique():
        env_experiments = [experiment for experiment in experiments if experiment.env_config.name == env]
        env_episodes = {name: episode for (episode_env, name), episode in episodes.items() if episode_env == env}
        result_figures = _render_figures(
            partial(figures.draw_figures, tables, env_experiments, env_episodes), env, tables.notes
        )
        search_files = (
            _render_figures(partial(search_figures.draw_figures, search, env_experiments), env, tables.notes)
            if search
            else {}
        )
        figure_files = result_figures | search_files
        for kind, formats in figure_files.items():
            outputs |= {
                f"{env_experiments[0].env_config.directory_name}_{kind}.{suffix}": data
                for suffix, data in formats.items()
            }
        images = {kind: base64.b64encode(formats["png"]).decode() for kind, formats in figure_files.items()}
        section = {
            "images": images,
            "search_images": list(search_files),
            "candidates": _list_best_candidates(search, env_experiments),
        }
        sections.append(section | _build_section(tables, env_experiments))
    platform: dict[str, set[str]] = {}
    for _, run in results:
        for key, value in run.platform.items():
            platform.setdefault(key, set()).add(value)

    page = _load_template().render(
        sections=sections,
        notes=tables.notes,
        evaluation=experiments[0].evaluation,
        seeds=max(job.run_number for job, _ in results),
        search=search,
        platform=platform,
        command=command,
        today=date.today(),
        eval_seed=EVAL_SEED,
        search_seed=SEARCH_SEED_OFFSET,
        seed_spacing=SEED_SPACING,
        resamples=stats.RESAMPLE_COUNT,
        max_listed=MAX_LISTED_SETTINGS,
    )
    return {**outputs, "report.html": page.encode()}


def _render_figures(draw: Callable[[], dict[str, Figure]], env: str, notes: list[str]) -> dict[str, dict[str, bytes]]:
    """Render the figures that ``draw`` returns, keyed by kind and file suffix. Append errors to ``notes``."""
    rendered, result_figures = {}, {}
    with style.use_paper_style():
        try:
            result_figures = draw()
        except Exception as error:
            notes.append(f"Cannot draw the figures of {env}: {format_error(error)}")
        for kind, figure in result_figures.items():
            try:
                rendered[kind] = style.render_figure(figure)
            except Exception as error:
                notes.append(f"Cannot draw the {kind} figure of {env}: {format_error(error)}")
    return rendered


def _build_section(tables: ResultTables, env_experiments: list[ExperimentConfig]) -> dict[str, Any]:
    """Return the template variables for the tables of one environment."""
    env, by_name = env_experiments[0].env_config.name, {experiment.name: experiment for experiment in env_experiments}
    summary, pairwise = tables.summary[tables.summary.env == env], tables.pairwise[tables.pairwise.env == env]
    compared_names = set(pairwise.algo)
    return {
        "env_config": env_experiments[0].env_config,
        "actions": "deterministic" if env_experiments[0].evaluation.deterministic else "sampled",
        "target": summary.iloc[0],
        # A controller has no experiment.
        "rows": [(row, formatting.format_summary_row(row), by_name.get(row.algo)) for row in summary.itertuples()],
        "compared_names": [name for name in summary.algo if name in compared_names],
        "pairwise": {(row.algo, row.other): row for row in pairwise.itertuples()},
        "runs": list(tables.runs[(tables.runs.env == env) & tables.runs.seed.notna()].itertuples()),
    }


def _list_best_candidates(
    search: SearchResult | None, env_experiments: list[ExperimentConfig]
) -> list[tuple[ExperimentConfig, Any]]:
    """Return each algorithm's best grid points with their rows of the sweep table, in descending order."""
    if not (search and search.candidates):
        return []
    table, candidates = search.table, []
    for experiment in env_experiments:
        algo_rows = table[(table.env == experiment.env_config.name) & (table.algo == experiment.name)]
        ranked = algo_rows.sort_values(["best", "iqm"], ascending=False, kind="stable").head(MAX_LISTED_SETTINGS)
        candidates += [(search.candidates[row.Index], row) for row in ranked.itertuples()]
    return candidates


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(
        format_number=formatting.format_number,
        format_count=formatting.format_count,
        format_probability=formatting.format_probability,
        format_incomplete_runs=formatting.format_incomplete_runs,
        format_interval=formatting.format_interval,
        format_yaml=_format_yaml,
        format_value=format_value,
        get_color=style.get_color,
        get_config_file_name=get_config_file_name,
    )
    environment.tests.update(finite=math.isfinite)
    return environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))


def _format_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(convert_to_builtin(settings), allow_unicode=True, width=1000).strip()
