PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
SOURCE := $(filter-out setup.py,$(wildcard *.py)) $(patsubst %/__init__.py,%,$(wildcard */__init__.py))

PYTEST := OMP_NUM_THREADS=1 "$(BIN)/pytest" --numprocesses 2 --dist loadfile

.PHONY: setup demo test test-all test-cluster lint docs manifest benchmark

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --constraint constraints.txt --editable ".[test]"
	touch $@

demo: setup
	"$(BIN)/wayfold" train --out runs/demo --overwrite \
		--expert wayfold.envs.experts:dense --expert wayfold.envs.experts:sparse
	"$(BIN)/python" examples/simulate_store.py runs/store-tracks.parquet
	"$(BIN)/wayfold" fit runs/store-tracks.parquet --cell 5 --examples --out runs/store --overwrite

test: lint docs
	$(PYTEST) -m "not slow"

test-all: lint docs
	$(PYTEST)

# Builds the manual into build/site, with no network. A broken link or a stray page fails it.
docs: setup
	"$(BIN)/mkdocs" build --strict

# Run it after `git add`, `git mv` or `git rm` of a file of the package.
manifest:
	$(PYTHON) scripts/write_manifest.py

# Takes hours, and rewrites the table and the plot of docs/benchmarks.md.
benchmark: export OMP_NUM_THREADS := 1
benchmark: export PATH := $(BIN):$(PATH)
benchmark: setup
	"$(BIN)/pip" install --constraint constraints.txt --editable ".[test,benchmark]"
	"$(BIN)/python" benchmarks/peers.py
	"$(BIN)/python" benchmarks/step_speed.py dqn act help --seeds 5
	"$(BIN)/python" benchmarks/movement_peers.py --cell 5
	"$(BIN)/python" benchmarks/observed_rewards.py --seeds 5
	"$(BIN)/python" benchmarks/control.py pixels doorkey memory7 point_mass reacher mountain_car --seeds 3
	"$(BIN)/python" benchmarks/control_peers.py --seeds 1
	"$(BIN)/python" benchmarks/returning.py
	"$(BIN)/python" benchmarks/release.py errors runs/benchmark-store.parquet --make store
	"$(BIN)/python" benchmarks/release.py forecasts runs/benchmark-store.parquet

# Needs root, sshd, rsync and iproute2. The hosts have no route out, so packages are fetched first.
test-cluster: setup
	"$(BIN)/pip" wheel --quiet --constraint constraints.txt --wheel-dir dist/wheels . setuptools
	rm dist/wheels/wayfold-*
	unshare --net --pid --mount --fork --mount-proc --kill-child \
		bash -c 'PATH="$(BIN):$$PATH" pytest --verbose --exitfirst --durations 0 tests/ray_up; exit $$?'

# mypy names a package after its folder, so it reads the checkout through a link.
lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && cd "$$links" && ln -s "$(CURDIR)" wayfold && \
		"$(BIN)/mypy" --config-file wayfold/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		$(addprefix wayfold/,$(SOURCE))
	"$(BIN)/lint-imports"
