"""Each file format and dialect parses to the same table, or raises a specific error."""

import bz2
import gzip
import lzma
import random

import numpy as np
import pandas as pd
import pytest

from jaxhpo import JaxhpoError
from jaxhpo.io import decoding, text_grid
from jaxhpo.io.dataset import Roles, load_dataset
from jaxhpo.io.reading import read_table
from jaxhpo_envs.preprocessing.column_formats import ColumnFormat
from jaxhpo_envs.preprocessing.raw_table import ReadOptions
from jaxhpo_envs.preprocessing.schema import Schema

CLEAN = (
    "size,day,city,label\n1234.5,2024-01-02,Zürich,None\n,2024-03-25,NA,b\n20.75,,,None\n"
    "-3,2024-12-01,Zürich,b\n"
)
EXPECTED = {
    "size": [1234.5, "missing", 20.75, -3],
    "day": [
        *map(pd.Timestamp, ["2024-01-02", "2024-03-25"]),
        "missing",
        pd.Timestamp("2024-12-01"),
    ],
    "city": ["Zürich", "NA", "missing", "Zürich"],
    "label": ["None", "b", "None", "b"],
}
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def read_file(tmp_path):
    def read_file(content, name="table.csv", **options):
        if content is not None:
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        table = read_table(tmp_path / name, ReadOptions(**options))
        return table.parse_columns(list(table.columns), ReadOptions(**options))

    return read_file


def get_column_values(parsed):
    return parsed.frame.astype(object).fillna("missing").to_dict("list")


def format_dates(pattern):
    text = SEMICOLONS
    for day in ("2024-01-02", "2024-03-25", "2024-12-01"):
        text = text.replace(day, pd.Timestamp(day).strftime(pattern))
    return text


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n  \n"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",Zürich", ', "Zürich"'),
        CLEAN.replace("\n", ",\r\n"),
        f"{HEADER},\n{BODY}",
        f"{HEADER}\n" + BODY.replace("\n", ",\n"),
        CLEAN.replace("\n,", "\n\n,,,\n?,"),
        CLEAN.replace("\n,", "\nNA,"),
        "Sales of 2024\n\n" + CLEAN,
        "Sales,,,\nExported,2024-05-05,,\n,,,\n" + CLEAN,
        "X1,X2,X3,Y\n" + CLEAN,
        CLEAN.replace("NA,b", "NA,b,,"),
        SEMICOLONS.replace(".", ","),
        SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
        SEMICOLONS.replace("1234", "$1,234").replace("-3", "(3)"),
        CLEAN.replace("1234.5", '"1234,5"').replace("20.75", '"20,75"').replace("-3", "\u22123"),
        *map(format_dates, ["%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%d %b %Y", "%B %d, %Y"]),
        *map(
            format_dates, ["%Y/%m/%d", "%Y-%m-%dT01:00:00+01:00", "%d-%b-%y", "%m/%d/%Y 12:00 AM"]
        ),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
    ],
)
def test_csv_dialects_parse_to_the_same_table(read_file, content):
    assert get_column_values(read_file(content)) == EXPECTED


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files(read_file, suffix, module):
    compressed = module.compress(CLEAN.replace(",", "\t").encode())
    assert get_column_values(read_file(compressed, f"table.tsv.{suffix}")) == EXPECTED
    with pytest.raises(JaxhpoError, match="Cannot read"):
        read_file(compressed[:-20], f"table.tsv.{suffix}")


