PYTHON ?= python3
VENV ?= .venv
TREADLE_REFERENCE ?= ../shared
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
export PATH := $(abspath $(BIN)):$(CURDIR)/.tools/llama/bin:$(PATH)

.PHONY: demo test test-all test-external test-gpu acceptance peers bench lint docs

demo: $(VENV)/.base
	$(BIN)/treadle demo

test: $(VENV)/.dev
	$(PYTEST)

test-all: $(VENV)/.dev
	$(PYTEST) -m "not acceptance"

test-external: $(VENV)/.dev
	$(PYTEST) -m "external and not acceptance"

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu

acceptance: $(VENV)/.dev
	$(BIN)/pytest -m acceptance --timeout 0 --capture no

peers: .tools/peers

bench: $(VENV)/.dev peers
	$(BIN)/python benchmarks/throughput.py
	$(BIN)/python benchmarks/throughput.py --precision fp32 --shape 20m
	$(BIN)/python benchmarks/throughput.py --suite levels
	$(BIN)/python benchmarks/throughput.py --suite gossip
	$(BIN)/python benchmarks/data.py
	$(BIN)/python benchmarks/campaign.py status
	$(BIN)/python benchmarks/campaign.py overhead
	$(BIN)/python benchmarks/hellaswag.py "$(TREADLE_REFERENCE)/data/evals/hellaswag.jsonl"
	$(BIN)/python benchmarks/finetune.py "$(TREADLE_REFERENCE)/data/gsm8k/train.jsonl"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.base
	$(BIN)/python -m treadle.recipe.reference > docs/recipe.md

.tools/peers: benchmarks/peers.txt | $(VENV)/.base
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ --requirement $<
	touch $@

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable ".[dev]"
	touch $@
