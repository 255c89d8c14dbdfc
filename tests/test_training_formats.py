"""Missing values and time zones, in the training table and in later ones."""

import errno
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxhpo import JaxhpoError, TableEncoder
from jaxhpo.io.dataset import load_dataset
from jaxhpo.io.reading import read_table
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions


@pytest.fixture
def load_cells(tmp_path):
    def load_cells(cells, options=None):
        rows = [f"{cell};{index % 2}" for index, cell in enumerate(cells * 4)]
        (tmp_path / "table.csv").write_text("\n".join(["x;y", *rows]))
        return load_dataset(tmp_path / "table.csv", options=options)

    return load_cells


def conform_cells(dataset, cells):
    parsed = dataset.schema.conform(RawTable.from_frame(pd.DataFrame({"x": cells})), ReadOptions())
    return parsed.frame["x"], " ".join(parsed.notes)


@pytest.mark.parametrize(
    ("missing", "cells"),
    [
        ("-999", ["1.5", "2", "-999.0", "-999.000", "-9.99e2"]),
        ("-999", ["1,5", "2", "-999,00"]),
        ("-999.0", ["1.5", "2", "-999"]),
        ("-999,9", ["1.5", "2", "-999.90"]),
        ("9999", ["1,5", "2", "9.999,00"]),
    ],
)
def test_a_missing_number_matches_by_value(load_cells, tmp_path, missing, cells):
    dataset, expected = (
        load_cells(cells, ReadOptions(missing=[missing])),
        [1.5, 2] + [np.nan] * (len(cells) - 2),
    )
    np.testing.assert_array_equal(dataset.X["x"], expected * 4)
    later = dataset.schema.conform(read_table(tmp_path / "table.csv", ReadOptions()), ReadOptions())
    np.testing.assert_array_equal(later.frame["x"], expected * 4)


def test_a_missing_number_matches_in_float32(load_cells):
    dataset = load_cells(["1.5", "2", "-999.9"], ReadOptions(missing=["-999.9"]))
    assert conform_cells(dataset, np.float32([2, -999.9]))[0].isna().tolist() == [False, True]


def test_a_model_of_an_earlier_release_matches_missing_by_text(load_cells):
    dataset = load_cells(
        ["1.5", "-999", "-999.0"], ReadOptions(missing=["-999"], missing_by_value=False)
    )
    np.testing.assert_array_equal(conform_cells(dataset, ["-999", "-999.0"])[0], [np.nan, -999])


@pytest.mark.parametrize("cells", [["None", "NA", "a"], ["None", "", "a"]])
def test_nan_is_reported_if_it_has_two_meanings(load_cells, cells):
    column, notes = conform_cells(load_cells(cells), ["a", None])
    assert column.isna().tolist() == [False, True]
    assert "keep_default_na=False" in notes


@pytest.mark.parametrize(
    "labels", [pd.array([False, True, None]), pd.array([2**60 + 1, 2**60 + 2, None], "Int64")]
)
def test_nullable_labels_in_a_parquet_file_keep_their_type(tmp_path, labels):
    frame = pd.DataFrame({"x": np.arange(30) / 7, "y": labels[np.arange(30) % 3]})
    frame.to_parquet(tmp_path / "table.parquet")
    classes = load_dataset(tmp_path / "table.parquet").classes
    assert (classes.tolist(), classes.dtype.kind) == (labels[:2].tolist(), labels.dtype.kind)


def read_hours(training_times, times, kinds):
    encoder = TableEncoder(kinds=kinds).fit(pd.DataFrame({"time": training_times}))
    return encoder.transform(pd.DataFrame({"time": times}))[:, -1].tolist()


@pytest.mark.parametrize("zone", ["Z", "+05:30", "-0800", " UTC"])
def test_times_without_a_zone_get_the_training_offset(zone):
    times = ["2024-01-05 09:00:00", "2024-07-05 23:00:00"]
    zoned_times, kinds = [time + zone for time in times], {"time": "date"}
    assert read_hours(zoned_times, times, kinds) == read_hours(zoned_times, zoned_times, kinds)
    assert read_hours(times, zoned_times, kinds) == [9, 23]
    parsed = pd.to_datetime(zoned_times)
    assert read_hours(parsed, times, None) == read_hours(parsed, parsed, None)


def test_naive_times_are_rejected_after_several_training_offsets():
    times = ["2024-01-05 09:00+01:00", "2024-07-05 09:00+02:00"]
    with pytest.raises(JaxhpoError, match="several UTC offsets"):
        read_hours(times, ["2024-07-05 09:00"], {"time": "date"})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("book.xlsx", b"", r"book\.xlsx: it is empty"),
        ("table.parquet", b"", r"table\.parquet: it is empty"),
        ("book.xlsx", b"x,y\n1,2\n", r"book\.xlsx: it is truncated.*rename it to \.csv"),
    ],
)
def test_an_empty_or_invalid_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(JaxhpoError, match=message):
        read_table(tmp_path / name, ReadOptions())


def test_a_full_disk_is_named_with_the_file(jaxhpo, tmp_path, monkeypatch):
    def fail_to_sync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stored, output = Path(__file__).with_name("stored"), tmp_path / "predictions.csv"
    monkeypatch.setattr(os, "fsync", fail_to_sync)
    result = jaxhpo("predict", stored / "format3", stored / "table.csv", "--out", output)
    assert f"Cannot write to {output}: No space left on device. Free space" in result.stderr
    assert not list(tmp_path.iterdir())


def test_duplicates_across_a_time_split_are_counted(jaxhpo, tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 4)), columns=list("abcy"))
    days = pd.date_range("2024-01-01", periods=100)
    pd.concat([rows, rows]).assign(day=days).to_csv(tmp_path / "table.csv", index=False)
    options = "--model", "ridge", "--agent", "grid", "--max-trials", 1, "--time", "day"
    output = jaxhpo("run", tmp_path / "table.csv", *options).stderr
    assert "The splits follow --time, so 20 test rows and" in output
    assert "no split separates" not in output
