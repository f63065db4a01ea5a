"""`python -m lightning_gradguard`."""

import sys

from lightning_gradguard.cli import main

if __name__ == "__main__":
    sys.exit(main())
