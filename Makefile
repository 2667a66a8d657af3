PYTHON ?= python3
BIN := .venv/bin

NSIGHT := $(CURDIR)/.venv/nsight
export PATH := $(PATH):$(NSIGHT)/bin

.PHONY: demo test lint bench nsys browser

demo: .venv/.base
	$(BIN)/stepwatch demo

# Tests start dozens of processes, and each would compile the sources again.
test: .venv/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -q

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/save_pause.py
	$(BIN)/python benchmarks/kill_drill.py
	$(BIN)/python benchmarks/fault_drill.py
	$(BIN)/python benchmarks/report_scale.py

# Without nsys, its tests are skipped. conda-forge has one inside Nsight Compute (1.3 GB).
nsys: .venv/.base
	command -v nsys || { \
		micromamba create -q -y -p $(NSIGHT) -c conda-forge --no-deps nsight-compute && \
		ln -s $(NSIGHT)/nsight-compute-*/host/target-linux-*/nsys $(NSIGHT)/bin/nsys && \
		nsys --version; }

# Without Chromium, the tests of the report's page are skipped.
APT := $(if $(filter 0,$(shell id -u)),,sudo )env DEBIAN_FRONTEND=noninteractive apt-get -qq
browser:
	command -v chromium || { $(APT) update && $(APT) install -y --no-install-recommends chromium; }

# torch goes in first, so that no other package picks a build of its own.
.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
