"""Top-k routing with a capacity: the plan, dispatch and combine."""
