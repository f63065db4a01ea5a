"""A healthy program is the same with the guard and without, by every route, whichever two habits it has.

Each habit meets one other. With ``HABIT_ROUNDS=n`` it meets ``2 * n``, and from 22 on it meets all.
"""

import importlib
import os
import random
from pathlib import Path

import pytest
import torch

from tests.frontends.loop.launch import run
from tests.untouched.programs import habits

pytestmark = pytest.mark.slow

PROGRAMS = Path(habits.__file__).parent
HABITS = [cls for cls in vars(habits).values() if isinstance(cls, type) and habits.Habit in cls.__mro__[1:]]
RING = random.Random(0).sample(HABITS, len(HABITS))
GAPS = range(1, min(int(os.environ.get("HABIT_ROUNDS", 1)), len(RING) // 2) + 1)
PAIRS = [(habit, RING[(at + gap) % len(RING)]) for gap in GAPS for at, habit in enumerate(RING)]
PAIRS = PAIRS if "HABIT_ROUNDS" in os.environ else PAIRS[::2]
# For each route: the arguments of the unguarded program and of the guarded one, and the options of `gradguard run`.
ROUTES = {
    "callback": ("trainer", "callback", None),
    "LoopGuard": ("loop", "LoopGuard", None),
    "run": ("loop", "loop", ()),
}


def start(pair, route, guard=None):
    for name in ("lightning", *pair[0].needs, *pair[1].needs):
        importlib.import_module(name)
    source, names = (PROGRAMS / "program.py").read_text(), [habit.__name__ for habit in pair]
    ranks = max(habit.ranks for habit in pair)
    return run(source, route, *names, guard=guard, ranks=ranks, beside=[PROGRAMS / "habits.py"])


def traces(result):
    """The exit codes, and each file but for the guard's reports. Standard output is one of them."""
    found = {"exit codes": result.codes}
    for path in result.folder.rglob("*"):
        name = path.relative_to(result.folder)
        if path.is_file() and name.parts[0] not in ("gradguard", "output"):
            found[str(name)] = content(path)
    return found


def content(path):
    if path.suffix == ".ckpt":  # with the guard's counters, under a key of their own, and the folder's path
        checkpoint = torch.load(path, weights_only=True)
        return sorted(checkpoint.keys() - {"gradguard"}), [
            value.tolist() for value in checkpoint["state_dict"].values()
        ]
    if path.suffix == ".pyc":  # it holds the time of its source
        return None
    return path.read_text().splitlines() if path.name.startswith("stdout") else path.read_bytes()


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: "+".join(habit.__name__ for habit in pair))
def test_healthy_program_is_untouched(pair, subtests):
    unguarded = {route: start(pair, route) for route in ("trainer", "loop")}
    for name, (plain_route, route, guard) in ROUTES.items():
        with subtests.test(name):
            plain, guarded = unguarded[plain_route], start(pair, route, guard)
            expected = traces(plain)
            assert expected["stdout0"][-1:] == ["threads []"], plain.output
            assert guarded.alarms == [] and "c10d" not in guarded.output, guarded.output
            assert traces(guarded) == expected, guarded.output


def test_a_change_would_be_seen():
    """`audit=True` runs steps again, which the count of steps shows."""
    pair = habits.Hooks, habits.SavesInTheStep
    plain, audited = traces(start(pair, "loop")), traces(start(pair, "loop", ["--audit"]))
    assert [name for name in plain if plain[name] != audited[name]] == ["stdout0"]
