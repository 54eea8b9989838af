.PHONY: setup demo test schedules soak lint bench

# FLAVOUR is cuda where nvidia-smi finds a GPU, and cpu elsewhere.
setup:
	scripts/setup $(FLAVOUR)

.venv/flavour: pyproject.toml .python-version scripts/setup
	scripts/setup $(or $(FLAVOUR),$(shell cat $@ 2>/dev/null))

# vLLM runs helper programs from its environment's bin directory.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

demo: .venv/flavour
	.venv/bin/python examples/disaggregated_prefill/run.py

# The rig's tests again, on vLLM 0.36 where .venv has 0.32, and on the oldest Python.
# uv fetches that one if need be; pyenv hides its own unless it is named.
RIG_PYTHON = PYENV_VERSION=3.12 UV_PROJECT_ENVIRONMENT=.venv-rig \
	.venv-uv/bin/uv run --python 3.12 --group rig python
IF_CPU = [ $$(cat .venv/flavour) != cpu ] ||

# On a GPU, an engine cannot size its cache while another test uses the card.
test: .venv/flavour
	.venv/bin/pytest $$($(IF_CPU) echo --numprocesses=2 --dist=loadfile)
	$(IF_CPU) $(RIG_PYTHON) -m pytest --numprocesses=2 \
		tests/test_schedules.py tests/test_groups.py tests/test_ranks.py \
		tests/test_connector.py tests/test_weights.py tests/test_hand_off.py \
		tests/test_saving.py tests/test_layerwise.py tests/test_loading.py

schedules: .venv/flavour
	.venv/bin/python -m tests.support.schedules --count 5000
	$(IF_CPU) $(RIG_PYTHON) -m tests.support.schedules --first 5000 --count 5000

soak: .venv/flavour
	.venv/bin/python -m tests.soak

lint: .venv/flavour
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

UNLESS_CPU = [ $$(cat .venv/flavour) = cpu ] ||

# TRACE is a Mooncake-format trace to replay.
bench: .venv/flavour
	.venv/bin/python -m benchmarks
	$(UNLESS_CPU) .venv/bin/python -m benchmarks.layouts
	$(UNLESS_CPU) .venv/bin/python -m benchmarks.hand_off
	.venv/bin/python -m benchmarks.scheduler
	.venv/bin/python -m benchmarks.serving $(if $(TRACE),--trace "$(TRACE)")