def test_workbooks_parquet_and_arff(read_file, tmp_path):
    frame = read_file(CLEAN).frame
    frame.to_parquet(tmp_path / "table.parquet")
    with pd.ExcelWriter(tmp_path / "table.xlsx") as book:
        pd.DataFrame({"Please cite": ["us"]}).to_excel(book, sheet_name="notes", index=False)
        frame.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
        book.sheets["data"]["A1"] = "A title"
    arff = (
        "% comment\n@relation r\n@attribute size numeric\n@attribute day date 'yyyy-MM-dd'\n"
        "@attribute city string\n@attribute label {None,b}\n@data\n"
    ) + BODY.replace("\n,", "\n?,").replace(",,,", ",?,?,")
    for parsed in (
        read_file(None, "table.parquet"),
        read_file(None, "table.xlsx"),
        read_file(arff, "table.arff"),
    ):
        assert get_column_values(parsed) == EXPECTED
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        frame.to_excel(book, sheet_name="a", index=False)
        frame.head(2).to_excel(book, sheet_name="b", index=False)
    with pytest.raises(JaxhpoError, match="Choose one with --sheet"):
        read_file(None, "two.xlsx")
    assert len(read_file(None, "two.xlsx", sheet="b").frame) == 2


def test_without_a_header_no_row_is_lost(read_file):
    assert list(get_column_values(read_file(BODY)).values()) == list(EXPECTED.values())
    assert list(read_file("0,1,2,y\n5,6,7,a\n8,9,9,a\n").frame) == ["0", "1", "2", "y"]
    assert len(read_file("x,a\ny,b\n" * 20).frame) == 40


DAY = pd.Timestamp(2021, 1, 6)
NUMERIC_ROWS = "".join(f"{n},x\n" for n in range(20))


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("a,b\n01/02/2024,x\n", "--date-order", {"date_order": "dmy"}, pd.Timestamp(2024, 2, 1)),
        ("a\tb\n1,234\tx\n5\ty\n", "--decimal", {"decimal": "."}, 1234),
        ("a\tb\n27.359\t0.5\n63.110\t1\n857\t2\n", "--decimal", {"decimal": ","}, 27359),
        ("a,b\n21/01/06,x\n21/03/25,y\n", "--date-order", {"date_order": "ymd"}, DAY),
        ("a;b\n1.234;x\n5;y\n", "--decimal", {"decimal": ","}, 1234),
        (f"a,b\n{NUMERIC_ROWS}lost,x\n", "row 21 has 'lost'", {"missing": ["lost"]}, 0),
        (f"a,b\n{NUMERIC_ROWS}7b,x\n", "--kind 'a=category'", {"kinds": {"a": "category"}}, "0"),
        (
            f"1990,2005,b\n{NUMERIC_ROWS.replace(',', ',1,')}",
            "--header-row 1",
            {"header_row": 1},
            0,
        ),
        ("400,402,label\n0.1,0.2,1\n0.3,0.4,0\n", "--header-row 1", {"header_row": 1}, 0.1),
        (b"a,b\n\x81\x8d,x\n", "--encoding", {"encoding": "cp850"}, "üì"),
    ],
)
def test_ambiguous_file_error_names_the_resolving_option(
    read_file, content, message, options, expected
):
    with pytest.raises(JaxhpoError, match=message):
        read_file(content)
    assert read_file(content, **options).frame.iloc[0, 0] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,a\n1,2\n", "2 columns are named 'a'"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4 has 3 fields"),
        ("a,b\nx,1,2\ny,3,4\n", "2 names, but the data has 3"),
        ('a,b\n1,"two\nlines"\n2,"y\n3,x\n4,x\n', "never closed"),
        ("a,b\n" + "".join(f"{n}.5 {'kg' if n % 2 else 'g'},x\n" for n in range(20)), "g and kg"),
        (bytes(range(256)), "not text"),
    ],
)
def test_malformed_file_is_rejected(read_file, content, message):
    with pytest.raises(JaxhpoError, match=message):
        read_file(content)


