"""NaN and infinity in the batch, the step and the state."""
