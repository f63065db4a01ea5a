"""Faults of autograd's graph: cut, freed or overwritten."""
