PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test lint native

demo: native
	fusemoe-kernels train

test: native lint
	pytest -n 2 --dist worksteal

lint: $(VENV)/installed
	ruff check .
	ruff format --check .
	mypy

NATIVE_SOURCES := CMakeLists.txt setup.py $(shell find csrc python -type f)

native: $(VENV)/built

$(VENV)/built: $(VENV)/installed $(NATIVE_SOURCES)
	python setup.py --quiet build_ext --inplace
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/built
