"""Saying each cause once: on disk, on the terminal, and in `guard.findings`."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
from collections.abc import Callable
from pathlib import Path

from lightning_gradguard.core import internal_error
from lightning_gradguard.distributed.communicator import Communicator
from lightning_gradguard.finding import Finding, GradGuardError, cause_key
from lightning_gradguard.options import Policy
from lightning_gradguard.report import files, text

_MOST_FINDINGS = 100


def say(message: str) -> None:
    """One write, so that ranks and progress bars cannot cut into it."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # a closed pipe must not end the run
        sys.stderr.write(message)
        sys.stderr.flush()


class Reporter:
    def __init__(
        self, policy: Policy, default_dir: Path, peers: Communicator, record: Callable[[Finding], None]
    ) -> None:
        self._policy, self._default_dir, self._peers, self._record = policy, default_dir, peers, record
        self._paths: dict[tuple[object, ...], Path | None] = {}
        self._disk_failed = False
        self.after_save: Callable[[Finding, Path], None] = lambda finding, folder: None

    def is_new(self, finding: Finding) -> bool:
        return cause_key(finding) not in self._paths

    def path_of(self, finding: Finding) -> Path | None:
        return self._paths.get(cause_key(finding))

    def publish(self, finding: Finding, *, show: bool, save: bool = True, again: bool = False) -> None:
        """``again`` is for the finding that ends the run, which is published even if its cause has been before."""
        if not again and (not self.is_new(finding) or len(self._paths) >= _MOST_FINDINGS):
            return
        self._record(finding)
        self._paths[cause_key(finding)] = None
        failure = None
        try:
            if save:
                folder = Path(self._policy.options(finding.kind).report_dir or self._default_dir)
                self._paths[cause_key(finding)] = files.save(finding, folder.absolute())
        except (OSError, ValueError) as error:
            failure = error
        if show and finding.severity != "info":
            say("\n" + text.render(finding, self.path_of(finding), colour=text.wants_colour(sys.stderr)) + "\n")
        if (path := self.path_of(finding)) is not None:
            self.after_save(finding, path.parent)
        if failure is not None and not self._disk_failed:
            self._disk_failed = True
            self.publish(internal_error.finding_for("writing its report", failure), show=True, save=False)

    def publish_own(self, finding: Finding) -> None:
        """Something that this rank saw by itself. Others may see it too, and one report is enough."""
        if self.is_new(finding):
            first = self._peers.claim(finding)
            self.publish(finding, show=first, save=first)

    def error_for(self, finding: Finding) -> GradGuardError:
        origin, path = finding.origin, self.path_of(finding)
        lines = [text.headline(finding).partition(": ")[2] + f" [{finding.kind}]"]
        if origin is not None and origin.line is not None:
            lines.append(f"  at {text.printable(text.location(origin))}")
        lines.append(f"  in {text.when(finding)}")
        if path is not None:
            lines.append(f"  report: {text.printable(text.short_path(path))}")
        error = GradGuardError("\n".join(lines), finding)
        if multiprocessing.parent_process() is not None:  # only a spawned worker's traceback reaches its parent
            self.annotate(error, finding)
        return error

    def annotate(self, error: BaseException, finding: Finding) -> None:
        error.add_note("\n" + text.render(finding, self.path_of(finding)).rstrip())
