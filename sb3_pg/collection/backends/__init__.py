"""Environment backends, through which the step loop runs Python or compiled environments."""