def test_decompressed_size_is_limited(read_file, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BYTES", 1000)
    with pytest.raises(JaxhpoError, match="Save it as Parquet"):
        read_file(gzip.compress(CLEAN.encode() * 100), "table.csv.gz")


def test_valid_utf8_is_decoded_as_utf8(read_file):
    assert read_file("a,b\n" + "冲关窗敖冲关,1\n" * 9).frame["a"][0] == "冲关窗敖冲关"


@pytest.mark.parametrize(
    ("content", "first_column"),
    [
        ("p;y\n12,-;a\n9,50;b\n3-;b\n", [12, 9.5, -3]),
        ("height,y\n5'7,a\n5'11,b\n", ["5'7", "5'11"]),
        ("0,1,5.1,3.5\n1,0,2.2,1.5\n", [0, 1]),
        ("Q1,Q2,Q3\nRating,City,Label\n" + "3,Rome,yes\n" * 20, [3] * 20),
        ("x\n1\n\n3\n\n", [1, "missing", 3]),
        ("review\ngood; fast\nbad\nok\n", ["good; fast", "bad", "ok"]),
        ("day,y\n01.02.2024,a\n", [pd.Timestamp(2024, 2, 1)]),
        pytest.param(f"a,b\n{'x' * 200_000},1\n", ["x" * 200_000], id="a long cell"),
    ],
)
def test_ambiguous_cells_are_parsed_correctly(read_file, content, first_column):
    assert next(iter(get_column_values(read_file(content)).values())) == first_column


def test_files_with_types_keep_their_values(read_file, tmp_path):
    frame = pd.DataFrame({"n": [1, -999], "empty": pd.array([None, None], "Int64")})
    frame.to_parquet(tmp_path / "table.parquet")
    assert get_column_values(read_file(None, "table.parquet", missing=["-999"]))["n"] == [
        1,
        "missing",
    ]
    arff = "@relation r\n@attribute 'a real one' integer\n@data\n1.5\n"
    assert get_column_values(read_file(arff, "table.arff")) == {"a real one": [1.5]}


def test_headerless_table_is_matched_by_position(tmp_path):
    def conform_text(text, columns):
        schema = Schema(
            {"a": "number", "b": "number"}, {"a": ColumnFormat(".")}, [], columns, "y", ","
        )
        (tmp_path / "new.csv").write_text(text)
        table = read_table(tmp_path / "new.csv", ReadOptions(), ["a", "b"])
        return schema.conform(table, ReadOptions()).frame.fillna(-1).to_numpy().tolist()

    assert conform_text("1.5,\n", ["a", "b", "y"]) == [[1.5, -1]]
    assert (
        conform_text("1.5,2,\n", ["a", "b", "y"])
        == conform_text("7,1.5,2\n", ["y", "a", "b"])
        == [[1.5, 2]]
    )
    with pytest.raises(JaxhpoError, match="Add a header"):
        conform_text("7,1.5,\n", ["y", "a", "b"])
    with pytest.raises(JaxhpoError, match="--decimal"):
        conform_text("a;b\n2,125;1\n", ["a", "b", "y"])


def test_codes_are_not_numbers(read_file):
    frame = read_file(
        "zip,card,version,n\n01234,12345678901234567891,1.2.10,1\n" * 1 + "99,1,3.1.4,2\n"
    ).frame
    assert frame.iloc[0].tolist() == ["01234", "12345678901234567891", "1.2.10", 1]


@pytest.mark.parametrize("seed", range(8))
def test_random_table_round_trips_through_each_dialect(read_file, seed):
    rng, row_count = np.random.default_rng(seed), 60
    words = ["a;b", 'say "hi"', "two\nlines", "é,", "None", "x|y"]
    frame = pd.DataFrame(
        {
            "real": np.where(
                rng.random(row_count) < 0.2,
                np.nan,
                rng.normal(0, 10.0 ** rng.integers(-8, 8), row_count),
            ),
            "whole": rng.integers(-5, 5000, row_count).astype(float),
            "word": pd.Categorical(rng.choice(words, row_count)),
            "when": pd.Timestamp(2020, 1, 1)
            + pd.to_timedelta(rng.integers(0, 10**8, row_count), "s"),
        }
    )
    separator, decimal_separator = random.Random(seed).choice(
        [",.", ";,", "\t.", "\t,", "|.", ",,"]
    )
    text = frame.to_csv(sep=separator, decimal=decimal_separator, index=False)
    pd.testing.assert_frame_equal(read_file(text).frame, frame, check_dtype=False, check_exact=True)


@pytest.fixture
def load_frame(tmp_path):
    def load_frame(frame, options=None, **roles):
        pd.DataFrame(frame).to_csv(tmp_path / "table.csv", index=False)
        return load_dataset(tmp_path / "table.csv", Roles(**roles), options)

    return load_frame


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["a", "b"], ["a", "b"]),
        (["TRUE", "FALSE"], [False, True]),
        (["0.", "1."], [0, 1]),
        (range(20), list(range(20))),
        (range(21), None),
        ([0.5, 1.0], None),
    ],
)
def test_task_is_inferred_from_the_target(load_frame, labels, classes):
    dataset = load_frame({"x": range(60), "y": np.resize(labels, 60)})
    assert (dataset.classes if classes is None else dataset.classes.tolist()) == classes
    assert sorted(dataset.label_texts) == (sorted(map(str, labels)) if classes else [])


