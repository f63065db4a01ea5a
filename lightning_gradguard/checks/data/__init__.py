"""Records that an op refuses."""
