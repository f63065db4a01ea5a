"""The callbacks and their seams: the only code that imports Lightning."""
