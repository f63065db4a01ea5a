"""Lists and counts in running text."""

from collections.abc import Sequence


def listing(items: Sequence[object], most: int = 6) -> str:
    """Join items as ``a, b and c``. A list longer than ``most`` ends with a count of the rest."""
    words = [str(item) for item in items]
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def names(items: Sequence[str], most: int = 4) -> str:
    return listing([f"`{item}`" for item in items], most)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' if noun.endswith(('ch', 'ss')) else 's'}"


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Format a noun with its numbers, as in ``column 3``, ``columns 3 and 5`` or ``columns 3 to 9``."""
    if len(numbers) > 3 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{noun}s {numbers[0]} to {numbers[-1]}"
    return f"{noun}{'' if len(numbers) == 1 else 's'} {listing(numbers)}"


def rows(numbers: Sequence[int]) -> str:
    return numbered("row", numbers)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or "no message"
