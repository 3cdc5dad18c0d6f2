"""Print the summary of a comparison to the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sb3_pg.compare.names import format_sweep_values
from sb3_pg.compare.records import FINISHED, ExperimentConfig
from sb3_pg.compare.reporting.formatting import format_number, format_summary_row
from sb3_pg.compare.reporting.tables import ResultTables


def _measure_min_width(heading: str, texts: list[str]) -> int:
    """Return the length of the longest word in a column."""
    return max(len(word) for text in (heading, *texts) for word in text.split())


def print_tables(console: Console, tables: ResultTables, experiments: list[ExperimentConfig], cost_unit: str) -> None:
    """
    Print each environment's summary, then the runs that did not finish and the notes.

    :param spent: ``"steps"`` or ``"seconds"``, whichever is not the budget
    """
    headings = {"algo": "Algorithm", "settings": "Settings", "runs": "Runs", "iqm": "IQM", "interval": "95% interval"}
    headings |= {
        cost_unit: cost_unit.title(),
        "reached": "Reached\ntarget",
        f"{cost_unit}_to_target": f"{cost_unit.title()}\nto it",
    }
    for env, summary in tables.summary.groupby("env", sort=False):
        rows = [format_summary_row(row) for row in summary.itertuples()]
        # In a narrow terminal, drop the last two columns instead of breaking words.
        widths = {key: _measure_min_width(heading, [row[key] for row in rows]) + 2 for key, heading in headings.items()}
        widths["interval"] = max(len(text) for text in ("95% interval", *(row["interval"] for row in rows))) + 2
        visible_columns = list(headings) if sum(widths.values()) < console.width else list(headings)[:-2]
        title = Text.assemble("\n", (env, "bold"), f"  (target {format_number(summary.target.iloc[0])})")
        table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
        for key in visible_columns:
            is_text = key in ("algo", "settings")
            table.add_column(
                headings[key], justify="left" if is_text else "right", overflow="fold", no_wrap=key == "interval"
            )
        for row in rows:
            table.add_row(*(Text(row[key]) for key in visible_columns))
        console.print(table)
        for experiment in (
            experiment for experiment in experiments if experiment.env_config.name == env and experiment.sweep_values
        ):
            console.print(
                Text(f"The best setting of {experiment.name}: {format_sweep_values(experiment.sweep_values)}"),
                soft_wrap=True,
            )
    incomplete_runs = tables.runs[tables.runs.status != FINISHED]
    for (env, algo, status, reason), runs in incomplete_runs.groupby(["env", "algo", "status", "reason"], sort=False):
        seeds = ", ".join(map(str, runs.seed.dropna()))
        console.print(Text(f"{algo} on {env}{seeds and f' (seed {seeds})'} {status}: {reason}"), soft_wrap=True)
    for note in tables.notes:
        console.print(Text(note, "yellow"), soft_wrap=True)
