PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The install is editable, so only what is declared, generated or compiled calls for another.
# Folders are listed too: their times change when a file is removed.
INPUTS := pyproject.toml setup.py constraints.txt kernels/cpu/build.py $(shell find protos kernels/cpu/src)
HAS_KERNELS := find kernels/cpu -name '*.so' -o -name '*.dylib' | grep -q .

PYTEST := $(BIN)/python -P -m pytest --dist loadfile --no-loadscope-reorder
# Each layer's own logic, with no real model's weights.
QUICK := $(addprefix tests/,project engine routing/test_router.py host rpc/test_server.py kvstore/test_catalog.py \
	kvstore/test_format.py kernels/test_stored_layout.py kernels/test_amx.py weights/test_checkpoint.py \
	text/test_chat_format.py text/test_output_parser.py cli/test_flags.py release/test_pinned.py \
	gateway/test_openai.py gateway/test_grpc.py gateway/test_grpc_parity.py gateway/test_wire.py gateway/test_browsers.py)
# Equal bits, chaos, preemption, grammars and speculation, on real processes.
STRESSED := $(addprefix tests/,chaos sharding/test_pairings.py release $(addprefix stack/test_,same_bits.py \
	kv_cache.py recurrent_state.py speculation.py constraints_and_echo.py))

.PHONY: serve quick test test-full test-stressed image-check lint bench gpu-check gpu-wheels

serve: $(VENV)/installed
	exec $(BIN)/splitfire serve $(MODEL) $(ARGS)

# The three tiers are in docs/development.md.
quick: lint
	$(PYTEST) --numprocesses 2 $(QUICK) --ignore tests/engine/test_random_load.py

test: lint
	$(PYTEST) --numprocesses 3

test-full: lint
	SPLITFIRE_TEST_FULL=1 $(PYTEST) --numprocesses 3 -rs $(ARGS)

# With overlapped steps on the CPU, and large random values in each page as it is allocated.
test-stressed: $(VENV)/installed-dev
	SPLITFIRE_TEST_STRESSED=1 SPLITFIRE_TEST_FULL=1 $(PYTEST) --numprocesses 2 -rs $(STRESSED) $(ARGS)

# It needs root, buildah, debootstrap and Compose. See docs/deployment.md.
image-check: $(VENV)/installed-dev
	SPLITFIRE_TEST_FULL=1 $(BIN)/python -P -m pytest -rs tests/deploy/test_image.py

# The benchmarks start stacks the way the tests do.
bench: export PYTHONPATH := tests
bench: $(VENV)/installed-dev
	$(BIN)/python benchmarks/cpu_kernels.py
	$(BIN)/python benchmarks/stack.py
	$(BIN)/python benchmarks/gaps.py docs/gaps.png

# It installs nothing, so that it runs without a network. See docs/gpu.md.
gpu-check:
	$(if $(wildcard $(VENV)/installed-dev),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

gpu-wheels:
	$(PYTHON) benchmarks/gpu_packages.py $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p splitfire
	$(BIN)/buf lint

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Bytecode is made here, on all cores and for our source too, since Python may have been told to write none.
# Without the kernels no stamp is left, so that the next run tries the compiler again.
$(VENV)/installed-dev: EXTRAS := [dev]
$(VENV)/installed $(VENV)/installed-dev: $(INPUTS) | $(BIN)/pip
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.$(EXTRAS)'
	$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib src services kernels || true  # some packages ship broken files
	@if $(HAS_KERNELS); then touch $(VENV)/installed $@; else \
		echo 'WARNING: the native kernels were not built, so Splitfire will be slow.' >&2; \
		echo 'Install a C++ compiler. To see why it failed: $(BIN)/pip install --verbose --editable .' >&2; fi
