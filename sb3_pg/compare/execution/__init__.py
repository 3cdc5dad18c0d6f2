"""Train and evaluate runs, in local processes or on a cluster."""
