"""Errors that reach the guard only at the end of a `with` block, a notebook's cell or the program."""

from __future__ import annotations

import sys

from lightning_gradguard.finding import GradGuardError
from lightning_gradguard.frontends.loop.tracker import Tracker
from lightning_gradguard.report.publisher import say


def say_note(tracker: Tracker, error: BaseException, *, is_printed: bool) -> None:
    """Explain an error that escaped its step unnoticed. If its traceback ``is_printed`` already, print the note."""
    fit = tracker.fit
    if fit is None or isinstance(error, GradGuardError):
        return
    block, entry, in_step = fit.call.block, error.__traceback__, False
    while entry is not None and block is not None:
        in_step |= entry.tb_frame.f_code is block.code and entry.tb_lineno in block.lines
        entry = entry.tb_next
    known = len(getattr(error, "__notes__", ()))
    fit.stop_following()
    tracker.supervisor.attempt("the explanation of errors", tracker.explain, error, in_step=in_step)
    is_shown = fit.session.peers.world_size > 1 or sys.excepthook is not sys.__excepthook__
    if is_printed and not is_shown:
        for note in getattr(error, "__notes__", [])[known:]:
            say(f"{note}\n")
