"""Tracing of one training step: the ops that ran, the origin of each NaN, in-place writes and breaks in the graph."""
