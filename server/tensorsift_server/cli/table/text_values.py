"""Finds what the strings of a text file's column stand for, and parses them.

A column has a *form*, such as integers or dates, if every value has it. Otherwise it is text. A form that
could be read in two ways is refused, with the flag that settles it.
"""

import ast
import contextlib
import itertools
import json
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorsift._columns import cells_of
from tensorsift._shared.columns import (
    DAYS,
    MICROSECONDS,
    NANOSECONDS,
    Cells,
    ColumnType,
    Kind,
    bad_cell,
)
from tensorsift_server.errors import quoted
from tensorsift_server.tables import fit
from tensorsift_server.tables.times import parse_moment

#: What stands for null, in a column that is not text.
_NULLS = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "NaT", "\\N"])
#: A column with this share of numbers is of numbers, and any other value in it is an error, such as "Total".
MOSTLY = 0.75
_MARKED = re.compile(r"\d[.,]\d")
_DIGITS = r"[+-]?(?:0|[1-9]\d*)"  # With a leading zero it is a code, such as 01234.
_EXPONENT = r"(?:[eE][+-]?\d+)?"
_ISO_DATE, _ISO_TIME = r"\d{4}-\d\d-\d\d", r"[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?(?:Z|[+-]\d\d(?::?\d\d)?)?"
_MONTH = r"(?i:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])\w{0,6}\.?"
_CLOCK = r"(?:,?[T ]\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?)?"
_SPACES = " \u00a0\u202f'\u2019"


class Form(NamedTuple):
    pattern: re.Pattern[str]
    #: Gives a value for a string that matches. None for a form that is refused.
    parse: Callable[[str], Any] | None
    advice: str = ""


def _number(text: str) -> int | float:
    return int(text) if re.fullmatch(r"[+-]?\d+", text) else float(text)


def _localised(decimal: str) -> Form:
    """Numbers with this decimal mark, whose thousands may be grouped."""
    marks = ("," if decimal == "." else ".") + _SPACES
    whole = rf"(?:{_DIGITS}|[+-]?[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+)"
    plain = str.maketrans({decimal: "."} | dict.fromkeys(marks))
    pattern = rf"(?:{whole}(?:[{decimal}]\d*)?|[+-]?[{decimal}]\d+){_EXPONENT}|(?i:[+-]?(?:nan|inf|infinity))"
    return Form(re.compile(pattern, re.ASCII), lambda text: _number(text.translate(plain)))


def _list(text: str) -> Any:
    """A list as JSON, Python or NumPy writes it. NumPy puts no commas between the items."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if text[0] + text[-1] != "[]":
        raise ValueError("the column holds lists, which are written in square brackets")
    items = re.findall(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,\[\]'"]+|[\[\]'"]""", text[1:-1])
    if "..." in items:
        raise ValueError(
            "its middle was left out when it was saved; save Parquet, or lists in place of arrays"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) if item[0] in "'\"" else _number(item) for item in items]
    except (ValueError, SyntaxError):
        raise ValueError("the column holds lists, of numbers or of quoted strings") from None


def _time(text: str) -> str:
    try:
        parse_moment(text)
    except ValueError:
        raise ValueError("a timestamp is written as 2024-03-31 or 2024-03-31T09:30:00Z") from None
    return text


_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_BOOLS = Form(re.compile("(?i:true|false)"), lambda text: _TRUTHS[text.lower()])
_PLAIN = Form(
    re.compile(rf"(?:{_DIGITS}(?:\.\d*)?|[+-]?\.\d+){_EXPONENT}|(?i:[+-]?(?:nan|inf|infinity))", re.ASCII),
    _number,
)
_WHOLE = Form(re.compile(rf"{_DIGITS}(?:\.0)?", re.ASCII), lambda text: int(text.removesuffix(".0")))
_TIMES = Form(re.compile(rf"{_ISO_DATE}(?:{_ISO_TIME})?", re.ASCII), _time)
_LISTS = Form(re.compile(r"\[\s*(?:\]|[-+.\d'\"\[].*\])", re.DOTALL), _list)
_POINT, _COMMA = _localised("."), _localised(",")
_NUMERIC_DATE = r"\d\d?([/.-])\d\d?\1(?:\d\d)?\d\d|\d{4}([/.-])\d\d?\2\d\d?"
_WORDED_DATE = rf"\d\d?\.?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?, \d{{4}}"
_LOCAL_DATES = Form(
    re.compile(f"(?:{_NUMERIC_DATE}|{_WORDED_DATE}){_CLOCK}"),
    None,
    "is a date in a local form; save dates as 2024-03-31",
)
_GROUPED = rf"(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:[.,{_SPACES}]\d{{3}})+)(?:[.,]\d+)?"
_AMOUNTS = Form(
    re.compile(rf"[-+(\u2212]?(?:[$€£¥] ?)?-?{_GROUPED}[{_SPACES}]?[$€£¥%]?[-)]?"),
    None,
    "is a formatted number; save plain ones",
)


