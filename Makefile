PYTHON ?= python3
VENV ?= .venv
TREADLE_REFERENCE ?= ../shared
CUDA_VENV ?= .venv-cuda
CUDA_TORCH ?= torch==2.14.1
GPU_RESULT ?= gpu-check.json
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# A file's tests stay in one process, so that its fixtures are made once. Skips are listed.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -rfEs
FOR_GPU_HOST := --upgrade --no-compile --only-binary :all: --python-version 3.12 --target .tools/gpu
export PATH := $(abspath $(BIN)):$(CURDIR)/.tools/llama/bin:$(PATH)

.PHONY: demo test test-all test-external test-gpu test-cuda-rehearsal gpu-check gpu-packages
.PHONY: gpu-counts acceptance peers bench lint docs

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

test-cuda-rehearsal: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python tests/rehearsal/run.py --quiet -rfEs

# Rewrites the tables of docs/gpus.md. `COUNT="--trainer treadle"` leaves out the peers.
gpu-counts: $(CUDA_VENV)/.ready peers
	$(CUDA_VENV)/bin/pip install --quiet --constraint $(CUDA_VENV)/constraints.txt \
		transformers datasets tensorboard
	$(CUDA_VENV)/bin/python benchmarks/gpu_counts.py $(COUNT)

# It installs nothing, and takes the Python that is at hand: .venv's, or else the machine's.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py "$(GPU_RESULT)"

# What a PyTorch image with Python 3.12 lacks, for a gpu-check without a network.
gpu-packages: $(VENV)/.base
	$(INSTALL) $(FOR_GPU_HOST) pydantic ruamel.yaml cyclopts chardet backports.zstd
	$(INSTALL) $(FOR_GPU_HOST) --no-deps torchao

acceptance: $(VENV)/.dev
	$(BIN)/pytest -m acceptance --timeout 0 --capture no

peers: .tools/peers

bench: $(VENV)/.dev peers
	$(BIN)/python benchmarks/throughput.py
	$(BIN)/python benchmarks/throughput.py --precision fp32 --shape 20m
	$(BIN)/python benchmarks/throughput.py --suite levels
	$(BIN)/python benchmarks/throughput.py --suite gossip
	$(BIN)/python benchmarks/generation.py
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

$(CUDA_VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	grep -v '^torch==' constraints.txt > $(CUDA_VENV)/constraints.txt
	$(CUDA_VENV)/bin/pip install --quiet --constraint $(CUDA_VENV)/constraints.txt $(CUDA_TORCH) \
		--editable ".[float8]" hypothesis pytest pytest-timeout
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable ".[dev]"
	touch $@
