"""Raise, skip or warn, and agreement among ranks."""
