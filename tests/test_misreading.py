"""Ambiguous tables: every line is parsed or reported as skipped, and every column is retained."""

import datetime
import decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from jaxhpo import JaxhpoError, TableEncoder
from jaxhpo.io.dataset import Roles, load_dataset
from jaxhpo.io.labels import choose_positive_class
from jaxhpo.io.reading import read_table
from jaxhpo_envs.preprocessing.raw_table import ReadOptions

ROW_COUNT = 60
RNG = np.random.default_rng(0)
AMOUNTS = RNG.permutation(90_000)[:ROW_COUNT] + 100
SHOP = pd.DataFrame(
    {
        "region": np.resize(["North", "South", "West"], ROW_COUNT),
        "units": RNG.integers(1, 50, ROW_COUNT),
        "price": RNG.uniform(1, 90, ROW_COUNT).round(2),
        "note": "ok",
        "label": np.resize(["yes", "no"], ROW_COUNT),
    }
)
HEADER, *LINES = SHOP.to_csv(index=False).splitlines()


def format_total_row(label, rows=SHOP):
    return f"{label},{rows['units'].sum()},{rows['price'].sum():.2f},,"


@pytest.fixture
def read_lines(tmp_path):
    def read_lines(lines, name="table.csv", encoding="utf-8"):
        if lines is not None:
            (tmp_path / name).write_text("\n".join(lines) + "\n", encoding)
        table = read_table(tmp_path / name, ReadOptions())
        return table.parse_columns(list(table.columns), ReadOptions()).frame, " ".join(table.notes)

    return read_lines


@pytest.fixture
def load_columns(tmp_path):
    def load_columns(columns, options=None, **roles):
        n_rows = len(next(iter(columns.values())))
        others = {"x": np.arange(n_rows) / 7, "y": np.arange(n_rows) % 2}
        frame = pd.DataFrame(
            columns | {name: column for name, column in others.items() if name not in columns}
        )
        frame.to_csv(tmp_path / "table.csv", index=False)
        return load_dataset(tmp_path / "table.csv", Roles("y", **roles), options)

    return load_columns


@pytest.mark.parametrize(
    ("lines", "expected_note"),
    [
        ([HEADER, *LINES, format_total_row("Total")], "1 total row"),
        ([HEADER, *LINES, "", format_total_row("Yhteensä")], "1 total row"),
        ([HEADER, *LINES, format_total_row("")], "1 total row"),
        (
            [
                *(HEADER, *LINES[:20], format_total_row("Subtotal", SHOP[:20])),
                *(
                    *LINES[20:],
                    format_total_row("Subtotal", SHOP[20:]),
                    format_total_row("Grand total"),
                ),
            ],
            "3 total rows",
        ),
        ([HEADER, *LINES[:30], HEADER, *LINES[30:]], "1 repeated header"),
        ([HEADER, *LINES[:30], f"\ufeff{HEADER}", *LINES[30:]], "1 repeated header"),
        ([HEADER, ",pieces,EUR,,", *LINES], "units"),
        ([HEADER, "-,[1],(€),-,-", *LINES], "units"),
        ([HEADER, *LINES, "Source: our tills,,,,"], "1 footnote"),
        ([HEADER, *LINES, "", "Made on Monday, by hand", "(60 rows)"], "2 comments"),
        (["```csv", HEADER, *LINES, "```"], "1 comment"),
        ([HEADER, *LINES[:9], "# checked so far", *LINES[9:]], "1 comment"),
    ],
)
def test_non_data_rows_are_skipped_and_reported(read_lines, lines, expected_note):
    frame, notes = read_lines(lines)
    pd.testing.assert_frame_equal(frame, read_lines([HEADER, *LINES])[0])
    assert expected_note in notes


def test_rows_that_resemble_totals_are_retained(read_lines):
    for last in ("Total,7,3.5,ok,yes", "West,5000,3.5,,yes", "Mean Street,3,2.5,ok,no"):
        assert len(read_lines([HEADER, *LINES, last])[0]) == ROW_COUNT + 1
    assert len(read_lines([HEADER, *LINES, *["Total,7,3.5,ok,yes"] * 9])[0]) == ROW_COUNT + 9


