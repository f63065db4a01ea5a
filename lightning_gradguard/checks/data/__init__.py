"""Faults in the data: values that an op rejects, and rows that are outliers."""
