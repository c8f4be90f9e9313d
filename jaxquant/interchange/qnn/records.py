"""Lenient JSON parsing for edited files: any Unicode encoding or case, and numbers as strings.

An object is parsed to a tuple of (key, value) pairs, so that a repeated key is seen, not lost.

    >>> record = Record((("Is_Symmetric", "False"), ("offset", "-128.0")))
    >>> record.flag("is_symmetric"), record.whole("offset")
    (False, -128)
"""

import functools
import itertools
import json
import math
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from jaxquant._util.types import Json
from jaxquant.interchange.qnn.structs import MAX_RANK

T = TypeVar("T")
MAX_BYTES = 4 * 2**30
_MOST = 2**31 - 1
_PREFIX = re.compile(r"^(qnn|qairt)[a-z]*?(encodingmapping|encoding|datatype|definition)")
_CONFLICT = object()  # Stands for a field that is given twice, with different values.


def load(path: str | os.PathLike[str]) -> tuple[tuple[str, Json], ...]:
    """Parses a file that holds one JSON object, as (key, value) pairs. Refuses a huge file."""
    if os.stat(path).st_size > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES} bytes.")
    if not (data := Path(os.fsdecode(path)).read_bytes()):
        raise ValueError("it is empty.")
    try:
        return pairs(json.loads(data, object_pairs_hook=tuple), "its content")
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"it is not valid JSON at {where}: {error.msg}.") from None
    except RecursionError:
        raise ValueError("it nests too deeply for a file of encodings.") from None


@functools.lru_cache(maxsize=1024)
def folded(key: str) -> str:
    """A key without case or separators, so `scale_offset` and `scaleOffset` compare equal."""
    return "".join(key.lower().replace("_", " ").replace("-", " ").split())


def shown(value: Json) -> str:
    """A value in a message, cut short."""
    return "an object" if isinstance(value, tuple) else reprlib.repr(value)


def pairs(value: Json, what: str) -> tuple[tuple[str, Json], ...]:
    """The members of an object, with their keys as they are."""
    if not isinstance(value, tuple):
        raise ValueError(f"{what} must be an object, not {shown(value)}.")
    return value


def _number(value: Json, field: str) -> float:
    try:
        number = float(value) if type(value) in (int, float, str) else math.nan
    except (OverflowError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        problem = "is missing" if value is None else f"must be a finite number, not {shown(value)}"
        raise ValueError(f"the field {field!r} {problem}.")
    return number


def _numbers(value: Json, field: str, whole: bool = False) -> np.ndarray:
    """A number, or evenly nested lists of them, as float64."""
    flat, shape = [value], []
    while flat and isinstance(flat[0], list):
        shape.append(len(flat[0]))
        even = all(isinstance(row, list) and len(row) == shape[-1] for row in flat)
        if not even or len(shape) > MAX_RANK:
            raise ValueError(f"the lists in the field {field!r} are uneven or nest too deeply.")
        flat = flat[0] if len(flat) == 1 else list(itertools.chain.from_iterable(flat))
    array = np.array(flat) if set(map(type, flat)) <= {float} else None
    if array is None or not np.isfinite(array).all():
        array = np.fromiter((_number(x, field) for x in flat), np.float64, len(flat))
    if whole and (wrong := array[array != np.rint(array)]).size:
        raise ValueError(f"the field {field!r} must hold whole numbers, not {wrong[0]}.")
    return array.reshape(shape)


class Record:
    """An object's fields, whatever their letter case. Null, blank and missing are the same."""

    __slots__ = ("fields",)

    def __init__(self, value: Json, what: str = "its entry") -> None:
        self.fields: dict[str, Json] = {}
        for key, item in pairs(value, what):
            if item is not None and item != "":
                earlier = self.fields.setdefault(folded(key), item)
                if earlier is not item and earlier != item:
                    self.fields[folded(key)] = _CONFLICT

    def __contains__(self, field: str) -> bool:
        return folded(field) in self.fields

    def get(self, field: str, default: Json = None) -> Json:
        value = self.fields.get(folded(field), default)
        if value is _CONFLICT:
            raise ValueError(f"the field {field!r} is given twice, with different values.")
        return value

    def first(self, *fields: str) -> str:
        """Which of several spellings is present; the first, if none is."""
        return next((field for field in fields if field in self), fields[0])

    def need(self, field: str, default: Json = None) -> Json:
        if (value := self.get(field, default)) is None:
            raise ValueError(f"the field {field!r} is missing.")
        return value

    def record(self, field: str) -> "Record":
        return Record(self.need(field), f"the field {field!r}")

    def items(self, field: str, default: Sequence[Json] | None = None) -> list[Json]:
        if not isinstance(value := self.need(field, default), list):
            raise ValueError(f"the field {field!r} must be a list, not {shown(value)}.")
        return value

    def numbers(self, field: str, default: float | None = None, whole: bool = False) -> np.ndarray:
        """A field's number or nested lists, as float64. An empty list counts as missing."""
        array = _numbers(self.need(field, default), field, whole)
        if array.size == 0 and default is None:
            raise ValueError(f"the field {field!r} is empty.")
        return array if array.size else np.array(default, np.float64)

    def whole(self, field: str, low: int = -_MOST, high: int = _MOST, default: Json = None) -> int:
        number = _number(self.get(field, default), field)
        if number != round(number) or not low <= number <= high:
            raise ValueError(
                f"the field {field!r} must be a whole number from {low} to {high}, not {number:g}."
            )
        return int(number)

    def choice(self, field: str, options: Mapping[str, T], default: Json = None) -> T:
        """The option that a field names, with any of QNN's prefixes. Its number will do too."""
        value = self.need(field, default)
        text = str(value).strip()
        name = _PREFIX.sub("", folded(text))
        for word, option in options.items():
            numbered = isinstance(option, int) and text.removesuffix(".0") == str(int(option))
            if numbered or folded(word) == name:
                return option
        raise ValueError(
            f"the field {field!r} must be one of {', '.join(options)}, not {shown(value)}."
        )

    def flag(self, field: str) -> bool:
        """A boolean field, which is false if it is missing."""
        return self.choice(field, {"true": True, "false": False}, False)

    def name(self) -> str:
        """A tensor's name. Editors turn names such as "130" into numbers."""
        name = self.need("name")
        if type(name) is int or (type(name) is float and name.is_integer()):
            return str(int(name))
        if not isinstance(name, str):
            raise ValueError(f"the field 'name' must be text, not {shown(name)}.")
        return name.strip()


def column(records: Sequence[Record], field: str, whole: bool = False) -> np.ndarray | None:
    """One number from each record, or None if none has the field."""
    values = [record.get(field) for record in records]
    if all(value is None for value in values):
        return None
    if isinstance(values[0], list):
        raise ValueError(f"the field {field!r} must be one number, not {shown(values[0])}.")
    return _numbers(values, field, whole)
