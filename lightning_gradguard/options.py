"""Parsing and validation of a guard's options, which accepts the forms that people commonly type in YAML."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from lightning_gradguard.finding import Finding
from lightning_gradguard.kinds import INTERNAL, KINDS, REWIND

ACTIONS = ("raise", "skip", "stop", "warn")
SYNC_MODES = ("auto", "eager", "deferred")
_FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Options:
    """The validated arguments of one guard, and the kinds of finding that it reports."""

    kinds: tuple[str, ...]
    # Each needs a default, since guards from earlier releases are unpickled.
    action: str = "raise"
    report_dir: str | None = None
    ignore: tuple[tuple[str, str | None], ...] = ()
    save_repro: bool = False
    audit: bool = False
    spike_factor: float = 50.0
    time_limit: float = 60.0
    skip_spikes: bool = False
    hold_scheduler: bool = False
    max_consecutive_skips: int = 10
    max_skip_share: float = 0.25
    repro_megabytes: float = 1024.0
    log_statistics: bool = False
    log_depth: int = 0
    replay: bool = True
    sync: str = "auto"
    record_fields: tuple[str, ...] = ()
    stop_on: tuple[str, ...] = ()
    rewind: bool = False


class Policy:
    """The combined options of a Trainer's guards. For each kind of finding, the first guard that covers it decides."""

    def __init__(self, guards: Sequence[Options]) -> None:
        self.guards = guards
        self._by_kind = {kind: guard for guard in reversed(guards) for kind in (*guard.kinds, INTERNAL)}
        self.replays = all(guard.replay for guard in guards)
        self.rewinds = self.wants(REWIND) and self.options(REWIND).rewind
        self.defers = {guard.sync for guard in guards} - {"auto"} == {"deferred"} and not self.rewinds

    def options(self, kind: str) -> Options:
        return self._by_kind.get(kind, self.guards[0])

    def wants(self, *kinds: str) -> bool:
        """Return whether any of these kinds is covered by a guard and not ignored as a whole."""
        return any(kind in self._by_kind and (kind, None) not in self._by_kind[kind].ignore for kind in kinds)

    def ignores_name(self, kind: str, name: str) -> bool:
        """Return whether an `ignore` glob for this kind matches the name, or a module that contains it."""
        parts = name.split(".")
        names = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        globs = [glob for ignored, glob in self.options(kind).ignore if ignored == kind and glob is not None]
        return any(fnmatchcase(candidate, glob) for glob in globs for candidate in names)

    def protects_from(self, finding: Finding) -> bool:
        """Return whether a finding calls for an action: it is not ignored, and its guard does more than warn."""
        return not self.ignores(finding) and self.options(finding.kind).action != "warn"

    def stops_on(self, finding: Finding) -> bool:
        """Return whether a finding is a warning that is to end the run."""
        return finding.severity == "warning" and finding.kind in self.options(finding.kind).stop_on

    def ignores(self, finding: Finding) -> bool:
        kind, module = finding.kind, finding.origin.module if finding.origin else None
        if not self.wants(kind) or (module is not None and self.ignores_name(kind, module)):
            return True
        return bool(finding.parameters) and all(self.ignores_name(kind, name) for name in finding.parameters)


