"""The ICU stays of the PhysioNet/CinC Challenge 2012, as records for `collate`."""

import array
import functools
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.data.cells import cell_means
from fusemoe_kernels.data.physionet_files import find, stay_files
from fusemoe_kernels.data.physionet_table import Table

_SERIES = {
    "vitals": "HR SysABP DiasABP MAP NISysABP NIDiasABP NIMAP RespRate Temp GCS Urine Weight",
    "labs": "Albumin ALP ALT AST Bilirubin BUN Cholesterol Creatinine Glucose HCO3 HCT K Mg Na "
    "Platelets TroponinI TroponinT WBC",
    "gases": "pH PaO2 PaCO2 SaO2 FiO2 Lactate MechVent",
}
#: The channels of each modality, in order. "descriptors" is static, with ICUType one-hot.
PHYSIONET_CHANNELS = {name: tuple(channels.split()) for name, channels in _SERIES.items()} | {
    "descriptors": ("Age", "Gender", "Height", "Weight", *(f"ICUType{n}" for n in range(1, 5)))
}

_DESCRIPTORS = ["Age", "Gender", "Height", "Weight", "ICUType"]
# Variables are numbered in this order. Some rows of set-c have a value but no name.
_VARIABLES = [*" ".join(_SERIES.values()).split(), *_DESCRIPTORS, "RecordID", ""]
_WEIGHT, _ICU_TYPE, _RECORD_ID = map(_VARIABLES.index, ("Weight", "ICUType", "RecordID"))
_UNCHANGING = {_VARIABLES.index(name) for name in _DESCRIPTORS if name != "Weight"}
_FIRST_DESCRIPTOR = _VARIABLES.index(_DESCRIPTORS[0])
_MINUTES = 48 * 60


class Stays(NamedTuple):
    """One set of the challenge, in the order of the record IDs.

    Attributes:
        records: For `collate`. Each has the modalities of `PHYSIONET_CHANNELS` that its stay has,
            with times in hours.
        labels: `In-hospital_death` [stays] in float32, or NaN if the outcomes were not read. The
            other outcome columns give it away, and are never read.
        ids: The record IDs.
    """

    records: list[dict[str, Any]]
    labels: Tensor
    ids: list[int]


def read_physionet(
    folder: str | os.PathLike[str], subset: str = "a", *, outcomes: bool = True
) -> Stays:
    """Read the ICU stays of the PhysioNet/CinC Challenge 2012.

    Negative values (the challenge's -1), empty ones and NaN are unknown, and a row without a
    parameter name is skipped. Repeats of a measurement at one time are averaged. Typing errors are
    left to the scaler. Weight is a descriptor at 00:00, and a series afterwards.

    Files are UTF-8. They read the same after a change of line ends, letter case, column or row
    order, quoting or separator, and with a byte-order mark, empty rows, a title, decimal commas or
    a spreadsheet's `25:07:00`.

    Args:
        folder: For set-a, it holds `Outcomes-a.txt` and one of `set-a/`, `set-a.tar.gz`,
            `set-a.tar` and `set-a.zip`.
        subset: "a", "b" or "c".
        outcomes: False reads the stays that the set holds, and needs no file of outcomes.

    Raises:
        FileNotFoundError: For a missing file, or a stay that the outcomes list and the set lacks.
        ValueError: With the file and the line, for anything else. A file holds one stay, so a
            second `RecordID`, age, gender, height or ICU type is refused. A `.tar.gz` or `.zip`
            must match its checksums; a plain `.tar` or a folder has none for its values.
    """
    if subset not in ("a", "b", "c"):
        raise ValueError(f"subset must be one of ('a', 'b', 'c'), got {subset!r}")
    folder = Path(folder).expanduser()
    source = find(folder, *(f"set-{subset}{end}" for end in ("", ".tar.gz", ".tar", ".zip")))
    listing = find(folder, f"Outcomes-{subset}.txt", f"Outcomes-{subset}.csv") if outcomes else None
    deaths = _read_outcomes(listing) if listing else {}

    # One entry for each measurement: its stay's record ID, its minute, variable and value.
    columns = [array.array(code) for code in "qqqd"]
    names: dict[int, str] = {}
    for record_id, name, content in stay_files(source):
        if record_id in names:
            raise ValueError(f"{name} and {names[record_id]} are the same stay; remove one")
        if listing and record_id not in deaths:
            raise ValueError(f"{listing} has no line for {name}")
        names[record_id] = name
        stay = _read_stay(record_id, name, content)
        for column, part in zip(columns, [[record_id] * len(stay[0]), *stay], strict=True):
            column.fromlist(part)
    if listing and (absent := sorted(deaths.keys() - names.keys())):
        raise FileNotFoundError(
            f"{source} lacks {absent[0]}.txt: {len(absent)} of the {len(deaths)} stays "
            f"in {listing.name} are missing"
        )
    if not names:
        raise FileNotFoundError(f"{source} holds no stays, which are files such as 132539.txt")
    record_ids, *measurements = (
        torch.frombuffer(column, dtype=torch.int64 if column.typecode == "q" else torch.float64)
        for column in columns
    )
    ids = sorted(names)
    places = torch.searchsorted(torch.tensor(ids), record_ids)
    labels = torch.tensor([deaths.get(stay, math.nan) for stay in ids], dtype=torch.float32)
    return Stays(_to_records(len(ids), places, *measurements), labels, ids)


