.PHONY: setup demo test lint bench

# FLAVOUR is cuda where nvidia-smi finds a GPU, and cpu elsewhere.
setup:
	scripts/setup $(FLAVOUR)

.venv/flavour: pyproject.toml scripts/setup
	scripts/setup $(or $(FLAVOUR),$(shell cat $@ 2>/dev/null))

# vLLM runs helper programs from its environment's bin directory.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

demo: .venv/flavour
	.venv/bin/python examples/disaggregated_prefill/run.py

test: .venv/flavour
	.venv/bin/pytest

lint: .venv/flavour
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

bench: .venv/flavour
	.venv/bin/python -m benchmarks
