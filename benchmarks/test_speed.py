"""Check a case, then time our side and its rivals in turns."""

from benchmarks.racing import prepare, race


def test_speed(entry, benchmark, request):
    case, runners = prepare(entry, request.config.getoption("eager"))
    benchmark.group = entry.subject
    rows = race(entry, case, runners, benchmark.pedantic)
    request.config.result_rows += rows
    benchmark.extra_info.update({row["contender"]: row for row in rows})
