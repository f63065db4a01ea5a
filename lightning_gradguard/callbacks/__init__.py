"""Where the guards were in the first release."""