@pytest.mark.parametrize("seed", range(20))
def test_unmatched_quotes_drop_no_row(read_lines, seed):
    rng, frame = np.random.default_rng(seed), SHOP.astype(str)
    column, rows = rng.choice(["region", "note", "label"]), np.sort(rng.permutation(ROW_COUNT)[:3])
    texts = ['"great', rng.choice(['24" wide', '24"', '"', '"so']), '"a" or b'][: 1 + seed % 3]
    frame.loc[rows[: len(texts)], column] = texts
    actual = read_lines([HEADER, *map(",".join, frame.to_numpy())])[0]
    assert actual["units"].tolist() == SHOP["units"].tolist()
    assert actual[column][rows[0]] == '"great'


def test_quoted_multiline_cells_are_preserved(read_lines):
    text = "12 Main St, Apt 4\nSpringfield, IL"
    frame, notes = read_lines(["n,address,y", *(f'{n},"{text}",a' for n in range(9))])
    assert frame["address"].tolist() == [text] * 9
    assert "several lines" in notes


def test_merged_cells_give_each_row_their_value(read_lines, tmp_path):
    book = openpyxl.Workbook()
    rows = [["Sales"], ["region", "size", "n"], ["North", 1.125, "1,5"], [None, 2.25, "2,5"]]
    for row in [*rows, ["South", 3.375, "3,5"]]:
        book.active.append(row)
    book.active.merge_cells("A1:C1")
    book.active.merge_cells("A3:A4")
    hidden = book.create_sheet()
    hidden.sheet_state = "hidden"
    hidden.append([1, 2])
    hidden.append([3, 4])
    book.save(tmp_path / "table.xlsx")
    assert read_lines(None, "table.xlsx")[0].to_dict("list") == {
        "region": ["North", "North", "South"],
        "size": [1.125, 2.25, 3.375],
        "n": [1.5, 2.5, 3.5],
    }


def test_a_code_page_is_named_with_a_value_that_depends_on_it(read_lines):
    notes = read_lines(["a,b", "1,Köln", "2,Bern"], encoding="cp1252")[1]
    assert all(part in notes for part in ("cp1252", "'Köln'", "--encoding"))


@pytest.mark.parametrize(
    ("format_amount", "factor"),
    [
        ("{} kr".format, 1),
        ("{}kg".format, 1),
        ("{} m²".format, 1),
        ("R$ {}".format, 1),
        ("Rs.{}".format, 1),
        ("{:,}".format, 1),
        (lambda n: f"€{n / 1000}M" if n % 2 else f"€{n}K", 1000),
        (lambda n: f"0{n}" if n == AMOUNTS[5] else n, 1),
        (lambda n: str(n).translate({48 + digit: 0xFF10 + digit for digit in range(10)}), 1),
        (lambda n: f"{n // 3600}:{n // 60 % 60:02}:{n % 60:02}", 1 / 86_400),
    ],
)
def test_amounts_and_times_are_features(load_columns, format_amount, factor):
    dataset = load_columns({"price_index": list(map(format_amount, AMOUNTS.tolist()))})
    np.testing.assert_allclose(dataset.X["price_index"], AMOUNTS * factor)


def test_only_identifiers_are_dropped(load_columns):
    keys = {"order_no": RNG.permutation(ROW_COUNT) + 500, "user_id": AMOUNTS}
    keys["code"] = [f"{n:06}" for n in AMOUNTS]
    seats = [f"{n % 25}{'ABC'[n % 3]}" for n in range(ROW_COUNT // 2)] * 2
    dataset = load_columns(keys | {"cost_index": AMOUNTS, "seat": seats})
    assert set(dataset.ignored) == set(keys)
    assert dataset.schema.kinds["seat"] == "category"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["03/25/55", "12/31/62", "01/15/70"], ["1955-03-25", "1962-12-31", "1970-01-15"]),
        (["25-Mar-48", "1-Jan-79", "2-Feb-04"], ["1948-03-25", "1979-01-01", "2004-02-02"]),
        (["25/03/24", "26/04/24", "02/05/31"], ["2024-03-25", "2024-04-26", "2031-05-02"]),
        (["99/01/06", "00/02/25", "01/03/01"], ["1999-01-06", "2000-02-25", "2001-03-01"]),
        (["44983", "44931", "44978.5"], ["2023-02-26", "2023-01-05", "2023-02-21 12:00"]),
    ],
)
def test_dates_are_in_the_right_century(read_lines, cells, expected):
    frame = read_lines(["date,y", *(f"{cell},a" for cell in cells)])[0]
    assert frame["date"].tolist() == list(map(pd.Timestamp, expected))


