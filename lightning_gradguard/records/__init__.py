"""Mapping the rows of a batch back to the dataset records that they were loaded from."""
