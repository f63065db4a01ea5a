"""The manual page on each kind of fault. The pages ship in the package, for `gradguard explain`."""

from importlib import resources


def page(kind: str) -> str:
    return (resources.files(__package__) / "kinds" / f"{kind}.md").read_text(encoding="utf-8")


def title(kind: str) -> str:
    return page(kind).partition("\n")[0].removeprefix("# ")
