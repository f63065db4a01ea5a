"""The shapes and dtypes that a loader's batches have had, and how another batch differs from them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from lightning_gradguard.support import words
from lightning_gradguard.support.nested import arrays_in, tensor_fields, walk

_MOST_FORMS = 256  # of one field


class Form(NamedTuple):
    """The dtype and shape of one record's part of a field."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]" if self.shape else self.dtype


class Oddity(NamedTuple):
    """One way in which a batch differs from those before it. The lowest ``rank`` is the likeliest cause of an error."""

    rank: int
    text: str
    field: str | None
    rows: tuple[int, ...]
    marks: tuple[str, ...]  # what an error about it would be likely to mention


def forms_in(value: object, path: str = "batch") -> dict[str, Form]:
    arrays = ((name, array) for name, array in arrays_in(value, path) if not getattr(array, "is_nested", False))
    return {name: Form(str(array.dtype).removeprefix("torch."), tuple(array.shape)) for name, array in arrays}


class Shapes:
    """What is usual in one loader's batches. The first batch shows which lists and dimensions count the records."""

    def __init__(self, first: object, rows: int | None) -> None:
        forms = forms_in(first)
        leading = Counter(form.shape[0] for form in forms.values() if form.shape)
        rows = rows or next(iter(leading.most_common(1)), (0,))[0]
        lists = [path for path, value in walk(first, "batch") if type(value) in (list, tuple) and len(value) == rows]
        # A batch of two records looks just like a pair of fields.
        lists = [path for path in lists if path != "batch" or leading[rows] < len(forms)]
        self._item = re.compile(rf"({'|'.join(map(re.escape, lists)) or '$^'})\[(\d+)\]")
        stacked = {path: form.shape[:2] for path, form in forms.items() if not self._item.match(path)}
        self._dims = {path: shape.index(rows) for path, shape in stacked.items() if rows in shape}
        self._forms: defaultdict[str, Counter[Form]] = defaultdict(Counter)
        self._sizes: set[int] = set()
        self._always: set[str] | None = None
        self._ever_blank: set[str] = set()
        self.count = 0

    def add(self, batch: object) -> None:
        size, fields = self._read(batch)
        self._sizes.add(size)
        self._always = set(fields) if self._always is None else self._always & fields.keys()
        self._ever_blank.update(self._blank_rows(batch))
        self.count += 1
        for name, forms in fields.items():
            self._forms[name].update(forms.values() if len(self._forms[name]) < _MOST_FORMS else ())

    def oddity_of(self, batch: object) -> Oddity | None:
        return min(self._oddities(batch), key=lambda oddity: oddity.rank, default=None) if self.count else None

    def _read(self, batch: object) -> tuple[int, dict[str, dict[int | None, Form]]]:
        """Return the number of records, and each field's forms by row. None stands for all rows."""
        size, fields = 0, defaultdict[str, dict[int | None, Form]](dict)
        for path, form in forms_in(batch).items():
            if item := self._item.match(path):
                size = max(size, int(item[2]) + 1)
                fields[f"{item[1]}[row]{path[item.end() :]}"][int(item[2])] = form
            elif (dim := self._dims.get(path, len(form.shape))) < len(form.shape):
                size = size or form.shape[dim]
                fields[path][None] = Form(form.dtype, form.shape[:dim] + form.shape[dim + 1 :])
            else:
                fields[path][None] = form
        return size, fields

    def _blank_rows(self, batch: object) -> dict[str, tuple[int, ...]]:
        """Return each stacked field's rows that are all zero, as the mask of a record with no target is."""
        blank = {}
        for path, field in tensor_fields(batch).items():
            if path in self._dims and field.ndim > 1 and field.numel() > field.shape[self._dims[path]]:
                others = tuple(dim for dim in range(field.ndim) if dim != self._dims[path])
                is_filled = (
                    field.any(others).tolist() if field.element_size() > 1 or not field.is_floating_point() else ()
                )
                blank[path] = tuple(row for row, each in enumerate(is_filled) if not each)
        return {path: rows for path, rows in blank.items() if rows}

    def _oddities(self, batch: object) -> Iterator[Oddity]:
        size, fields = self._read(batch)
        for name in sorted(self._always or ()):
            key = re.findall(r"\w+", name)[-1]
            lacking = tuple(row for row in range(size) if "[row]" in name and row not in fields.get(name, ()))
            if lacking or name not in fields:
                yield Oddity(1, f"`{name}` is missing", name, lacking, (key, "NoneType"))
        for name, forms in fields.items():
            odd = {row: why for row, form in forms.items() if (why := _difference(form, self._forms.get(name)))}
            if odd:
                rank, text, marks = min(odd.values())
                rows = tuple(row for row, why in odd.items() if row is not None and why[0] == rank)
                text = text if "[row]" in name or name in self._dims else text.replace(" for each record", "")
                yield Oddity(rank, f"`{name}` {text}", name, rows, marks)
        for name, rows in self._blank_rows(batch).items():
            if name not in self._ever_blank:
                yield Oddity(
                    5,
                    f"`{name}` is all zero in {words.rows(rows)}, and in no batch that was compared",
                    name,
                    rows,
                    ("0", "empty"),
                )
        if size not in self._sizes and (len(self._sizes) == 1 or size <= 1):
            text = f"it has {words.counted(size, 'record')}, where those before had {max(self._sizes)}"
            yield Oddity(2 if size <= 1 else 4, text, None, (), (str(size), *["shape", "dimension"] * (size <= 1)))


def _difference(form: Form, usual: Counter[Form] | None) -> tuple[int, str, tuple[str, ...]] | None:
    """Return the rank, the words and the marks of how a form differs from the usual ones, or None if it does not."""
    if not usual or form in usual:
        return None
    typical = usual.most_common(1)[0][0]
    if 0 in form.shape and not any(0 in each.shape for each in usual):
        return 0, f"is empty, as {form}, which none was before", ("0", "empty")
    text = f"is {form} for each record, where it was {typical}"
    if all(form.dtype != each.dtype for each in usual):
        return 1, text, ("type", "dtype")
    if not (alike := [each.shape for each in usual if len(each.shape) == len(form.shape)]):
        return 1, text, ("shape", "dimension", "dimensions", "size")
    seen = [set(sizes) for sizes in zip(*alike, strict=True)]
    for size, sizes in zip(form.shape, seen, strict=True):
        if len(sizes) == 1 and size not in sizes:
            return 3, text, (str(size),)
    for size, sizes in zip(form.shape, seen, strict=True):
        if not min(sizes) <= size <= max(sizes):
            return 5, f"is {form} for each record, where that size was {min(sizes)} to {max(sizes)}", (str(size),)
    return None
