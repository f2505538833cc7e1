"""Programs for maintainers. They may use both the tests and the benchmarks."""
