"""The ways in which a replay can come to nothing."""


class ReplayFailed(Exception):
    """The replay itself could not be finished, which says nothing about the program."""


class ReplayRefused(ReplayFailed):
    """The replay was given up for the program's sake. That is no fault of the guard's, so only the finding says it."""
