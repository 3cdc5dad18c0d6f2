"""Assertions over several seeds. A single trajectory depends on the processor's floating-point rounding."""


def assert_majority_passes(compute_metric, is_acceptable):
    """Assert that at least two of the seeds 0, 1 and 2 pass. Seed 2 runs only if the first two disagree.

    :param compute_metric: Maps a seed to the metric of a training run.
    :param is_acceptable: Maps that metric to whether the run passes.
    """
    metrics = [compute_metric(0), compute_metric(1)]
    if is_acceptable(metrics[0]) != is_acceptable(metrics[1]):
        metrics.append(compute_metric(2))
    assert is_acceptable(metrics[-1]), f"Expected at least two of three seeds to pass, got the metrics {metrics}"
