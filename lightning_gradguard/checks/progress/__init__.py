"""Runs that go on, but do not learn as they should."""
