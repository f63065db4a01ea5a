"""The only code that knows a training framework."""
