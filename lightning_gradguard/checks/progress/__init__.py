"""Checks for runs that raise no error, but do not learn as they should."""
