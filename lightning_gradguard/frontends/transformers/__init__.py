"""The front end for transformers' `Trainer` and its subclasses. It imports no transformers."""
