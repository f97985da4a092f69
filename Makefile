# Needs only python3 (3.11 or newer) and make.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test kernels lint lowest

quickstart: .venv/.core
	$(BIN)/treadle train quickstart

# On a busy machine, a rank has been seen to abort inside gloo's reduce-scatter, with a corrupt heap.
# Only a test whose rank dies so is tried again, and the summary lists it.
RETRY := --reruns 1 --only-rerun 'killed by SIG(ABRT|SEGV)'

# Where Python is told to write no bytecode, each of the tests' many processes would compile anew.
test: .venv/.dev
	$(BIN)/python -m compileall -q core plugins recipes
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(RETRY)

# The GPU kernels' tests, on a simulated H100. Triton is built only for Linux.
kernels: .venv/.dev .venv/.triton
	PYTHONPATH=.venv/triton:tests/support $(BIN)/pytest -p simulated_gpu -m 'not large' \
		-n auto --maxprocesses 4 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A wheel without extras, with every dependency at its lowest stated version. Several GB, for torch.
LOWEST := $(CURDIR)/dist/lowest
lowest:
	rm -rf $(LOWEST)/work && mkdir -p $(LOWEST)/work
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) tests/support/lowest_versions.py > $(LOWEST)/pins.txt
	$(LOWEST)/bin/pip install --no-compile --constraint $(LOWEST)/pins.txt .
	cd $(LOWEST)/work && export TREADLE_CACHE=cache WANDB_MODE=offline && set -ex && \
	../bin/treadle --help > help.txt; \
	../bin/treadle train quickstart run.dir=run train.steps=10 train.eval_tokens=1024 \
		'data.include=a*.py' launcher.devices=2; \
	../bin/treadle runs .; \
	../bin/treadle report run; \
	../bin/treadle export run exported; \
	test -s exported/model.safetensors

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Treadle needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.core

# The simulation patches this version. It has a folder of its own, as torch may want another.
.venv/.triton: | $(BIN)/pip
	$(BIN)/pip install --no-deps --upgrade --target .venv/triton triton==3.6.0
	@touch $@
