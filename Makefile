SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: demo test test-readme test-gpu smoke-gpu limits test-packages fuzz build setup configure data lint format clean help

JOBS ?= $(shell scripts/jobs.sh)
TESTS ?= *
BIN := .venv/bin
BUILD = cmake --build --preset default --parallel $(JOBS)
# ThreadSanitizer cannot start under the address randomisation of newer kernels.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

# The files that match the patterns, tracked or not, less those that git ignores.
files = $(wildcard $(shell git ls-files --cached --others --exclude-standard -- $(1)))
CXX_FILES = $(call files,'*.cpp' '*.h' '*.cuh')
TYPED_FILES = $(call files,'*.py' ':!tests' ':!benchmarks/limits')

ifneq ($(TORCH),)
$(MAKECMDGOALS):
	@scripts/with_torch.sh $(TORCH) $@
else

demo: configure  ## Train a small byte-level GPT on this repository's text
	$(BUILD) --target stepgraph
	build/stepgraph train configs/demo.yaml --no-save

test: build  ## Build and run the tests; TESTS='Csv*' picks some of those in C++, and TORCH=2.16.0 another torch
	scripts/shards.sh $(JOBS) '$(TESTS)'
	$(FIXED_ADDRESSES) build/stepgraph_races --gtest_filter='$(TESTS)'
ifeq ($(TESTS),*)
	@scripts/setup.sh test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS)
	scripts/test_packages.sh cmake
endif

test-readme: configure  ## Build the Python package alone, and run the README's example
	$(BUILD) --target stepgraph_python
	sed -n '/^```python/,/^```$$/{//!p}' README.md | { cat; echo 'assert loss < 0.01, loss'; } | $(BIN)/python

test-gpu: build data  ## Run the tests, and fail if any of them skips
	@scripts/setup.sh test
	{ build/stepgraph_tests --gtest_filter='$(TESTS)' && $(BIN)/pytest; } | tee build/test-gpu.log
	@if grep -q SKIPPED build/test-gpu.log; then \
	  echo "The tests listed as SKIPPED did not run. Run this on a machine with a GPU." >&2; exit 1; \
	fi

smoke-gpu: build  ## Run a few tests of each back end on a GPU, within 4 minutes
	@scripts/setup.sh test
	scripts/gpu_smoke.sh

limits: build  ## Check the bounds on time; needs an idle machine
	@scripts/setup.sh test
	build/stepgraph_limits
	$(BIN)/pytest -s benchmarks/limits

test-packages: build  ## Install from CMake, a wheel and git, and train with each
	@scripts/setup.sh test
	scripts/test_packages.sh cmake wheel git

fuzz: build  ## Fuzz each parser for 5 minutes; needs clang with libFuzzer
	scripts/fuzz.sh

build: configure  ## Build the library, the command, the Python package, the tests and the samples
	$(BUILD)

setup:  ## Install the system packages, torch and the CUDA headers that are missing
	@scripts/setup.sh build

# Once the build folder exists, Ninja configures again whenever that is needed.
configure: setup
	@test -f build/build.ninja || CXX="$$(scripts/compiler.sh)" cmake --preset default

data:  ## Get the digits and Shakespeare data sets into data/
	@scripts/setup.sh
	$(BIN)/python scripts/get_data.py

lint: build  ## Check the order of includes, and run clang-format, ruff, mypy and clang-tidy; FILES='a.cpp b.h' narrows clang-tidy
	@scripts/setup.sh test lint
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python scripts/check_includes.py
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy $(TYPED_FILES)
	$(BIN)/python scripts/tidy.py --jobs $(JOBS) $(FILES)

format:  ## Format the C++ and Python code in place
	@scripts/setup.sh lint
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

clean:  ## Remove what was built, and keep .venv and data/
	rm -rf build build-debug .mypy_cache .ruff_cache

help:  ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-9s %s\n", $$1, $$2}' Makefile

endif
