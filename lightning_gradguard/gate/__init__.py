"""The path of every optimizer update: measure it, decide whether it is harmful, and cancel it if so."""
