import gzip
import re
import shutil

import pytest
import torch

import fusemoe_kernels as fk
from tests.data.challenge_files import BARE_STAY, OUTCOME_HEADER, OUTCOMES, STAY, write_set


def observations(stays):
    """{(record ID, hour or None, channel): value}"""
    found = {}
    for record_id, record in zip(stays.ids, stays.records, strict=True):
        for name, entry in record.items():
            steps = [(None, entry)] if name == "descriptors" else zip(*entry, strict=True)
            for time, row in steps:
                for channel, value in zip(fk.data.PHYSIONET_CHANNELS[name], row, strict=True):
                    if not value.isnan():
                        found[record_id, None if time is None else float(time), channel] = value
    return {key: round(float(value), 3) for key, value in found.items()}


EXPECTED = {
    (101, None, "Age"): 61,
    (101, None, "Gender"): 0,
    (101, None, "Weight"): 80.5,
    (101, None, "ICUType1"): 0,
    (101, None, "ICUType2"): 0,
    (101, None, "ICUType3"): 1,
    (101, None, "ICUType4"): 0,
    (101, 0.5, "HR"): 75,
    (101, 0.5, "Temp"): 36.6,
    (101, 1.25, "pH"): 7.41,
    (101, 1.25, "MechVent"): 1,
    (101, 25, "Weight"): 82,
    (101, 25, "AST"): 11000,
    (101, 48, "Urine"): 0,
    (102, None, "Age"): 40,
}


def test_stays_are_read_without_their_outcomes(tmp_path):
    (write_set(tmp_path) / "Outcomes-a.txt").unlink()
    stays = fk.data.read_physionet(tmp_path, outcomes=False)
    assert observations(stays) == EXPECTED
    assert stays.ids == [101, 102] and stays.labels.isnan().all()


def assert_reads_right(folder, subset="a"):
    stays = fk.data.read_physionet(folder, subset)
    assert observations(stays) == EXPECTED
    assert (stays.ids, stays.labels.tolist()) == ([101, 102], [1, 0])
    assert list(stays.records[1]) == ["descriptors"]


@pytest.mark.parametrize("subset", "abc")
def test_unpacked(tmp_path, subset):
    assert_reads_right(write_set(tmp_path, subset), subset)


@pytest.mark.parametrize("kind", ["gztar", "tar", "zip", None])
def test_archives_and_the_other_files_in_them(tmp_path, kind):
    write_set(tmp_path)
    for name in ("._101.txt", "index.html", ".DS_Store"):
        (tmp_path / "set-a" / name).write_bytes(b"\x00\x05\xff")
    if kind:
        shutil.make_archive(tmp_path / "set-a", kind, tmp_path, "set-a")
        shutil.rmtree(tmp_path / "set-a")
    assert_reads_right(str(tmp_path))


def test_unpacked_into_a_folder_of_its_own_name(tmp_path):
    write_set(tmp_path / "set-a")
    shutil.move(tmp_path / "set-a" / "Outcomes-a.txt", tmp_path / "outcomes-A.TXT")
    assert_reads_right(tmp_path)


def by_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


RESAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "no last line end": str.rstrip,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,,\n \n"),
    "upper case": str.upper,
    "lower case": str.lower,
    "title": lambda text: "Exported on Monday\n\n" + text,
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "spaces": by_line(lambda line: " " + line.replace(",", " , ") + " "),
    "quotes": by_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "empty columns": by_line(lambda line: f",{line},,"),
    "columns reversed": by_line(lambda line: ",".join(line.split(",")[::-1])),
    "rows reversed": lambda text: "\n".join((rows := text.splitlines())[:1] + rows[:0:-1]),
    "spreadsheet times": lambda text: re.sub(r"0?(\d+:\d\d)", r"\1:00", text),
}


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_resaved_files_give_the_same_stays(tmp_path, resave):
    stays = {101: resave(STAY), 102: resave(BARE_STAY)}
    assert_reads_right(write_set(tmp_path, stays=stays, outcomes=resave(OUTCOMES)))


def test_rows_without_a_name_or_a_value_add_nothing(tmp_path):
    stays = {101: STAY + "03:00,,1.9\n04:00,HR,\n00:30,HR,NaN\n", 102: BARE_STAY}
    assert_reads_right(write_set(tmp_path, stays=stays))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b"02:00,HR", "expected 3 cells"),
        (b"02:00,HR,92,5", "expected 3 cells"),
        (b"02:00,HR,high", "expected a number, got 'high'"),
        (b"02:00,HR,inf", "expected a number"),
        (b"02:00,HR,1e99", "expected a number"),
        (b'02:00,Urine,"1,200"', "decimals or thousands"),
        (b'02:00,Urine,1.200\n02:00,Temp,"36,6"', "may mark thousands"),
        (b'02:00,HR,"7\n3"', "a line break"),
        (b"02:00,Pulse,70", "Parameter .* got 'Pulse'"),
        (b"0.0833,HR,70", "Time .* got '0.0833'"),
        (b"02:60,HR,70", "Time must"),
        (b"48:01,HR,70", "Time must"),
        (b",HR,70", "Time must"),
        (b"02:00,Temp,37\xb0", "not UTF-8"),
        (b'02:00,"HR,70', "unexpected end"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, line, complaint):
    stay = BARE_STAY.encode() + b"\n" + line + b"\n03:00,HR,70\n"
    with pytest.raises(ValueError, match=rf"set-a.102\.txt, line 6: .*{complaint}"):
        fk.data.read_physionet(write_set(tmp_path, stays={101: STAY, 102: stay}))


