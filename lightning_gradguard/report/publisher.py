"""Reporting each cause once: on disk, on the terminal, and in `guard.findings`."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from lightning_gradguard.finding import Finding, GradGuardError, cause_key, text
from lightning_gradguard.options import Policy
from lightning_gradguard.report import files, remote, skipped
from lightning_gradguard.support import words

_MOST_FINDINGS = 100  # errors that are saved, and other findings
_MOST_OF_A_KIND = 20  # of those others, so that one kind leaves room for the rest
_MOST_REPEATS = 3
_MOST_LISTED = 10


def say(message: str) -> None:
    """Write a message to stderr in a single call, so that other ranks and progress bars cannot cut into it."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # a closed pipe must not end the run
        sys.stderr.write(message)
        sys.stderr.flush()


def _in_one_line(finding: Finding) -> str:
    if finding.origin is None or finding.origin.line is None:
        return f"{finding.summary}; {finding.help}"
    return f"{finding.summary}, at {text.location(finding.origin)}; {finding.notes[-1]}"


class Publisher:
    """A writer and printer of findings, up to a limit for the run. It passes each finding to ``record``."""

    def __init__(self, policy: Policy, default_dir: str, record: Callable[[Finding], None]) -> None:
        self._policy, self._default_dir, self._record = policy, default_dir, record
        self._paths: dict[tuple[object, ...], str | Path | None] = {}
        self._final: Counter[tuple[object, ...]] = Counter()
        self._counts: Counter[str] = Counter()  # of errors, and of other findings by their kind
        self.alarms: list[Finding] = []  # the warnings and errors that this rank has shown
        self._summed_up = 0
        self.has_raised = False  # a finding has become an error, or a note on one; a front end may reset this
        self.skip_list: str | None = None  # its folder, once this rank has added to it
        self.after_show: Callable[[Finding, str | Path | None], None] = lambda finding, path: None
        self.after_save: Callable[[Finding, Path], None] = lambda finding, folder: None

    @property
    def has_error(self) -> bool:
        return bool(self._counts["error"])

    def is_new(self, finding: Finding) -> bool:
        return cause_key(finding) not in self._paths

    def path_of(self, finding: Finding) -> str | Path | None:
        return self._paths.get(cause_key(finding))

    def publish(self, finding: Finding, *, show: bool, save: bool, final: bool) -> None:
        """Record, save and print a finding, unless its cause has been published before.

        A ``final`` finding ends the run, unless the program catches its error, and is published even if its cause is
        known. A finding that cannot be saved is still shown, and the error is then raised.
        """
        key = cause_key(finding)
        if final and self._final[key] < _MOST_REPEATS and len(self._final) < _MOST_FINDINGS:
            self._final[key] += 1
        elif key in self._paths:
            return
        elif not self._has_room_for(finding):
            if finding.severity == "error" and show:
                self._paths[key] = None
                say(text.printable(f"gradguard: {text.headline(finding)}, in {text.when(finding)}") + "\n")
            return
        self._counts["error" if finding.severity == "error" else finding.kind] += 1
        self._record(finding)
        self._paths[key] = None
        try:
            if save:
                folder = self._folder_for(finding)
                self._paths[key] = (
                    files.save(finding, folder) if isinstance(folder, Path) else remote.save(finding, folder)
                )
        finally:
            if show and finding.severity != "info":
                self.alarms.append(finding)
                say("\n" + text.render(finding, self._paths[key], colour=text.wants_colour(sys.stderr)) + "\n")
            elif show and finding.certainty == "suspected":
                say(text.printable(f"gradguard: {_in_one_line(finding)}") + "\n")
        if finding.severity != "info":
            self.after_show(finding, self._paths[key])
        if isinstance(path := self._paths[key], Path):
            self.after_save(finding, path.parent)
        elif path is not None:
            with remote.uploading(path.rpartition("/")[0]) as local:
                self.after_save(finding, local)

    def sum_up(self) -> None:
        """List the warnings since the last call, which have long scrolled by. An error has the last word instead."""
        fresh, self._summed_up = self.alarms[self._summed_up :], len(self.alarms)
        if fresh and fresh[-1].severity == "warning" and (warnings := [f for f in fresh if f.severity == "warning"]):
            lines = [
                f"  {each.kind}, at step {each.global_step or 0}: {each.summary}" for each in warnings[:_MOST_LISTED]
            ]
            folder = text.short_path(self._folder_for(warnings[0]))
            head = f"gradguard: this run had {words.counted(len(warnings), 'warning')}; the reports are in {folder}"
            say("".join(f"{text.printable(line)}\n" for line in (head, *lines)))

    def _has_room_for(self, finding: Finding) -> bool:
        errors = self._counts["error"]
        if finding.severity == "error":
            return errors < _MOST_FINDINGS
        return self._counts[finding.kind] < _MOST_OF_A_KIND and self._counts.total() - errors < _MOST_FINDINGS

    def list_skipped(self, finding: Finding) -> None:
        """Append a line to the list of skipped batches. It takes one write, so ranks on one disk can share the list."""
        folder, line = self._folder_for(finding), skipped.line_for(finding)
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / skipped.FILE_NAME).open("ab", buffering=0) as file:
                file.write(line)
        else:
            name = skipped.PATTERN.replace("*", f"-rank{finding.rank}" if finding.rank else "")
            remote.append(f"{folder.rstrip('/')}/{name}", line)
        self.skip_list = text.short_path(folder)

    def _folder_for(self, finding: Finding) -> str | Path:
        folder = self._policy.options(finding.kind).report_dir or self._default_dir
        return folder if "://" in folder else Path(folder).absolute()

    def error_for(self, finding: Finding) -> GradGuardError:
        self.has_raised = True
        origin, path = finding.origin, self.path_of(finding)
        lines = [text.headline(finding).partition(": ")[2] + f" [{finding.kind}]"]
        if origin is not None and origin.line is not None:
            lines.append(f"  at {text.printable(text.location(origin))}")
        lines.append(f"  in {text.when(finding)}")
        if path is not None:
            lines.append(f"  report: {text.printable(text.short_path(path))}")
        lines += [f"  record: {text.printable(line)}" for line in text.records(finding)]
        error = GradGuardError("\n".join([*lines, f"  help: {text.printable(finding.help)}"]), finding)
        if multiprocessing.parent_process() is not None:  # only a spawned worker's traceback reaches its parent
            self.annotate(error, finding)
        return error

    def annotate(self, error: BaseException, finding: Finding) -> None:
        self.has_raised = True
        error.add_note("\n" + text.render(finding, self.path_of(finding), ends_with_help=True).rstrip())
