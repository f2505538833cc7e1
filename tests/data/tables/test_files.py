"""A table reads the same however it is stored or spelled, or its first bad cell is named."""

import datetime
import gzip

import pandas as pd
import polars as pl
import pytest

from fusemoe_kernels.data import read_tables
from fusemoe_kernels.data.tables import sources
from tests.data.tables.support import contents, write

HEADER = "subject_id,time,code,numeric_value"
CLEAN = f"{HEADER} / 1,2024-01-31 12:00:00,hr,80.5 / 1,,age,70 / 1,2024-02-01 13:30:00,hr,90"
EXPECTED = [{("hr", -25.5): 80.5, ("hr", 0): 90, ("age", None): 70}]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace(" / ", "\r\n"),
        "Export of ward 3 /  / " + CLEAN.replace("70", "70 /  / ,,,"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(HEADER[:10], "Subject ID"),
        CLEAN.replace(",", ", ").replace("hr", '"hr"').replace(" / 1, ,", " / 1.0, NA,"),
        CLEAN.replace("70", f"70 / {HEADER}"),
        CLEAN.replace("numeric_value", "numeric_value,remark")
        .replace("80.5", '80.5,"a,\nb"')
        .replace("70", "70,")
        .replace("90", "90,"),
    ],
    ids=["windows", "title", "semicolons", "tabs", "padded", "joined", "line break"],
)
@pytest.mark.parametrize("in_chunks", [False, True])
def test_spellings_of_a_file(text, in_chunks, tmp_path, monkeypatch):
    if in_chunks:
        monkeypatch.setattr(sources, "CHUNK_CHARACTERS", 1)
        monkeypatch.setattr(sources, "TITLE_LINES", 3 if "Export" in text else 1)
    assert contents(read_tables(write(tmp_path, text))) == EXPECTED


def test_frames_shards_and_archives(tmp_path):
    path = write(tmp_path, CLEAN)
    frame, table = pl.read_csv(path, try_parse_dates=True), pd.read_csv(path, parse_dates=["time"])
    root = tmp_path / "meds"
    write(root, "code / hr", "metadata/codes.csv")
    write(root, "not a shard", "data/.logs/run.csv")
    frame[:2].write_parquet(root / "data" / "0.parquet")
    (root / "data" / "1.csv.gz").write_bytes(gzip.compress(frame[2:].write_csv().encode()))
    indexed = table.astype({"code": "category"}).set_index(["subject_id", "time"])
    for source in (frame, frame.lazy(), table, indexed, root, [frame[:1], table[1:]]):
        assert contents(read_tables(source)) == EXPECTED


@pytest.mark.parametrize(
    ("first", "last", "time_format"),
    [
        ("-1.5", "24", None),
        ("00:30", "26:00:00", None),
        ("-1 days +23:00:00", "1 days 00:30:00", None),
        ("PT0S", "P1DT1H30M", None),
        ("2024-01-31", "2024/2/1 01:30", None),
        ("2024-01-31T12:00:00Z", "2024-02-01T15:30:00.000+02:00", None),
        ("01/02/2024 12:00", "02/02/2024 13:30", "%d/%m/%Y %H:%M"),
        (datetime.timedelta(0), datetime.timedelta(hours=25.5), None),
        # The clocks go forward in between.
        (
            pd.Timestamp("2024-03-30 12:00", tz="CET"),
            pd.Timestamp("2024-03-31 14:30", tz="CET"),
            None,
        ),
    ],
    ids=str,
)
def test_kinds_of_time(first, last, time_format):
    events = pd.DataFrame({"subject_id": 1, "time": [last, first], "hr": [90, 80]})
    data = read_tables(events, time_format=time_format)
    assert contents(data) == [{("hr", -25.5): 80, ("hr", 0): 90}]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("90", "high", r"line 4, column 'numeric_value': expected a number.*'high'"),
        ("90", "1e39", r"line 4, column 'numeric_value': .*finite"),
        ("90", '"1,200"', r"line 4, column 'numeric_value': .*decimals or thousands"),
        (",90", "", r"line 4: expected 4 cells"),
        ("90", "90,5", r"line 4: expected 4 cells"),
        ("1,,age", ",,age", r"line 3, column 'subject_id': expected a subject's id"),
        ("1,,age", "1.2E+11,,age", r"line 3, column 'subject_id': .*all its digits"),
        ("age", "", r"line 3, column 'code': expected a code"),
        ("2024-02-01", "2024-02-30", r"line 4, column 'time': expected a date-time"),
        ("2024-01-31", "01/02/2024", r"line 2, column 'time': .*give a time_format"),
        ("13:30:00", "13:30:00Z", r"line 4, column 'time': .*without a time zone"),
        ("2024-02-01 13:30:00", "25.5", r"line 4, column 'time': expected a date-time"),
        ("subject_id", "patient", r"line 1, has no column 'subject_id'; it has patient, time"),
        ("numeric_value", "value", r"has no column 'numeric_value'.*columns=\{'value'"),
        ("numeric_value", "code", r"line 1: two columns are named 'code'"),
        (CLEAN, HEADER, "has no rows"),
        (CLEAN, "", "is empty"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_column(old, new, message, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "TITLE_LINES", 2)
    with pytest.raises(ValueError, match=rf"events\.csv,? {message}"):
        read_tables(write(tmp_path, CLEAN.replace(old, new)))


@pytest.mark.parametrize("vector", ["[1 2 3]", "[1 nan]", "[1 ... 2]"])
def test_a_bad_vector_is_named(vector, tmp_path):
    path = write(tmp_path, f"subject_id,time,code,embedding / 1,0,note,[1 2] / 1,1,note,{vector}")
    with pytest.raises(ValueError, match=r"events\.csv, line 3, column 'embedding': expected"):
        read_tables(path)


def test_other_bad_sources(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds no file that ends in \.parquet"):
        read_tables(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"absent\.csv does not exist"):
        read_tables(tmp_path / "absent.csv")
    with pytest.raises(TypeError, match="events must be a path"):
        read_tables({"subject_id": [1]})
    with pytest.raises(ValueError, match=r"e\.parquet is not a whole Parquet file"):
        read_tables(write(tmp_path, CLEAN, "e.parquet"))
    with pytest.raises(ValueError, match=r"e\.csv\.gz is damaged"):
        read_tables(write(tmp_path, CLEAN, "e.csv.gz"))
    path = write(tmp_path, CLEAN)
    with pytest.raises(ValueError, match="no table has the text column 'txet'"):
        read_tables(path, columns={"text": "txet"})
    with pytest.raises(ValueError, match=r"events, row 1, column 'hr': expected a number"):
        read_tables(pd.DataFrame({"subject_id": 1, "time": [0, 1], "hr": [80, "high"]}))
    path.write_bytes(path.read_text().replace("age", "âge").encode("cp1252"))
    with pytest.raises(ValueError, match=r"events\.csv, line 3: not UTF-8"):
        read_tables(path)