def not_one_of(what: str, value: object, valid: Collection[str]) -> str:
    """Return the error message for an invalid choice, with the closest match and the valid choices."""
    close = difflib.get_close_matches(str(value), valid, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"{value!r} is not {what}.{hint} Choose from: {', '.join(valid)}."


def reject_unknown(owner: str, unknown: Mapping[str, object], valid: Collection[str]) -> None:
    for name in unknown:
        raise TypeError(not_one_of(f"an option of {owner}", name, valid))


def parse_choice(what: str, value: object, valid: Collection[str]) -> str:
    word = value.strip().lower() if isinstance(value, str) else value
    if not isinstance(word, str) or word not in valid:
        yaml = " YAML reads a bare on, off, yes or no as a boolean." if isinstance(value, bool) else ""
        raise ValueError(not_one_of(what, value, valid) + yaml)
    return word


def parse_flag(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _FLAGS:
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return _FLAGS[word]


def parse_number(name: str, value: object, *, above: float, at_most: float = math.inf) -> float:
    try:
        number = float(str(value))  # YAML 1.1 hands over 1e3 as a string
    except ValueError:
        number = math.nan
    if not above < number <= at_most:
        limit = f" and at most {at_most:g}" if math.isfinite(at_most) else ""
        raise ValueError(f"{name} must be a number above {above:g}{limit}, not {value!r}.")
    return number


def parse_count(name: str, value: object, *, least: int = 1) -> int:
    try:
        number = parse_number(name, value, above=least - 1)
    except ValueError:
        number = math.nan
    if not number.is_integer():
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(number)


def parse_directory(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError(f"{name} must be a folder's path or None, not {value!r}.")
    path = os.path.expanduser(value)
    if "://" in path:
        import fsspec

        try:
            fsspec.get_filesystem_class(path.partition("://")[0].rpartition("::")[2])
        except (ImportError, ValueError) as error:
            raise ValueError(
                f"{name} must be a local folder or a URL that fsspec can open: {path!r}: {error}"
            ) from None
    return str(path)


def parse_ignore(value: object) -> tuple[tuple[str, str | None], ...]:
    """Read ``kind`` and ``kind:glob`` entries from a list, or from one string with commas."""
    if value is None:
        return ()
    if isinstance(value, Mapping):  # YAML reads `kind: glob`, with a space, as a mapping
        value = [_entry(kind, glob) for kind, globs in value.items() for glob in _as_list(globs)]
    rules: list[tuple[str, str | None]] = []
    for entry in _as_list(value):
        if isinstance(entry, Mapping):
            rules += parse_ignore(entry)
        elif isinstance(entry, str):
            rules += [_parse_rule(text) for text in re.split(r"[,\n]", entry) if text.strip()]
        else:
            raise ValueError(f"ignore takes 'kind' or 'kind:glob' strings, not {entry!r}.")
    return tuple(rules)


def parse_names(name: str, value: object) -> tuple[str, ...]:
    """Read the names of fields from a list, or from one string with commas."""
    names: list[str] = []
    for entry in [] if value is None else _as_list(value):
        if not isinstance(entry, str) or entry.lstrip().startswith("["):  # a list's brackets, in a shell
            yaml = " Quote a name that YAML would read as a number or a boolean." * isinstance(entry, int | float)
            raise ValueError(f"{name} takes names of fields, in a list or as in 'id,title', not {entry!r}.{yaml}")
        names += filter(None, map(str.strip, re.split(r"[,\n]", entry)))
    return tuple(dict.fromkeys(names))


def parse_kinds(name: str, value: object) -> tuple[str, ...]:
    """Read kinds of finding from a list, or from one string with commas."""
    kinds: list[str] = []
    for entry in [] if value is None else _as_list(value):
        if not isinstance(entry, str):
            raise ValueError(f"{name} takes kinds of finding, such as 'divergence', not {entry!r}.")
        words = (word.replace("-", "_") for word in re.split(r"[,\n]", entry) if word.strip())
        kinds += [
            parse_choice(f"a kind that {name} knows", word, [k for k in KINDS if k != INTERNAL]) for word in words
        ]
    return tuple(dict.fromkeys(kinds))


def _entry(kind: object, glob: object) -> str:
    if glob is None or glob is True:
        return str(kind)
    if isinstance(glob, bool) or not isinstance(glob, str | int):  # YAML reads a layer named 0 as a number
        raise ValueError(f"ignore takes a glob for {kind!r}, or nothing for all names, not {glob!r}.")
    return f"{kind}:{glob}"


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else [value]


def _parse_rule(text: str) -> tuple[str, str | None]:
    written, colon, glob = (part.strip() for part in text.partition(":"))
    kind = written.lower().replace("-", "_")
    if kind not in KINDS:
        raise ValueError(not_one_of("a kind that ignore knows", written, KINDS))
    if colon and not glob:
        raise ValueError(
            f"the ignore entry {text.strip()!r} has no glob after its colon; write {kind!r} for all names."
        )
    return kind, glob or None


PARSERS: dict[str, Callable[[str, object], Any]] = {
    "action": lambda name, value: parse_choice("a valid action", value, ACTIONS),
    "report_dir": parse_directory,
    "ignore": lambda name, value: parse_ignore(value),
    "save_repro": parse_flag,
    "audit": parse_flag,
    "spike_factor": partial(parse_number, above=1),
    "time_limit": partial(parse_number, above=0, at_most=86400),
    "skip_spikes": parse_flag,
    "hold_scheduler": parse_flag,
    "max_consecutive_skips": parse_count,
    "max_skip_share": partial(parse_number, above=0, at_most=1),
    "repro_megabytes": partial(parse_number, above=0),
    "log_statistics": parse_flag,
    "log_depth": partial(parse_count, least=0),
    "replay": parse_flag,
    "sync": lambda name, value: parse_choice("a mode of sync", value, SYNC_MODES),
    "record_fields": parse_names,
    "stop_on": parse_kinds,
    "rewind": parse_flag,
}


def parse_options(owner: str, kinds: tuple[str, ...], given: Mapping[str, object]) -> Options:
    reject_unknown(owner, {name: value for name, value in given.items() if name not in PARSERS}, PARSERS)
    options = Options(kinds, **{name: PARSERS[name](name, value) for name, value in given.items()})
    if options.audit and not options.replay:
        raise ValueError("audit=True replays steps, so it cannot go with replay=False.")
    if options.action == "warn" and (options.stop_on or options.rewind):
        raise ValueError('action="warn" only reports, so it cannot go with stop_on or rewind=True.')
    for kind in (*options.stop_on, *[REWIND] * options.rewind):
        if kind not in kinds or (kind, None) in options.ignore:
            why = "it is ignored" if kind in kinds else f"{owner} does not look for it"
            raise ValueError(
                f"{'stop_on' if kind in options.stop_on else 'rewind=True'} needs the kind {kind!r}, but {why}."
            )
    return options
