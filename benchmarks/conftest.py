"""The options of a benchmark run, its summary, and its result file."""

import time

import pytest

from benchmarks import catalog, results

STARTED = time.monotonic()


def pytest_addoption(parser):
    parser.addoption("--sweep", type=int, metavar="SEED", help="sizes drawn from this seed")
    parser.addoption("--cases", type=int, default=45, help="how many sizes a sweep draws")
    parser.addoption("--headline", action="store_true", help="the performance page's workloads")
    parser.addoption("--eager", action="store_true", help="leave out the compiled rivals")
    parser.addoption("--minutes", type=float, help="start no case after this long")
    parser.addoption("--record", action="store_true", help="update benchmarks/results")


def pytest_configure(config):
    config.result_rows, config.growth = [], {}


def pytest_generate_tests(metafunc):
    seed, count = map(metafunc.config.getoption, ("sweep", "cases"))
    entries = catalog.named_workloads() if seed is None else catalog.sweep(seed, count)
    if metafunc.config.getoption("headline"):
        entries = catalog.headline_workloads()
    if "entry" in metafunc.fixturenames:
        metafunc.parametrize("entry", entries, ids=str)


def pytest_collection_modifyitems(config, items):
    """The scaling cases come last, and only in a run of all the named workloads."""
    races = [item for item in items if "entry" in item.fixturenames]
    others = [item for item in items if item not in races]
    whole = config.getoption("sweep") is None and not config.getoption("headline")
    items[:] = races + others if whole else races


def pytest_runtest_setup(item):
    minutes = item.config.getoption("minutes")
    if minutes and time.monotonic() - STARTED > 60 * minutes:
        pytest.skip("out of time")


def pytest_terminal_summary(terminalreporter, config):
    if config.result_rows:
        terminalreporter.section("against the fastest rival")
        terminalreporter.line(results.table(results.races(config.result_rows)))
        if config.getoption("record"):
            results.record(config.result_rows, config.getoption("sweep"))
    if config.growth:
        terminalreporter.section("ten times the size")
        terminalreporter.line(results.growth_table(config.growth))
        if config.getoption("record"):
            results.record_growth(config.growth)
