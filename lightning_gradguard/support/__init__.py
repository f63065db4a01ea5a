"""Tools with no opinion on training: patches, tensor helpers and torch's private names."""
