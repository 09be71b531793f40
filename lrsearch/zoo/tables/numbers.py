"""Numbers as people write them: 1.234,5 and $(12) and 61.3 kg. Works on whole Arrow arrays."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Numbers = NDArray[np.float64]
Mask = NDArray[np.bool_]

_CURRENCY = re.compile(r"[A-Z]{0,2}\$|[€£¥₹₩₽₺]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD")
_SEPARATORS = "[ '\u2019]"
"""Thousands marks that are never a decimal mark."""
_PARTS = (
    r"(?s)^(?P<before>\D*?)"
    r"(?P<digits>[.,]?\d(?:[\d., '\x{2019}]*\d)?[.,]?(?:[eE][-+]?\d+)?)(?P<after>.*)$"
)
_AFFIXES = re.compile(
    r"(?P<bracket>\()?(?P<sign>[-+])?0(?P<unit>%|(?:[^\W\d_]|[°/·‰]){1,12}[23]?)?\.?"
    r"(?(bracket)\)|(?P<minus>-)?)"
)
_DIGITS = {
    point: rf"^(?:(?:\d+|[1-9]\d{{0,2}}(?:\{group}\d{{2,3}})*\{group}\d{{3}})(?:\{point}\d*)?"
    rf"|\{point}\d+)(?:[eE][-+]?\d+)?$"
    for point, group in (".,", ",.")
}
"""A number without sign or unit, for each decimal mark. Groups of two digits are Indian."""


def matches(texts: Any, pattern: str) -> Mask:
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))


def is_currency(unit: str) -> bool:
    return bool(_CURRENCY.fullmatch(unit))


def cast_plain(cells: Any, mark: str) -> Numbers | None:
    """The fast way, for cells that hold nothing but digits, a sign and `mark`. Else None."""
    if mark == ",":
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    try:
        pc.cast(cells[:100], pa.float64())  # a cast that fails is slow, so try a few cells first
        values = np.asarray(pc.cast(cells, pa.float64()))
    except pa.ArrowInvalid:
        return None
    return None if np.isinf(values).any() else values


@dataclass(frozen=True)
class WrittenNumbers:
    """Texts taken apart into `digits`, and the `scales` and `units` that stand around them.

    The scale is -1 for a minus and 0.01 for a percentage; it is NaN where a text is no number.
    """

    digits: Any
    scales: Numbers
    units: NDArray[np.object_]
    trailing_minus: Mask
    odd_spaces: Mask
    """Where spaces or apostrophes are not between thousands, as in a phone number or 5'11."""

    @classmethod
    def of(cls, texts: Any) -> Self:
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFKC"), "\u2212", "-")
        parts = pc.extract_regex(texts, _PARTS)
        before, digits, after = (pc.struct_field(parts, n).fill_null("") for n in range(3))
        # A column has few distinct affixes, such as "$0" and "-$0", so each is read only once.
        affixes = pc.binary_join_element_wise(before, after, "0").dictionary_encode()
        read = [_read_affixes(each) for each in affixes.dictionary.to_pylist()]
        scales, units, trailing_minus = (
            np.array([each[n] for each in read], dtype)[np.asarray(affixes.indices)]
            for n, dtype in enumerate((float, object, bool))
        )
        odd_spaces = matches(digits, rf"{_SEPARATORS}(\d\d?(\D|$)|\d{{4}})|\d{{4}}{_SEPARATORS}")
        digits = pc.replace_substring_regex(digits, _SEPARATORS, "")
        return cls(digits, scales, units, trailing_minus, odd_spaces)

    def values(self, mark: str) -> Numbers:
        """With `mark` as the decimal mark. NaN where a text is no number then."""
        digits = pc.if_else(matches(self.digits, _DIGITS[mark]), self.digits, None)
        digits = pc.replace_substring(digits, "," if mark == "." else ".", "")
        values = np.asarray(pc.cast(pc.replace_substring(digits, ",", "."), pa.float64()))
        return np.where(np.isinf(values), np.nan, self.scales * values)

    def fits(self, mark: str) -> Mask:
        return matches(self.digits, _DIGITS[mark]) & ~np.isnan(self.scales)

    def shown_mark(self) -> str | None:
        """The decimal mark of the first number that can be read in only one way."""
        with_point, with_comma = self.fits("."), self.fits(",")
        clear = np.flatnonzero(with_point != with_comma)
        return None if not len(clear) else "." if with_point[clear[0]] else ","

    def doubtful_minus(self) -> Mask:
        """2- may be a grade. It is a negative number only beside one like 15- or 2.5-."""
        if (self.trailing_minus & matches(self.digits, r"\d.*\d$")).any():
            return np.zeros_like(self.trailing_minus)
        return self.trailing_minus


def _read_affixes(text: str) -> tuple[float, str, bool]:
    """Scale, unit and trailing minus, from a number whose digits are replaced by one 0."""
    currency = "".join(_CURRENCY.findall(text))
    found = _AFFIXES.fullmatch(re.sub(_SEPARATORS, "", _CURRENCY.sub("", text)))
    if not found:
        return np.nan, "", False
    unit = found["unit"] or ""
    scale = (-1.0 if found["bracket"] or found["minus"] else 1.0) / (100 if unit == "%" else 1)
    if len(unit) > 1:  # kg is KG, but 5m is not 5M
        unit = unit.lower()
    return -scale if found["sign"] == "-" else scale, currency + unit, bool(found["minus"])


def same_unit(one: str, other: str) -> bool:
    """Also true of "year" and "years", but not of "m" and "ms"."""
    return one == other or (len(one) > 1 < len(other) and one.rstrip("s") == other.rstrip("s"))
