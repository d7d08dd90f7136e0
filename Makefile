PYTHON ?= python3
# Overrides for the quickstart, as in: make quickstart ARGS="repeats.seeds=4"
ARGS ?=
# Arguments for pytest, as in: make test TESTS=tests/trainers
TESTS ?=
# The part of the long tests to run, as in: make test-long-part PART=3. By default the commit chooses it.
PART ?=
# The benchmarks to run, the data set databricks-dolly-15k and GSM8K's test set, as in: make bench ROWS=lora DOLLY=dolly.jsonl
ROWS ?=
DOLLY ?= ../shared/data/dolly_no_context.jsonl
GSM8K ?= ../shared/data/gsm8k_test.jsonl

.PHONY: install quickstart test test-fast test-long test-long-part test-vllm test-families lint docs bench bench-gpu

install: .venv/installed

quickstart: install
	@.venv/bin/sweeps run experiment=quickstart $(ARGS)

test: .venv/peers-installed
	.venv/bin/pytest -m "not vllm and not long" $(TESTS)

test-fast: install
	.venv/bin/pytest -m "not slow and not vllm and not long"

test-vllm: .venv-vllm/installed
	.venv-vllm/bin/pytest -m "vllm and not families and not long"

test-long: .venv/peers-installed .venv-vllm/installed
	.venv/bin/pytest -m "long and not vllm" $(TESTS)
	.venv-vllm/bin/pytest -m "long and vllm and not families"

test-long-part: .venv/peers-installed .venv-vllm/installed
	.ci/long-tests-part $(PART)

test-families: .venv-vllm/installed
	.venv-vllm/bin/pytest -m families $(TESTS)

lint: install
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: install
	.venv/bin/sweeps list all --format md >docs/reference/settings.md
	.venv/bin/python -m scripts.api_reference >docs/reference/api.md

bench: install .venv-peers/installed $(if $(filter vllm_actor,$(or $(ROWS),vllm_actor)),.venv-vllm/installed)
	@DOLLY=$(abspath $(DOLLY)) GSM8K=$(abspath $(GSM8K)) .venv/bin/python -m scripts.bench cpu $(ROWS)

bench-gpu: .venv/liger-installed
	@.venv/bin/python -m scripts.bench gpu $(ROWS)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	@echo "Installing into .venv. The first time takes a few minutes." >&2
	@$(PYTHON) -m venv .venv
	@.venv/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]' >&2
	@touch $@

.venv/peers-installed: .venv/installed
	.venv/bin/pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt --editable '.[dev,peers,lm-eval,inspect-ai,mlflow,wandb]'
	@touch $@

.venv/liger-installed: .venv/peers-installed
	.venv/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt liger-kernel
	@touch $@

.venv-peers/installed: scripts/bench/peers.txt constraints.txt
	@$(PYTHON) -m venv .venv-peers
	@.venv-peers/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt --requirement $< >&2
	@touch $@

# An S3 server for the test of a cluster.
.venv-s3:
	micromamba create --quiet --yes --prefix ./$@ --channel conda-forge --override-channels seaweedfs

.venv-vllm/installed: pyproject.toml constraints.txt scripts/install_vllm_for_tests.sh
	PYTHON=$(PYTHON) scripts/install_vllm_for_tests.sh .venv-vllm
	@touch $@
