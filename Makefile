PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint test-slow test-gpu test-vllm test-thirdparty test-packaging bench bench-gpu bench-store

demo: .venv/core
	$(BIN)/agentrl train calculator --out runs/demo

# One torch thread in each process: threads that outnumber the cores spin against each other.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/test
	$(BIN)/pytest -m 'slow and not gpu' --timeout 3600

test-gpu: .venv/test
	$(BIN)/python -m benchmarks.gpu --only tests

test-vllm: .venv/test .venv/vllm/installed
	$(BIN)/pytest -m vllm --timeout 1800

test-thirdparty: .venv/test $(patsubst tests/thirdparty/%.sh,.venv/%,$(wildcard tests/thirdparty/install_*.sh))
	$(BIN)/pytest -m thirdparty --timeout 1800

test-packaging: .venv/test
	$(BIN)/pytest -m packaging

bench: .venv/test .venv/vllm/installed
	$(BIN)/python -m benchmarks.step --device cpu $(ARGS)
	$(BIN)/python -m benchmarks.decode
	$(BIN)/python -m benchmarks.decode --long
	$(BIN)/python -m benchmarks.features

bench-gpu: .venv/test
	$(BIN)/python -m benchmarks.gpu --only timings
	$(BIN)/python -m benchmarks.step --device cuda $(ARGS)

# TransferQueue's requirements clash with math-verify's, so it gets an environment of its own.
bench-store:
	$(PYTHON) -m venv .venv/store-peer
	.venv/store-peer/bin/pip install --quiet --constraint constraints.txt --editable '.[ray]' TransferQueue==0.1.11
	.venv/store-peer/bin/python -m benchmarks.store --images

.venv/core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/vllm/installed: tests/vllm/install.sh
	PYTHON=$(PYTHON) tests/vllm/install.sh .venv/vllm
	touch $@

.venv/install_%: tests/thirdparty/install_%.sh
	PYTHON=$(PYTHON) $< .venv
	touch $@

.venv/test: .venv/core
	$(INSTALL) --editable '.[test]'
	touch $@
