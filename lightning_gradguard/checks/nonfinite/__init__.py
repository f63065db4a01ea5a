"""Checks for NaN and infinity in the batch, the training step, validation and the model's state."""
