"""Faults that only distributed training has."""
