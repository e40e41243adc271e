# Every target sets up what it needs in .venv, and rebuilds only what has changed.
#
#   make demo [FOLDER=path]     count words in parallel
#   make test [TESTS=arguments] the C tests, then pytest in JOBS processes (0 for a debugger)
#   make lint                   linters, the layers, types, and the stubs against the build
#   make bench [BENCH=flags]    compare with Ray, multiprocessing and Dask
#   make bench-programs         compare work as users write it with Ray; installs PyTorch
#   make bench-data             compare Data with Ray Data and DuckDB; installs PyTorch
#   make bench-serve            compare Serve with uvicorn, LitServe and Ray Serve; needs wrk
#   make bench-train            compare Train with torchrun and Ray Train; installs PyTorch
#
# RAYLITE_DEBUG=1 selects the debug build. PYTHON= chooses the interpreter of a new .venv.

PYTHON ?= python3
JOBS ?= 3
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check
INSTALL_RAYLITE = $(INSTALL) --no-build-isolation --editable

.PHONY: build demo test lint bench bench-data bench-programs bench-serve bench-train clean
.NOTPARALLEL:

build: .venv/has-raylite
	$(BIN)/python setup.py --quiet build_ext --inplace
	@# Python may be told to write no bytecode, and then every worker would compile all of this.
	@$(BIN)/python -m compileall -q python

demo: build
	$(BIN)/python examples/word_count.py $(if $(FOLDER),"$(FOLDER)")

test: build .venv/has-test
	$(MAKE) --no-print-directory -C thirdparty/evloop test
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile $(TESTS)

lint: build .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@# It runs pycodestyle by name.
	PATH="$(BIN):$$PATH" cython-lint $$(find pyx python tests -name '*.pyx' -o -name '*.pxd')
	$(BIN)/python ci/layers.py
	$(BIN)/mypy
	@# Programs as users write them. Without the variable, pyright asks PyPI for its newest version.
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright --pythonpath $(BIN)/python --project tests/typed
	$(BIN)/mypy --config-file tests/typed/plain.ini
	$(BIN)/mypy --config-file tests/typed/plugin.ini
	$(BIN)/stubtest $$(cd python && find raylite -name '*.pyi' | sed 's/.pyi$$//; s,/,.,g') \
		--mypy-config-file pyproject.toml --allowlist ci/stubtest-allowlist.txt

bench: build .venv/has-bench
	$(BIN)/python benchmarks/compare.py $(BENCH)

bench-programs: build .venv/has-bench-programs
	$(BIN)/python benchmarks/programs.py $(BENCH)

bench-data: build .venv/has-bench-data
	ci/no-network $(BIN)/python benchmarks/data.py

bench-serve: build .venv/has-bench-serve
	ci/no-network $(BIN)/python benchmarks/serve.py $(BENCH)

bench-train: build .venv/has-bench-train
	ci/no-network $(BIN)/python benchmarks/train.py $(BENCH)

clean:
	rm -rf build dist .venv python/*.egg-info
	find python -name '*.so' -delete

.venv/has-raylite: pyproject.toml
	test -e $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --upgrade setuptools Cython
	@echo "Compiling raylite. The first time takes a few minutes."
	$(INSTALL_RAYLITE) .
	@touch $@

# One for each extra in pyproject.toml.
.venv/has-%: .venv/has-raylite
	$(INSTALL_RAYLITE) '.[$*]'
	@touch $@
