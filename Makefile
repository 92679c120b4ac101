CARGO ?= cargo
TOOLS := $(CURDIR)/.tools

.PHONY: demo test gpu-check lint
.NOTPARALLEL:

# Measures a deliberately imbalanced MPI + OpenCL program. It is tied to the system's OpenCL loader,
# because the CUDA toolkit's, which often comes first, loads no layers.
demo:
	@scripts/setup.sh demo
	$(CARGO) build --locked -p gputally
	@mkdir -p target
	mpicc.openmpi -O2 -o target/demo examples/demo.c -lOpenCL \
		-Wl,--disable-new-dtags,-rpath,/usr/lib/$$(cc -print-multiarch)
	$(CARGO) run --locked --quiet -p gputally -- run -- scripts/mpirun.sh openmpi 2 target/demo

test:
	@scripts/setup.sh test
	$(CARGO) test --workspace --locked

# Checks the product on a real NVIDIA GPU. tests/gpu/check.py also runs alone, on a prebuilt binary.
gpu-check:
	$(CARGO) build --locked --release -p gputally
	python3 tests/gpu/check.py target/release/gputally

lint: export PATH := $(PATH):$(TOOLS)/conda/bin
lint:
	@scripts/setup.sh test
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets -- -D warnings
	@command -v buf >/dev/null || { echo "make lint needs buf: put buf or micromamba on PATH" >&2; exit 1; }
	buf lint
	shellcheck .ci/run scripts/*.sh
	"$(TOOLS)/venv/bin/ruff" check
	"$(TOOLS)/venv/bin/ruff" format --check
	git ls-files -z '*.py' ':!tests' | xargs -0 -r "$(TOOLS)/venv/bin/mypy" --strict
