# Each target sets up what it needs in .venv. All it takes is Python 3.11 or later, and make.

PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV ?= .venv
INTEGRATIONS ?= .venv-integrations
KUBERNETES ?= .venv-kubernetes
# Most tests wait on other processes, so two cores keep more than two workers busy.
WORKERS ?= 3

# pip compiles the dependencies. Without a cache, each process would compile Slotbus again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test simulation chaos failover stalls vm integrations kubernetes lint format docs tutorial install compiled constraints

demo: $(VENV)/.demo-installed
	$(BIN)/slotbus demo $(ARGS)

test: install
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile -ra $(ARGS)

simulation: install
	$(BIN)/python -m tests.simulation --seeds 10000 $(ARGS)

chaos: install
	$(BIN)/python -m tests.chaos $(ARGS)

failover: install
	$(BIN)/python -m tests.chaos.failover $(ARGS)

stalls: install
	$(BIN)/python -m tests.chaos.stalls

# As root, with debootstrap and QEMU. ARGS="-k run_reporter" picks some of its tests.
vm: install
	$(BIN)/python -m tests.vm $(ARGS)

# Snakemake and PyTorch are large, and want other versions of some of our pins.
integrations: $(INTEGRATIONS)/.installed
	PATH="$(abspath $(INTEGRATIONS))/bin:$$PATH" pytest -ra tests/integrations/run_*.py $(ARGS)

kubernetes: install $(KUBERNETES)/.installed
	PATH="$(abspath $(KUBERNETES))/bin:$$PATH" $(BIN)/pytest -ra tests/deploy/run_kubernetes.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The reference of verbs and settings.
docs: install
	$(BIN)/python -m tests.docs.reference

# As root. Runs the tutorial's commands, and writes what they print into the page.
tutorial: install
	SLOTBUS_TEST_REFRESH=1 $(BIN)/pytest -q -m slow tests/docs/test_tutorial.py

install: $(VENV)/.dev-installed

# A wheel in dist/ whose allocator is compiled, for this Python and platform. It needs a C compiler.
compiled: install
	HATCH_BUILD_HOOKS_ENABLE=1 $(BIN)/python -m hatchling build --target wheel $(ARGS)

# Pins what is new in pyproject.toml; ARGS=--upgrade moves every pin.
constraints: install
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras \
		--no-header --no-annotate --output-file constraints.txt $(ARGS) pyproject.toml

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Slotbus needs Python 3.11 or later; name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo-installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Slotbus into $(VENV)"
	@$(INSTALL) --editable '.[local-kafka]'
	@touch $@

$(VENV)/.dev-installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Slotbus and its development tools into $(VENV)"
	@$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.demo-installed

$(INTEGRATIONS)/.installed: pyproject.toml $(wildcard tests/integrations/*.txt)
	micromamba create --yes --quiet --prefix $(abspath $(INTEGRATIONS)) -c conda-forge \
		--file tests/integrations/conda-packages.txt
	$(INTEGRATIONS)/bin/python -m pip install --quiet --disable-pip-version-check \
		-r tests/integrations/requirements.txt --editable '.[local-kafka]'
	@touch $@

$(KUBERNETES)/.installed:
	micromamba create --yes --quiet --prefix $(abspath $(KUBERNETES)) -c conda-forge \
		etcd kubernetes-server kubernetes-client openssl
	@touch $@
