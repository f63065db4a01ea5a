"""Misuse of a GradScaler, and a collapsing loss scale."""
