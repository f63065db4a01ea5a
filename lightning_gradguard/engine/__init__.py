"""Turns the sentinel's symptoms into replays, findings and responses."""
