PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
ARGS ?= --attack pgd --eps 10 20 25

QUICK_TESTS := attacks bounds certify checks evaluation fused_trunk groups inert_reader leaderboard losses \
	merge_and_compare mistakes networks ranking shared_steps training_resources

.PHONY: benchmark evaluate gpu-check lint pytest results test test-oldest

evaluate: .venv/.installed
	$(BIN)/evaluate $(ARGS)

results: .venv/.installed
	$(INSTALL) --editable '.[mujoco,procgen]'
	PATH="$(CURDIR)/$(BIN):$$PATH" results/rebuild

benchmark: .venv/.dev-installed
	$(BIN)/python benchmarks/speed.py

gpu-check: .venv/.dev-installed
	$(BIN)/python benchmarks/gpu_check.py

test: lint pytest

# Many tests start a process, and each would compile its imports anew where Python writes no bytecode.
pytest: .venv/.dev-installed .venv/.system-installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal

test-oldest:
	$(PYTHON) -m venv .venv/oldest
	.venv/oldest/bin/pip install --quiet uv hypothesis markdown-it-py psutil pytest
	.venv/oldest/bin/uv pip install --quiet --python .venv/oldest --resolution lowest-direct --editable .
	.venv/oldest/bin/pytest -k 'not lirpa and not crown' $(QUICK_TESTS:%=tests/test_%.py)

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes first and alone, so that a CPU build which pip has been pointed to is the one used.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

.venv/.system-installed:
	sh .ci/system-libraries
	mkdir -p .venv
	npm install --silent --no-save --no-audit --no-fund --no-update-notifier --prefix .venv axe-core@4.14.1
	touch $@

# auto_LiRPA's own requirements pin an old torch.
.venv/.dev-installed: .venv/.installed
	$(INSTALL) --editable '.[cluster,mujoco,procgen,tensorboard,dev]'
	$(INSTALL) --no-deps auto_LiRPA
	touch $@
