"""Single columns: what they are taken for, and their values."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrsearch.core.errors import InputError
from lrsearch.zoo.tables.columns import ColumnType, infer_type, numeric_example, read_values
from lrsearch.zoo.tables.sheet import Sheet

WEIGHTS = [f"{60 + n / 4}" for n in range(30)]
DAY_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y", "%m/%d/%y", "%d-%b-%y", "%d%b%Y"),
    *("%b %d %Y", "%B %d, %Y", "%a, %d %b %Y", "%b-%d-%Y", "%Y-%m", "%m/%Y", "%B %Y"),
]
quick = settings(max_examples=30)


def sheet_of(cells, beside=None, **options):
    columns = {"a": cells, **({"b": beside} if beside else {})}
    sheet = Sheet.from_arrow(pa.table(columns), Path("x.csv"))
    return replace(sheet, lines=sheet.lines + 1, **options)


def read(cells, held=None, **options):
    sheet = sheet_of(cells, **options)
    return read_values(sheet, "a", held or infer_type(sheet, "a"), "mend it").tolist()


def days(*moment):
    return datetime(*moment, tzinfo=UTC).timestamp() / 86400


@quick
@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=5),
    st.sampled_from([".,", ",.", ", ", ".'"]),
    st.sampled_from(["{}", "${}", "{} €", "{} kg", "{}°C", "USD {}"]),
)
def test_numbers_read_back_in_any_country(cents, marks, form):
    cells = [f"{each / 100:,.2f}".translate(str.maketrans(".,", marks)) for each in cents]
    assert read([*map(form.format, cells)], delimiter=";") == [each / 100 for each in cents]


def test_an_accountants_numbers():
    cells = ["(1,200.50)", "3.5-", "\u22122", "€ 7", "\uff11\uff12"]
    assert read(cells) == [-1200.5, -3.5, -2, 7, 12]
    assert read(["12%", "150 %", "0"]) == [0.12, 1.5, 0]
    assert read(["1 year", "2 Years", "0"]) == [1, 2, 0]


def test_a_column_that_is_stated_to_be_numeric_is_read_leniently():
    assert read(["2-", "12%", "€ 7", "$3", "1 2"], ColumnType("number")) == [-2, 0.12, 7, 3, 12]


@pytest.mark.parametrize("marker", [".", "unknown", "N/A", "#DIV/0!"])
def test_a_marker_for_no_value_is_a_gap_however_common(marker):
    values = read([*WEIGHTS, *[marker] * 3000])
    assert values[:30] == [*map(float, WEIGHTS)]
    assert np.isnan(values[30:]).all()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (WEIGHTS + ["<0.5"] * 15, "x.csv:32: '<0.5' in column 'a' is not a number"),
        (WEIGHTS + ["pending"] * 60, "'pending' in column 'a' is not a number"),
        ([*map(str, range(30))] + ["n.d."] * 15, "'n.d.' in column 'a' is not a number"),
        ([f"{each} {'kg' if n % 3 else 'lb'}" for n, each in enumerate(WEIGHTS)], "lb' .* in kg"),
        ([*(f"{each}k" for each in WEIGHTS), "300"], "'300' .* lacks the column's unit, k"),
        (["$1", "$2", "€3"], r"'€3' .* is in \$"),
        (["10%", "20%", "30"], "'30' .* lacks the column's unit, %"),
        ([*"123412341234", "2-"], "'2-' .* may be a grade or a negative number"),
        ([*WEIGHTS, "5'11"], "is not a number"),
        (["12", "1,234"], r"x.csv:3: '1,234' .* set data.decimal"),
        (["01/01/2024", "01/02/2024"], r"x.csv:3: '01/02/2024' .* day or month first"),
        (["2024-01-05"] * 9 + ["2024-02-30"], "x.csv:11: '2024-02-30' .* is not a date"),
        (["2024-01-05"] * 9 + ["today"], "'today' .* is not a date"),
        (["2024-01-05 10:00 EST"] * 9, "EST' .* is not a date"),
        (["13/01/2024", "14/01/2024", "01/13/2024"], "'01/13/2024' .* is not a date"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_what_is_doubtful_is_refused_by_column_and_example(cells, message):
    with pytest.raises(InputError, match=message):
        read(cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2-", "2+", "3"],
        ["1st", "2nd", "3rd"],
        ["10-19", "20-29", "30-39"],
        ["1. Mai 2024", "2. Mai 2024", "3. Mai 2024"],
    ],
    ids=" ".join,
)
def test_grades_and_ranges_are_categories_but_not_in_silence(cells):
    assert infer_type(sheet := sheet_of(cells * 5), "a").type == "category"
    assert numeric_example(sheet, "a") in cells


def test_words_are_plain_categories():
    assert infer_type(sheet := sheet_of(["May", "A1", "Ulm"]), "a").type == "category"
    assert numeric_example(sheet, "a") is None


def test_the_study_or_another_column_settles_a_decimal_mark():
    assert read(["1,234"], decimal=",") == [1.234]
    assert read(["1,234"], decimal=".") == read(["1.234"], beside=["3,5"], delimiter=";") == [1234]
    with pytest.raises(InputError, match=r"set data\.decimal"):
        read(["1.234"], beside=["3,5"], delimiter="\t")


def test_new_rows_are_held_to_the_unit_of_training():
    assert read(["61"], ColumnType("number", "kg")) == [61]
    with pytest.raises(InputError, match="is in kg"):
        read(["130 lb"], ColumnType("number", "kg"))
    with pytest.raises(InputError, match="lacks the column's unit, %"):
        read([12], ColumnType("number", "%"))


def test_the_column_the_study_or_training_settles_day_and_month():
    assert np.diff(read(["01/02/2024", "13/02/2024"])) == [12]
    assert read(["01/02/2024"], day_first=True) == [days(2024, 2, 1)]
    assert read(["01/02/2024"], ColumnType("date", "", day_first=False)) == [days(2024, 1, 2)]


@pytest.mark.slow
@quick
@given(
    st.lists(st.datetimes(datetime(1970, 1, 1), datetime(2060, 1, 1)), max_size=4),
    st.sampled_from(DAY_FORMATS),
    st.sampled_from(["", " %H:%M", " %I:%M:%S %p", " %H:%M:%S UTC", "T%H:%M:%S.%fZ"]),
)
def test_dates_are_what_strptime_makes_of_them(moments, day, clock):
    form = day + (clock if "%d" in day else "")
    cells = [each.strftime(form) for each in [*moments, datetime(2024, 12, 25, 13, 5)]]
    expected = [datetime.strptime(cell, form).replace(tzinfo=UTC) for cell in cells]
    assert read(cells) == [each.timestamp() / 86400 for each in expected]


@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("1974Q2", (1974, 4, 1)),
        ("Q4 2023", (2023, 10, 1)),
        ("Sept. 1st, 2024", (2024, 9, 1)),
        ("2024-W02", (2024, 1, 8)),
        ("2024-03-01 10:00:00+02:00", (2024, 3, 1, 8)),
        ("Mar 1 2024 10:00 GMT+0200", (2024, 3, 1, 8)),
        (19580329, (1958, 3, 29)),
        (19580329.0, (1958, 3, 29)),
        (datetime(2024, 3, 1, 8), (2024, 3, 1, 8)),
    ],
)
def test_other_spellings_of_dates(cell, moment):
    assert read([cell] * 10) == [days(*moment)] * 10