def test_none_among_numbered_classes_is_never_dropped_silently(load_frame):
    frame = {"x": range(60), "y": ["None", "1", "2"] * 20}
    with pytest.raises(JaxhpoError, match="--missing None"):
        load_frame(frame)
    assert load_frame(frame, ReadOptions(missing=["None"])).unlabelled_count == 20
    assert len(load_frame(frame, ReadOptions(kinds={"y": "category"})).classes) == 3


def test_unlabelled_and_repeated_rows_are_counted(load_frame):
    dataset = load_frame({"x": [0, 1, 2, 2] * 5, "y": ["a", None, "a", "b"] * 5})
    assert (len(dataset.y), dataset.unlabelled_count, dataset.duplicates.n_repeated) == (15, 5, 12)


def test_column_kinds_are_inferred(load_frame):
    indices = np.arange(100)
    frame = {
        "customer_id": indices[::-1],
        "token": [f"u{7 * index}" for index in indices],
        "same": 1,
        "count": indices,
        "review": [f"it was {index} times as good" for index in indices],
        "is_new": indices % 2 == 0,
        "secret": indices,
        "w": indices,
        "y": indices % 3,
    }
    dataset = load_frame(frame, drop=["secret"], weight="w")
    assert dataset.schema.kinds == {"count": "number", "review": "text", "is_new": "boolean"}
    assert dataset.ignored == {
        "customer_id": "identifier",
        "token": "identifier",
        "same": "constant",
    }
    assert "customer_id" in load_frame(frame, ReadOptions(kinds={"customer_id": "number"})).X
    for roles, message in [
        ({"weight": "token"}, "must be numbers"),
        ({"drop": ["y"], "target": "y"}, "two roles"),
    ]:
        with pytest.raises(JaxhpoError, match=message):
            load_frame(frame, **roles)


def test_multi_block_file_parses_identically_with_a_schema(read_file, tmp_path, monkeypatch):
    monkeypatch.setattr(text_grid, "BLOCK_BYTES", 2000)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"distinct": rng.normal(size=600), "city": rng.choice(list("abc"), 600)})
    frame["count"] = rng.choice(["1", "20", "", "NA", "-999"], 600)
    frame["padded"] = rng.choice(["1.5", " 2", "n/a"], 600)
    frame["grouped"] = rng.choice(["1.125", "2.250"], 600)
    first = read_file(frame.to_csv(index=False, sep=";"), missing=["-999"], decimal=".")
    assert first.frame["distinct"].equals(frame["distinct"])
    assert first.frame["city"].tolist() == frame["city"].tolist()
    schema = Schema(first.kinds, first.formats, ["-999"])
    table = read_table(tmp_path / "table.csv", ReadOptions(), first.kinds)
    pd.testing.assert_frame_equal(schema.conform(table, ReadOptions()).frame, first.frame)
    assert schema.conform(table, ReadOptions(decimal=",")).frame["grouped"].max() == 2250
