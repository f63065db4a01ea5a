"""Reading the user's source and call stacks: to locate a line, and to see which conditions control it."""
