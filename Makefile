MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
LLAMA_SERVER ?=
GGUF ?=
GGUF_Q8 ?=
VLLM ?=
PYTHON ?= $(shell for python in python3 python3.12 python3.11 python3.13; do \
	$$python -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null \
	&& echo $$python && break; done)

HOST_PYTHON = $(or $(PYTHON),python3)

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 ^GPU)
PROTO_OUT ?= .

.PHONY: install serve test test-cluster test-gpu gpu-kit bench bench-gpu lint proto

serve: install
	@exec $(BIN)/baton serve $(MODEL) $(ARGS)

install: $(VENV)/.base $(if $(GPU),$(VENV)/.cuda)

test: $(VENV)/.dev $(VENV)/.cuda-checks $(VENV)/.templates
	$(BIN)/python -m pytest -n 2 --dist loadfile --ignore tests/gpu --ignore tests/cluster $(ARGS)

test-cluster: $(VENV)/.dev
	$(BIN)/python -m pytest tests/cluster $(ARGS)

test-gpu:
	@exec $(HOST_PYTHON) -m tests.gpu $(ARGS)

gpu-kit: $(VENV)/.cuda-checks
	$(BIN)/python -m tests.gpu.harness.build_kit $(ARGS)

bench: install $(VENV)/.bench
	$(BIN)/python -m benchmarks.serving --model $(MODEL) \
		$(if $(LLAMA_SERVER),--llama-server $(LLAMA_SERVER)) $(if $(GGUF),--gguf $(GGUF)) \
		$(if $(GGUF_Q8),--gguf-q8 $(GGUF_Q8)) $(if $(VLLM),--vllm $(VLLM)) $(ARGS)

bench-gpu:
	$(HOST_PYTHON) -m tests.gpu.harness.kit -m benchmarks.gpu $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@fresh=$$(mktemp -d) && trap 'rm -rf $$fresh' EXIT && $(MAKE) -s proto PROTO_OUT=$$fresh && \
	diff -r -x __init__.py -x __pycache__ baton/v1 $$fresh/baton/v1 || \
	{ echo 'baton/v1 is out of date: run `make proto`.'; exit 1; }

proto: $(VENV)/.dev
	$(BIN)/python -m grpc_tools.protoc -I proto proto/baton/v1/*.proto \
		--python_out=$(PROTO_OUT) --pyi_out=$(PROTO_OUT) --grpc_python_out=$(PROTO_OUT)

# A venv that fails half-way has a python but no pip, and would pass for a whole one.
$(BIN)/python:
	@test -n "$(PYTHON)" || { echo 'Baton needs Python 3.11 to 3.13: set PYTHON to one.'; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); \
	echo "Can't make $(VENV). On Debian and Ubuntu, install python3-venv."; exit 1; }

$(VENV)/.base: requirements/base.txt pyproject.toml | $(BIN)/python
	$(PIP) -r requirements/base.txt
	$(PIP) --quiet --no-deps --editable .
	@touch $@

$(VENV)/.dev: requirements/dev.txt $(VENV)/.base
	$(PIP) --quiet -c requirements/base.txt -r $<
	@touch $@

$(VENV)/.templates: requirements/templates.txt $(VENV)/.base
	$(PIP) --quiet --no-deps -r $<
	@touch $@

$(VENV)/.bench: requirements/bench.txt $(VENV)/.base
	$(PIP) --quiet -c requirements/base.txt -r $<
	@touch $@

# The checks need a newer Triton than torch pins, and installing base.txt again puts torch's back.
# So each of these two marks the other as not installed.
$(VENV)/.cuda: requirements/cuda.txt $(VENV)/.base
	@rm -f $(VENV)/.cuda-checks
	$(PIP) --quiet -r requirements/base.txt
	$(PIP) --no-deps -r $<
	@touch $@

$(VENV)/.cuda-checks: requirements/cuda-checks.txt requirements/cuda.txt $(VENV)/.base
	@rm -f $(VENV)/.cuda
	$(PIP) --quiet --no-deps -r $<
	@touch $@
