"""One spelling for names that tools write in several ways: ids, segments and labels' codes."""

import re

_WHOLE_WITH_POINT = re.compile(r"(-?[0-9]+)\.0")


def without_point(text: str) -> str:
    """`1234.0` is `1234`: a column of integers with a blank in it comes out of pandas as floats."""
    match = _WHOLE_WITH_POINT.fullmatch(text)
    return match[1] if match else text


def code_of(value: object) -> str:
    """`4837`, `4837.0` and `" 4837 "` are one code, and so are `true` and `"true"`."""
    return str(value).lower() if isinstance(value, bool) else without_point(str(value).strip())