@pytest.mark.parametrize(
    ("labels", "n_classes"),
    [
        (["Yes", "yes", "No", "NO", "Y"], 2),
        (["Zürich", "ZÜRICH", "Zu\u0308rich", "New\u00a0York", "new  york"], 2),
        (["m", "M", "f"], 2),
        (["a", "A", "b"], 3),
        (["hid", "hId", "had"], 3),
        (["AABB", "AaBb", "AaBB", "aabb"], 4),
        (["None", "low", "high"], 3),
        (["NA", "EU", "AS"], 3),
        (["+", "-"], 2),
    ],
)
def test_spellings_of_one_label_are_one_class(load_columns, labels, n_classes):
    columns = {"y": np.resize(labels, ROW_COUNT)}
    assert len(load_columns(columns).classes) == n_classes
    assert len(load_columns(columns, ReadOptions(kinds={"y": "category"})).classes) == len(labels)


def test_rare_na_labels_raise_an_ambiguity_error(load_columns):
    columns = {"y": ["cat", "dog"] * 28 + ["NA", "NA", "null", "NA"]}
    with pytest.raises(JaxhpoError, match="--missing NA --missing null"):
        load_columns(columns)
    assert load_columns(columns, ReadOptions(missing=["NA", "null"])).unlabelled_count == 4


@pytest.mark.parametrize(
    ("common", "rare", "positive"),
    [
        ("stayed", "churned", "churned"),
        ("1", "2", "2"),
        ("2", "1", "1"),
        ("1", "0", "1"),
        ("1.0", "-1.0", "1.0"),
        ("Yes", "No", "Yes"),
        ("ja", "nein", "ja"),
        ("spam", "not spam", "spam"),
    ],
)
def test_positive_class_is_inferred_or_overridden(common, rare, positive):
    texts = sorted([common, rare])
    y = np.array([texts.index(common)] * 3 + [texts.index(rare)])
    assert texts[choose_positive_class(y, texts, None)] == positive
    assert texts[choose_positive_class(y, texts, common.upper())] == common


def test_duplicates_share_a_group_despite_serial_columns(load_columns):
    rows = np.tile(np.arange(50), 3)
    columns = dict(zip("abx", RNG.normal(size=(3, 50))[:, rows], strict=True)) | {"y": rows % 2}
    serial = RNG.permutation(10**6)[:150]
    for name, roles in [
        ("id", {}),
        ("ref", {}),
        ("w", {"weight": "w"}),
        ("g", {"group": "g"}),
        ("junk", {"drop": ["junk"]}),
    ]:
        groups = load_columns(columns | {name: serial}, **roles).groups
        assert pd.factorize(groups)[0].tolist() == rows.tolist()
    # Answers to two questions repeat by chance, and as groups could not be split.
    survey = load_columns({"id": serial, "a": rows % 2, "x": rows % 3})
    assert len(set(survey.groups)) == 150


def test_target_leakage_is_detected(load_columns):
    y = RNG.integers(0, 3, 200)
    columns = {"code": 7 - y, "word": np.array(list("pqr"))[y], "hint": y + RNG.normal(size=200)}
    assert load_columns(columns | {"y": y}).target_leakage_columns == ["code", "word"]
    price = RNG.uniform(1, 9, 200)
    columns = {"log": np.log(price), "near": price + RNG.normal(size=200), "y": price}
    assert load_columns(columns).target_leakage_columns == ["log"]


def test_partitioned_parquet_with_int96_and_decimal_columns(read_lines, tmp_path):
    days = [datetime.datetime(1500, 1, 2), datetime.datetime(9999, 12, 31)]
    codes = [1234567890123456789, None]
    table = pa.table(
        {"day": days, "code": codes, "long": [decimal.Decimal(codes[0]), None]},
    )
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "_SUCCESS").touch()
    for name in "ab":
        path = tmp_path / "parts" / f"{name}.parquet"
        pyarrow.parquet.write_table(table, path, use_deprecated_int96_timestamps=True)
    frame = read_lines(None, "parts")[0]
    assert frame["day"].tolist() == days * 2
    assert frame["code"][0] == frame["long"][0] == str(codes[0])


def test_the_encoder_takes_dates_of_any_type():
    days = pd.Series(pd.date_range("2024-01-01", periods=9, freq="37D"))
    expected = TableEncoder().fit_transform(days.to_frame())
    zoned = days.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for column in (zoned, days.dt.date, days.dt.to_period("D")):
        np.testing.assert_array_equal(TableEncoder().fit_transform(column.to_frame()), expected)
