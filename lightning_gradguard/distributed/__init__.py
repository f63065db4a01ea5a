"""Communication among the ranks, kept apart from the training process group."""
