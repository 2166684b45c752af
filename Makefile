# Every target sets up what it needs: a virtual environment in .venv and, where it is missing, PostgreSQL.

BIN := .venv/bin
INSTALLED := .venv/.installed
API_BASELINE := .ci/api-baseline.binpb
ARGS ?=
# Tests and the demo start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.PHONY: help demo up quick test pytest pythons bench chaos lint format proto api-baseline requirements setup

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-13s %s\n", $$1, $$2 }' Makefile

demo: setup ## Book a bed and run a job in a throw-away lab, step by step
	@$(BIN)/bedkeeperd demo

up: setup ## Run a lab with the demo beds until Ctrl-C; ARGS go to `bedkeeperd up`
	@exec $(BIN)/bedkeeperd up --demo $(ARGS)

quick: setup ## Run every check, and the tests that need no whole lab; ARGS go to pytest
	@QUICK_TESTS=1 PYTEST_ADDOPTS='-m "not whole_lab"' $(MAKE) --no-print-directory --jobs 2 lint pytest

test: setup ## Run every check and test; ARGS go to pytest
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

pytest: setup ## Run only the tests
	@scripts/install-tools
	$(BIN)/pytest -n 4 --dist loadgroup --no-loadscope-reorder $(ARGS)

pythons: setup ## Try the client on the newest Python, on Windows's under Wine, and beside other test libraries
	@scripts/install-pythons
	BEDKEEPER_TEST_NEEDS_TOOLS=1 BEDKEEPER_TEST_ALL_PYTHONS=1 $(BIN)/pytest tests/e2e/test_other_pythons.py $(ARGS)
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 --package bedkeeper
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin --package bedkeeper

bench: setup ## Measure Bedkeeper beside labgrid, etcd and a floor; ARGS name some benchmarks
	@scripts/install-peers
	@$(BIN)/python -m benchmarks $(ARGS)

chaos: setup ## Inject 300 faults into a whole lab and check its history; ARGS take --seed and --faults
	@$(BIN)/python -m tests.chaos $(ARGS)

lint: $(INSTALLED) ## Check style, types, imports, protos and stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/vermin --target=3.9- --violations --no-tips --processes=1 --exclude-regex '\.pyi$$' clients/python/bedkeeper
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf breaking --against $(API_BASELINE)
	scripts/check-stubs

format: $(INSTALLED) ## Format the code and sort its imports
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

proto: $(INSTALLED) ## Generate the Python stubs from proto/
	scripts/generate-stubs

api-baseline: $(INSTALLED) ## At a release, record the API that later changes must not break
	$(BIN)/buf build --exclude-source-info --output $(API_BASELINE)

requirements: $(INSTALLED) ## Pin the development versions after a change to pyproject.toml
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra server --group dev \
		--no-header --no-annotate --output-file requirements-dev.txt pyproject.toml

setup: $(INSTALLED) ## Only set up
	@scripts/install-postgres

$(INSTALLED): pyproject.toml requirements-dev.txt
	@scripts/install-venv
	@touch $@
