"""Repro files: capture, format and restore."""
