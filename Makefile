# Each target works alone in a fresh clone. It needs Python 3.11 or newer: `make PYTHON=/path/to/python`.
PYTHON ?= $(firstword $(foreach name,python3 python3.13 python3.12 python3.11 python3.14, \
	$(shell $(name) -c '$(NEW_ENOUGH)' >/dev/null 2>&1 && echo $(name))) python3)
# More workers than cores: the tests mostly wait on sockets.
WORKERS ?= 4
ARGS ?=
VLLM ?= 0.36.0
UPGRADE ?= --upgrade

NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
BIN := .venv/bin
# These are variables and not flags, so that they also pin the build back end, in old and new pip alike.
PINNED := PIP_CONSTRAINT=constraints.txt PIP_BUILD_CONSTRAINT=constraints.txt
# These are pinned too: what builds the package, and what .ci/run converts its test model with.
OTHER_TOOLS := hatchling editables setuptools gguf huggingface-hub
LOWEST := .tools/lowest
# Between them these use every library, and they are quick. LOWEST_TESTS=tests runs all.
LOWEST_TESTS ?= tests/config tests/telemetry tests/discovery/test_dns.py tests/cluster/test_urls.py \
	tests/gateway/test_basics.py tests/gateway/test_http.py tests/gateway/test_limits.py \
	tests/kv_events tests/end_to_end/test_private_authorities.py
# These drive a browser, or build and install the package.
SLOW_TESTS := tests/admin/browser tests/end_to_end/test_install.py
# These start many processes, or run a model.
SLOW_TESTS += tests/app/test_workers.py tests/admin/test_workers.py tests/demo tests/end_to_end/test_llamacpp.py
COMPILED := .tools/compiled
COMPILED_TESTS ?= --ignore tests/admin/browser $(addprefix tests/,admin admission app batches \
	conversations fleet gateway protocol resume scheduling sessions split storage telemetry tenants upstream \
	test_plugins.py)

.PHONY: help demo test test-slow test-compiled test-lowest test-vllm lint format reference install constraints clean
.NOTPARALLEL:

help:
	@echo "make demo         run a simulated fleet behind the gateway (ARGS='--port 9000')"
	@echo "make test         run the tests (ARGS='tests/gateway -k retry', WORKERS=0)"
	@echo "make test-slow    test the dashboard in a browser, installing, the demo, real workers and llama.cpp"
	@echo "make test-compiled  run those of the request path on the compiled build, with workers"
	@echo "make test-lowest  run some of them on the lowest versions that pyproject.toml allows"
	@echo "make test-vllm    test against real vLLM, with no GPU (VLLM=$(VLLM), ARGS='-k sleep')"
	@echo "make lint         check format, style, types and the direction of imports"
	@echo "make format       fix what ruff can"
	@echo "make reference    generate docs/reference.md and the config's JSON Schema"
	@echo "make install      only set up .venv with the development tools"
	@echo "make constraints  pin the newest versions in constraints.txt (UPGRADE= keeps the pins that fit)"
	@echo "make clean        remove .venv and the tools' caches"

demo: .venv/runtime-installed
	$(BIN)/llmproxy demo $(ARGS)

test: install
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup $(addprefix --ignore=,$(SLOW_TESTS)) $(ARGS)

test-slow: install
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup $(SLOW_TESTS) $(ARGS)

# `make test` runs the source in one process, so this covers both the other build and the other shape.
test-compiled: $(COMPILED)/installed
	export PYTHONSAFEPATH=1 PYTHONPATH="$(CURDIR)/$(COMPILED)" && \
		$(BIN)/llmproxy --version | grep -F '(compiled)' && \
		LLMPROXY_TEST_LINKED=1 $(BIN)/pytest -o pythonpath='$(COMPILED) .' \
		--numprocesses $(WORKERS) --dist loadgroup $(COMPILED_TESTS) $(ARGS)

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest --numprocesses $(WORKERS) --dist loadgroup $(LOWEST_TESTS) $(ARGS)

# These run in one process, so that they all share the same servers.
test-vllm: install
	installed=$$(PYTHON=$(PYTHON) tests/vllm/rig/install $(VLLM)) && \
		LLMPROXY_TEST_VLLM=$$installed $(BIN)/pytest tests/vllm $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

reference: install
	$(BIN)/python -m llmproxy.cli.reference

install: .venv/dev-installed

# uv resolves for every platform and supported Python at once, which pip cannot. Its header would record
# the command and the index of whoever ran it.
constraints: | $(BIN)/uv
	printf '%s\n' $(OTHER_TOOLS) | $(BIN)/uv pip compile --quiet pyproject.toml - --all-extras $(UPGRADE) \
		--universal --python-version 3.11 --no-header --no-annotate --output-file constraints.txt

clean:
	rm -rf .venv $(LOWEST) $(COMPILED) .*_cache .hypothesis dist

# pip is the target because a venv that failed half-way has python but no pip.
$(BIN)/pip:
	@$(PYTHON) -c '$(NEW_ENOUGH)' 2>/dev/null || { \
		echo "llmproxy needs Python 3.11 or newer, but $(PYTHON) gives: $$($(PYTHON) --version 2>&1)"; \
		echo "Install one, or name it: make $(MAKECMDGOALS) PYTHON=/path/to/python3.11"; exit 1; } >&2
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || { \
		echo "$(PYTHON) cannot make a virtual environment: it lacks the module venv or ensurepip."; \
		echo "On Debian and Ubuntu: sudo apt install python3-venv"; exit 1; } >&2
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# The first step finds the lowest version of each direct dependency that has a wheel. The second adds all
# else, for which uv keeps the pins that it finds in its output file, wherever they fit.
$(LOWEST)/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet pyproject.toml --extra all --python $(LOWEST) --only-binary :all: \
		--resolution lowest-direct --no-deps --output-file $(LOWEST)/direct.txt
	cp constraints.txt $(LOWEST)/all.txt
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --python $(LOWEST) \
		--constraint $(LOWEST)/direct.txt --output-file $(LOWEST)/all.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --requirement $(LOWEST)/all.txt --editable .
	@touch $@

$(COMPILED)/installed: .venv/dev-installed hatch_build.py $(shell find llmproxy -type f -not -name '*.pyc')
	rm -rf $(COMPILED)
	LLMPROXY_COMPILE=1 $(PINNED) $(BIN)/python -m pip install --quiet --no-deps --target $(COMPILED) .
	@touch $@

.venv/runtime-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PINNED) $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(PINNED) $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[all,dev]'
	@touch $@ .venv/runtime-installed
