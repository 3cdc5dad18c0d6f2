"""One module per published experiment. Each defines ``reproduce_figure(runner, run_count) -> (figure, tables)``."""
