"""Findings as text and as files."""