@pytest.mark.parametrize(
    ("stay", "complaint"),
    [
        ("", "line 1: expected a header .* an empty file"),
        ("<!DOCTYPE html>\n", "line 1: expected a header .*DOCTYPE"),
        ("Time,Parameter,Value\n", "no RecordID"),
        (STAY, "line 3: RecordID must be 102"),
        (BARE_STAY.replace("ICUType,-1", "ICUType,7"), "line 4: ICUType must"),
        (BARE_STAY + "00:00,ICUType,2.5\n", "line 5: ICUType must"),
        (BARE_STAY + "00:00,RecordID,103\n", "line 5: a second RecordID"),
        (BARE_STAY + "00:00,RecordID,102\n", "line 5: a second RecordID"),
        (BARE_STAY + STAY, "line 5: Time must"),
        (BARE_STAY + "00:00,Age,60\n", "line 5: Age is 60 here and 40"),
        ("01:00,HR,70\n" + BARE_STAY, "line 1: a row above the header"),
        (by_line(lambda line: f"{line},{line}")(BARE_STAY), "line 1: two columns are named Time"),
    ],
)
def test_a_malformed_stay_is_named(tmp_path, stay, complaint):
    with pytest.raises(ValueError, match=rf"102\.txt.*{complaint}"):
        fk.data.read_physionet(write_set(tmp_path, stays={101: STAY, 102: stay}))


@pytest.mark.parametrize(
    ("outcomes", "complaint"),
    [
        (OUTCOMES + "103,1,1,1,1,2\n", "line 4: In-hospital_death must be 0 or 1"),
        (OUTCOMES + "101,1,1,1,1,0\n", "line 4: stay 101 has the other outcome"),
        (OUTCOMES + ",1,1,1,1,0\n", "line 4: RecordID must"),
        (OUTCOMES.replace("In-hospital_death", "Death"), "line 1: expected a header"),
        (OUTCOME_HEADER, "lists no stays"),
        (OUTCOME_HEADER + "101,1,1,1,1,0\n", r"no line for .*102\.txt"),
    ],
)
def test_malformed_outcomes_are_named(tmp_path, outcomes, complaint):
    with pytest.raises(ValueError, match=rf"Outcomes-a\.txt.*{complaint}"):
        fk.data.read_physionet(write_set(tmp_path, outcomes=outcomes))


@pytest.mark.parametrize("name", ["set-a/102.txt", "Outcomes-a.txt", "set-a"])
def test_a_missing_file_is_named(tmp_path, name):
    path = write_set(tmp_path) / name
    shutil.move(path, tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match=path.name):
        fk.data.read_physionet(tmp_path)


def test_a_stay_in_two_files_is_refused(tmp_path):
    (write_set(tmp_path) / "set-a" / "101.csv").write_text(STAY)
    with pytest.raises(ValueError, match=r"101\.txt and .*101\.csv are the same stay"):
        fk.data.read_physionet(tmp_path)


@pytest.mark.parametrize("kind", ["gztar", "zip"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_download_is_named(tmp_path, kind, kept):
    archive = tmp_path / shutil.make_archive(write_set(tmp_path) / "set-a", kind, tmp_path, "set-a")
    shutil.rmtree(tmp_path / "set-a")
    archive.write_bytes(archive.read_bytes()[: int(archive.stat().st_size * kept)])
    with pytest.raises(ValueError, match=f"{archive.name} is damaged"):
        fk.data.read_physionet(tmp_path)


def test_a_value_changed_inside_an_archive_is_refused(tmp_path):
    tar = tmp_path / shutil.make_archive(write_set(tmp_path) / "set-a", "tar", tmp_path, "set-a")
    packed = gzip.compress(tar.read_bytes(), compresslevel=0)
    shutil.rmtree(tmp_path / "set-a")
    for changed in (b"HR,30", b"HR,w0"):  # one bit each; the second is no number
        (tmp_path / "set-a.tar.gz").write_bytes(packed.replace(b"HR,70", changed))
        with pytest.raises(ValueError, match=r"set-a\.tar\.gz is damaged \(CRC"):
            fk.data.read_physionet(tmp_path)


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_a_flipped_bit_is_refused_or_changes_nothing(tmp_path, kind):
    archive = tmp_path / shutil.make_archive(write_set(tmp_path) / "set-a", kind, tmp_path, "set-a")
    shutil.rmtree(tmp_path / "set-a")
    whole = archive.read_bytes()
    for place in range(0, len(whole), 5):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        archive.write_bytes(damaged)
        try:
            assert_reads_right(tmp_path)
        except (ValueError, FileNotFoundError) as error:
            assert re.search(f"{archive.name} (is damaged|lacks)", str(error))


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere is not a folder"):
        fk.data.read_physionet(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="subset"):
        fk.data.read_physionet(tmp_path, "d")


def test_a_set_with_no_series_collates(tmp_path):
    write_set(tmp_path, stays={102: BARE_STAY}, outcomes=OUTCOME_HEADER + "102,1,1,1,1,0\n")
    inputs = fk.data.collate(fk.data.read_physionet(tmp_path).records)
    assert list(inputs) == ["descriptors"]
    assert torch.equal(inputs["descriptors"][1].nonzero(), torch.tensor([[0, 0]]))
