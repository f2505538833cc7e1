PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
# uv compiles no bytecode, since most modules are never imported. Python keeps what it needs.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint native bench bench-gpu report sanitize sanitize-gpu test-install
.PHONY: pytest docs test-slow test-simulated gpu-report

demo: native
	fusemoe-kernels train

test: native
	@$(MAKE) --no-print-directory --jobs 3 lint docs pytest

pytest: native
	OMP_NUM_THREADS=1 pytest --quiet -n 2 --dist worksteal $(ARGS)

# Those of tests/install need a network, and have a target of their own.
test-slow: native
	OMP_NUM_THREADS=1 pytest --quiet -n 2 --dist worksteal -m slow --ignore tests/install $(ARGS)

# The Triton tests, on the kernels as compiled for one card. FUSEMOE_BACKWARDS=1 looks for races.
ARCH ?= 90
test-simulated: native
	FUSEMOE_SIMULATE=$(ARCH) CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 pytest --quiet -n auto \
		-k "triton and not compile" $(ARGS)

lint: $(VENV)/installed
	ruff check .
	ruff format --check .
	mypy

# Into build/site. A broken link, or a docstring that does not fit its signature, fails it.
docs: $(VENV)/installed
	mkdocs build

# ARGS goes to pytest, as in `make bench ARGS="-k attention --eager"`.
bench: native
	pytest benchmarks --quiet --benchmark-columns=median,iqr,rounds $(ARGS)

bench-gpu:
	$(MAKE) bench ARGS="--record --minutes 7 $(ARGS)"

# With the torch, Triton, nvcc, CMake and pytest that are there. Run it again until nothing is left.
gpu-report:
	$(PYTHON) -m tools.gpu_report $(ARGS)

report: native
	python -m tools.performance_page

KERNEL_TESTS := tests/attention tests/gate tests/routing tests/experts tests/mixer

# In a copy of the sources, so that the ordinary build stays in place.
sanitize: $(VENV)/installed
	mkdir -p build/sanitize
	cp -Rp CMakeLists.txt setup.py pyproject.toml README.md csrc python fusemoe_kernels fixtures tests \
		build/sanitize
	rm -f build/sanitize/fusemoe_kernels/*.so
	cd build/sanitize && FUSEMOE_SANITIZE=ON FUSEMOE_CUDA=0 python setup.py --quiet build_ext --inplace
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		pytest $(KERNEL_TESTS) --capture=sys -k "not triton and not cuda and not gpu and not compile" $(ARGS)

# Without torch's caching allocator, each tensor is an allocation whose bounds the tool can see.
# A CUDA graph cannot be captured without that allocator.
sanitize-gpu: native
	for tool in memcheck racecheck synccheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			--target-processes application-only \
			python -m pytest $(KERNEL_TESTS) -k "cuda and not assertion and not graph" $(ARGS) || exit; \
	done

test-install: $(VENV)/installed
	pytest tests/install -m slow $(ARGS)

NATIVE_SOURCES := CMakeLists.txt setup.py $(shell find csrc python -type f)

# A make of its own, which sees that a fresh installation has just built the extension.
native: $(VENV)/installed
	@$(MAKE) --silent $(VENV)/built

$(VENV)/built: $(NATIVE_SOURCES)
	python setup.py --quiet build_ext --inplace
	touch $@

# uv builds the extension while it downloads torch.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV) --editable '.[dev]'
	touch $@ $(VENV)/built