class Guess:
    """The forms that every value of a column has had so far, best first."""

    def __init__(self, delimiter: str, decimal: str | None, is_key: bool) -> None:
        """With no delimiter the file is JSON, which has forms of its own for all but timestamps."""
        numbers = [_PLAIN, _POINT, _COMMA] if decimal is None else [_POINT if decimal == "." else _COMMA]
        if is_key:
            self._forms = [_WHOLE] if delimiter else []
        else:
            self._forms = (
                [_BOOLS, *numbers, _TIMES, _LISTS, _LOCAL_DATES, _AMOUNTS] if delimiter else [_TIMES]
            )
        self._delimiter, self._numbers = delimiter, _WHOLE if is_key else numbers[0]
        self._nulls = _NULLS if delimiter else frozenset()
        #: The first value that has a point or a comma between digits, or else the first.
        self._example = ""
        #: How many values there are, how many are numbers, and whether any is digits that are not a number.
        self._count = self._number_count = 0
        self._has_codes = False

    def add(self, strings: Sequence[str | None]) -> None:
        present = [text for text in _stripped(strings, self._nulls) if text is not None]
        self._forms = [form for form in self._forms if all(map(form.pattern.fullmatch, present))]
        if self._forms and present and not _MARKED.search(self._example):
            self._example = next(filter(_MARKED.search, present), self._example or present[0])
        if self._delimiter:
            others = list(itertools.filterfalse(self._numbers.pattern.fullmatch, present))
            self._count = self._count + len(present)
            self._number_count = self._number_count + len(present) - len(others)
            self._has_codes |= any(text.isascii() and text.isdecimal() for text in others)

    def form(self, name: str, target: ColumnType | None) -> Form | None:
        """The form to parse by, or None for text. `target` is the column's type, if that is decided.

        If some values lack the form that the column should have, parsing by it will name their row.
        """
        if target and target.kind is Kind.STRING:
            return None
        if target and self._delimiter and not any(form.parse for form in self._forms):
            if target.kind is Kind.NUMBER and not target.shape:
                return _BOOLS if target.dtype == bool else self._numbers
            return _TIMES if target.kind is Kind.TIMESTAMP else _LISTS
        if not self._forms or not self._example:
            is_numeric = self._number_count >= MOSTLY * self._count > 0 and not self._has_codes
            return self._numbers if is_numeric else None
        best, subject = self._forms[0], f"column {quoted(name)}: {quoted(self._example)}"
        if (
            _COMMA in self._forms[1:]
            and _MARKED.search(self._example)
            and (best is not _PLAIN or self._delimiter == ";")
        ):
            raise ValueError(
                f"{subject} may have decimals or thousands; say which, with --decimal . or --decimal ,"
            )
        if not best.parse:
            raise ValueError(
                f"{subject} {best.advice}, or --type {quoted(name + '=string')} keeps it as text"
            )
        return best

    def cells(self, name: str, strings: Sequence[str | None], form: Form | None) -> Cells:
        if form is None or form.parse is None:
            return cells_of(name, strings)
        values: list[Any] = []
        for row, text in enumerate(_stripped(strings, self._nulls)):
            try:
                values.append(None if text is None else form.parse(text))
            except (ValueError, KeyError) as error:
                cause = (
                    error
                    if form in (_LISTS, _TIMES)
                    else f"the column holds {'bools' if form is _BOOLS else 'numbers'}"
                )
                raise bad_cell("BAD_VALUE", name, row, f"it is {quoted(text or '')}, and {cause}") from None
        cells = cells_of(name, values)
        return fit.fit(cells, _time_type(list(filter(None, values)))) if form is _TIMES else cells


def _time_type(texts: list[str]) -> ColumnType:
    if not any(":" in text for text in texts):
        return ColumnType(Kind.TIMESTAMP, DAYS)
    is_fine = any(re.search(r"\.\d{6}0*[1-9]", text) for text in texts)
    zone = "UTC" if any(re.search(r":.*[Z+-]", text) for text in texts) else ""
    return ColumnType(Kind.TIMESTAMP, NANOSECONDS if is_fine else MICROSECONDS, (), zone)


def _stripped(strings: Sequence[str | None], nulls: frozenset[str]) -> list[str | None]:
    return [None if text is None or (own := text.strip()) in nulls else own for text in strings]
