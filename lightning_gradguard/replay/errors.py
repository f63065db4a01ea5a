"""The errors that end a replay without a result."""


class ReplayFailed(Exception):
    """The replay itself could not be finished, which says nothing about the program."""


class ReplayRefused(ReplayFailed):
    """The replay was given up to protect the program. This is no internal error, so only the finding mentions it."""
