PYTHON ?= python3
BIN := .venv/bin
# Compiling every module of every package would take half the time of an installation. Python
# compiles those that are used, and must keep them: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := pip install -q --no-compile -c constraints.txt
PYTEST := pytest -n 2 --dist loadfile --no-loadscope-reorder -q

DEVICE ?= cpu
ON_A_DEVICE := cost endurance save_pause fault_drill kill_drill
BENCHMARKS := startup $(ON_A_DEVICE) many_ranks eight_ranks report_scale health online_learning causes instabilities flipped_bits

OLDER := transformers-4.57 transformers-5.17
OVERLAYS := $(foreach name,deepspeed $(OLDER),.venv/over/$(name)/.done)

NSIGHT := $(CURDIR)/.venv/nsight
export PATH := $(PATH):$(NSIGHT)/bin:/usr/sbin

.PHONY: demo check test test-external test-composer test-mindspore test-deepspeed $(addprefix test-,$(OLDER))
.PHONY: venvs docs lint bench dist nsys browser slurm gpu-check

demo: .venv/.base
	$(BIN)/stepwatch demo

# The fast tier, for use while you work.
check: .venv/.dev
	$(BIN)/$(PYTEST) -m "not slow"

test: .venv/.dev
	$(BIN)/$(PYTEST) -m "not external"

test-external: .venv/.dev
	$(BIN)/$(PYTEST) -m external

# Each of these trainers has an environment of its own, and runs the tests that concern it.
test-composer test-mindspore: test-%: .venv/%/.done
	.venv/$*/bin/$(PYTEST) --environment=$*

# These packages go over the development environment, each set in a folder of its own.
test-deepspeed: .venv/over/deepspeed/.done
	PYTHONPATH=$(CURDIR)/$(<D) $(BIN)/$(PYTEST) --environment=deepspeed

$(addprefix test-,$(OLDER)): test-%: .venv/over/%/.done
	PYTHONPATH=$(CURDIR)/$(<D) $(BIN)/$(PYTEST) -p no:huggingface_hub --environment=older-transformers

venvs: .venv/.dev .venv/composer/.done .venv/mindspore/.done $(OVERLAYS)

docs: .venv/.dev
	$(BIN)/python -m scripts.reference

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every benchmark runs, and then the target fails if one has missed its own.
bench: .venv/.dev .venv/composer/.done
	$(MAKE) -k $(addprefix bench-,$(BENCHMARKS))

bench-%: .venv/.dev
	$(BIN)/python -m benchmarks.$* $(if $(filter $*,$(ON_A_DEVICE)),--device $(DEVICE))

# With the Python at hand. It installs nothing.
gpu-check: DEVICE = cuda
gpu-check:
	PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu_check --device $(DEVICE)

bench-instabilities: .venv/.dev
	$(BIN)/python -m benchmarks.causes.instabilities

bench-flipped_bits: .venv/.dev
	GLOO_SOCKET_IFNAME=lo $(BIN)/torchrun --nproc-per-node=2 --master-addr=127.0.0.1 \
		-m benchmarks.causes.flipped_bits

# Builds the wheel and the sdist, and runs the demo from each and from git, outside this checkout.
dist: .venv/.dev
	rm -rf dist
	$(BIN)/python -m build
	.ci/try-install $(abspath dist)/*.whl $(abspath dist)/*.tar.gz git+file://$(CURDIR)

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

# Without Slurm, its tests are skipped. They start daemons of their own, on loopback.
slurm: | browser
	command -v slurmctld || { $(APT) update && \
		$(APT) install -y --no-install-recommends slurmctld slurmd slurm-client munge; }

# torch goes in first, so that no other package picks a build of its own.
.venv/.base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/$(INSTALL) torch
	$(BIN)/$(INSTALL) -e .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/$(INSTALL) -e ".[dev]"
	touch $@

# Composer's own pins exclude this torch, so its dependencies are listed here.
.venv/composer/.done: pyproject.toml constraints.txt tests/requirements/composer.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(INSTALL) torch -r tests/requirements/composer.txt -e ".[test]"
	$(@D)/bin/$(INSTALL) --no-deps mosaicml torchvision==0.16.2
	touch $@

.venv/mindspore/.done: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(INSTALL) torch "numpy<2" -e ".[test,mindspore]"
	touch $@

.venv/over/%/.done: tests/requirements/%.txt | .venv/.dev
	rm -rf $(@D)
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install -q --no-compile --no-deps \
		--no-build-isolation --target $(@D) -r $<
	touch $@
