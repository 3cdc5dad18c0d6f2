"""Store runs, and detect when a stored run is stale."""
