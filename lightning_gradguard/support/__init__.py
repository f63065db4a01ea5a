"""Utilities that know nothing of training: patches, tensor helpers and torch's private names."""
