PYTHON ?= python3
BIN := .venv/bin
PROTOS := src/tensorferry/protos
export PATH := $(CURDIR)/$(BIN):$(PATH):/usr/sbin:$(CURDIR)/.tools/bin

.PHONY: demo test test-cuda test-lowest lint bench load fuzz protos programs

demo: .venv/.installed
	$(BIN)/tensorferry demo $(FILE)

test: .venv/.peers programs
	$(BIN)/pytest -q -n 2 --dist loadfile

# PYTHON must have pytest, this package, and CUDA builds of PyTorch, JAX and CuPy.
test-cuda:
	$(PYTHON) -m pytest -q tests/cuda

test-lowest: .venv/.peers programs
	scripts/test-lowest

lint: .venv/.peers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.peers programs
	$(BIN)/python -m benchmarks --publish $(SUITES)

load: .venv/.peers
	$(BIN)/python -m benchmarks.load

fuzz: .venv/.peers
	$(BIN)/python -m fuzz

protos: .venv/.peers
	for file in $(PROTOS)/*.proto; do \
		$(BIN)/python -m grpc_tools.protoc -I $(PROTOS) -o $${file%.proto}.binpb $$file || exit; done

# Independent peers for the tests and benchmarks.
programs:
	scripts/install-programs

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/.peers: .venv/.installed requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps tensorflow-serving-api==2.22.0
	touch $@
