# `make demo`, `make test` and `make docs` create .venv and install what they need into it.
PYTHON ?= python3
VENV ?= .venv
# What to ask pip for, such as TORCH="torch --index-url https://download.pytorch.org/whl/cpu" for the small CPU build.
TORCH ?= torch
BIN := $(VENV)/bin

.PHONY: demo test test-quick lint format docs

demo: $(VENV)/.installed
	$(BIN)/sb3-pg compare --algos reinforce ac dpg ppo ddpg --envs sb3_pg/Pendulum-v1 --seeds 3 --seconds 0.6 --evaluations 12 --target -200 --out demo-results

test: lint
	$(BIN)/pytest -n 2

test-quick: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 -m "not slow"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Any warning, such as a broken link or anchor, fails the build. It starts afresh, so that none is hidden by a cache.
docs: $(VENV)/.installed-docs
	rm -rf build/docs
	$(BIN)/sphinx-build --fail-on-warning --quiet docs build/docs
	@echo "Open build/docs/index.html"

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(TORCH)
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -e ".[dev]"
	touch $@

$(VENV)/.installed-docs: $(VENV)/.installed
	$(BIN)/pip install -e ".[docs]"
	touch $@
