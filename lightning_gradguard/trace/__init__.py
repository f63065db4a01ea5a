"""Observers of one step: its ops, spans, values, writes and cuts."""
