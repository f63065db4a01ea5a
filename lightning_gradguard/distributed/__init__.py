"""The ranks' own channel."""
