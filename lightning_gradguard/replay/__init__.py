"""Snapshots of a step, and the sandbox that runs it again."""
