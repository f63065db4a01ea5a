"""Everyday mistakes in the use of torch: a loss given the wrong input, a noisy evaluation, a resume that is none."""