def _read_outcomes(path: Path) -> dict[int, float]:
    # The other columns (survival, length of stay) give the label away, and are never read.
    table = Table(str(path), path.read_bytes(), {"RecordID": _number, "In-hospital_death": _number})
    deaths: dict[int, float] = {}
    for row, (record_id, death) in enumerate(zip(*table.columns, strict=True)):
        if not record_id.is_integer():
            raise table.error(row, f"RecordID must be a whole number, got {record_id}")
        if death not in (0, 1):
            raise table.error(row, f"In-hospital_death must be 0 or 1, got {death:g}")
        if deaths.setdefault(int(record_id), death) != death:
            raise table.error(
                row, f"stay {int(record_id)} has the other outcome on an earlier line"
            )
    if not deaths:
        raise ValueError(f"{path} lists no stays")
    return deaths


def _read_stay(record_id: int, name: str, content: bytes) -> list[list[Any]]:
    """The minutes, variables and values of one file."""
    table = Table(name, content, {"Time": _minute, "Parameter": _variable, "Value": _number})
    _, variables, values = table.columns
    if _RECORD_ID not in variables:
        raise ValueError(f"{name} has no RecordID line")
    if variables.count(_RECORD_ID) > 1:
        row = variables.index(_RECORD_ID, variables.index(_RECORD_ID) + 1)
        raise table.error(row, "a second RecordID; give each stay a file of its own")
    if values[row := variables.index(_RECORD_ID)] != record_id:
        raise table.error(row, f"RecordID must be {record_id} like the file, got {values[row]:.0f}")
    known: dict[int, float] = {}
    for row, variable in enumerate(variables):
        if variable in _UNCHANGING and (value := values[row]) >= 0:
            if variable == _ICU_TYPE and value not in (1, 2, 3, 4):
                raise table.error(row, f"ICUType must be 1, 2, 3, 4 or -1, got {value:g}")
            if known.setdefault(variable, value) != value:
                raise table.error(
                    row,
                    f"{_VARIABLES[variable]} is {value:g} here and {known[variable]:g} on an "
                    "earlier line; give each stay a file of its own",
                )
    _check_decimal_marks(table, table.texts[-1])
    return table.columns


def _check_decimal_marks(table: Table, cells: tuple[str, ...]) -> None:
    """Among decimal commas, 1.200 may be 1200."""
    if "," in "".join(cells):
        for row, cell in enumerate(cells):
            if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell.strip()):
                raise table.error(
                    row, f"the point in {cell!r} may mark thousands, since others have commas"
                )


# A set has a few thousand distinct cells in its 1.8 million rows, so each is parsed once.
_parsed_once = functools.lru_cache(maxsize=1 << 15)


@_parsed_once
def _minute(cell: str) -> int:
    # Spreadsheets drop the leading zero and add seconds.
    match = re.fullmatch(r"(\d+):([0-5]\d)(?::00(?:\.0+)?)?", cell.strip())
    if not match or (minute := 60 * int(match[1]) + int(match[2])) > _MINUTES:
        raise ValueError(f"Time must be hours:minutes from 00:00 to 48:00, got {cell!r}")
    return minute


@_parsed_once
def _variable(cell: str) -> int:
    try:
        return [name.lower() for name in _VARIABLES].index(cell.strip().lower())
    except ValueError:
        raise ValueError(f"Parameter must be a variable of the challenge, got {cell!r}") from None


@_parsed_once
def _number(cell: str) -> float:
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"the comma in {cell!r} may mark decimals or thousands; write it without")
    if text.lower() in ("", "na", "n/a", "nan"):
        return math.nan
    if re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text):
        number = float(text.replace(",", "."))
        if abs(number) <= torch.finfo(torch.float32).max:
            return number
    raise ValueError(f"expected a number, got {cell!r}")


def _to_records(
    count: int, stay: Tensor, minute: Tensor, variable: Tensor, value: Tensor
) -> list[dict[str, Any]]:
    """Group all the measurements of a set by modality, stay and time."""
    # Weight is a descriptor on admission, and a series afterwards.
    admission_weight = _FIRST_DESCRIPTOR + _DESCRIPTORS.index("Weight")
    variable = variable.masked_fill((variable == _WEIGHT) & (minute == 0), admission_weight)

    def measurements(first: int, width: int) -> Tensor:
        return ((variable >= first) & (variable < first + width) & (value >= 0)).nonzero()[:, 0]

    records: list[dict[str, Any]] = [{} for _ in range(count)]
    first = 0
    for name in _SERIES:
        width = len(PHYSIONET_CHANNELS[name])
        own = measurements(first, width)
        steps, row = (stay[own] * (_MINUTES + 1) + minute[own]).unique(return_inverse=True)
        values = cell_means(row, variable[own] - first, value[own], len(steps), width)
        lengths = (steps // (_MINUTES + 1)).bincount(minlength=count).tolist()
        hours = (steps % (_MINUTES + 1)).float() / 60
        for record, *series in zip(
            records, hours.split(lengths), values.split(lengths), strict=True
        ):
            if series[0].numel():
                record[name] = tuple(series)
        first += width

    own = measurements(first, len(_DESCRIPTORS))
    known = cell_means(stay[own], variable[own] - first, value[own], count, len(_DESCRIPTORS))
    unit = known[:, -1:]
    one_hot = (unit == torch.arange(1, 5)).float().where(~unit.isnan(), torch.nan)
    for record, descriptors in zip(records, torch.cat([known[:, :-1], one_hot], 1), strict=True):
        record["descriptors"] = descriptors
    return records
