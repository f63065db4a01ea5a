"""From the rows of a batch to the records of a dataset."""
