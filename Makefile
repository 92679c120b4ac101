CARGO ?= cargo
TOOLS := $(CURDIR)/.tools

# Not empty where the rocm-smi feature can be built, which its crate allows on x86-64 only.
ROCM_SMI = $(shell [ "$$(uname -m)" = x86_64 ] && cc -print-file-name=librocm_smi64.so | grep /)

# The architecture of the packages. On x86-64 it may also be aarch64.
ARCH = $(shell uname -m)

.PHONY: packages image aarch64-check demo demo-programs pictures test verdicts bench code-order stress fuzz gpu-check lint test-tools
.NOTPARALLEL:

# Measures a deliberately imbalanced MPI + OpenCL program, and then names the bug in one that hangs.
demo: demo-programs
	$(CARGO) run --locked --quiet -p gputally -- run --html target/demo.html -- scripts/mpirun.sh openmpi 3 target/demo
	@printf '\nThe same as a web page: target/demo.html. Now a program that hangs:\n\n'
	$(CARGO) run --locked --quiet -p gputally -- run --stall-after 3 --kill-on-stall -- \
		scripts/mpirun.sh openmpi 3 target/hang; [ $$? = 123 ]

# The demo is tied to the system's OpenCL loader, because the CUDA toolkit's, which often comes first, loads no layers.
demo-programs:
	@scripts/setup.sh demo
	$(CARGO) build --locked -p gputally
	@mkdir -p target
	mpicc.openmpi -g -o target/hang examples/hang.c
	mpicc.openmpi -g -O2 -o target/demo examples/demo.c -lOpenCL \
		-Wl,--disable-new-dtags,-rpath,/usr/lib/$$(cc -print-multiarch)

# The README's pictures.
pictures: test-tools demo-programs
	"$(TOOLS)/venv/bin/python" scripts/pictures.py target/debug/gputally target/demo target
	cp target/top.svg docs/images
	chromium --headless --disable-background-networking --hide-scrollbars $$([ "$$(id -u)" = 0 ] && echo --no-sandbox) \
		--window-size=1100,840 --screenshot=docs/images/report.png target/report.html

# A .deb, an .rpm and a wheel in target/packages, for ARCH and glibc 2.28 and later.
packages:
	@scripts/setup.sh packages
ifeq ($(ARCH),$(shell uname -m))
	scripts/for-old-glibc.sh $(CARGO) build --locked --release -p gputally --target-dir target/old-glibc
	scripts/package.sh target/old-glibc/release/gputally target/packages 2.28
	scripts/wheel.sh target/old-glibc/release/gputally target/packages
else ifeq ($(ARCH),aarch64)
	@scripts/setup.sh aarch64
	scripts/for-aarch64.sh cargo build --locked --release -p gputally --target-dir target/aarch64
	scripts/for-aarch64.sh scripts/package.sh target/aarch64/aarch64-unknown-linux-gnu/release/gputally target/packages 2.28
	scripts/wheel.sh target/aarch64/aarch64-unknown-linux-gnu/release/gputally target/packages
else
	@echo "make packages cannot build for $(ARCH) here; ARCH is $$(uname -m) or aarch64" >&2; exit 1
endif

# An OCI image for the Helm chart, for this machine's architecture and with its C library.
image:
	$(CARGO) build --locked --release -p gputally
	scripts/image.py target/release/gputally target/packages/gputally-image.tar

# On x86-64, checks that the product compiles for aarch64, and runs that shim under qemu.
aarch64-check:
	@tests/aarch64/check.sh

target/aarch64/task-prolog: override CC = scripts/aarch64-cc.sh
deploy/slurm/task-prolog target/aarch64/task-prolog: deploy/slurm/task-prolog.c
	@mkdir -p $(@D)
	$(CC) -O2 -Wall -Wextra -static -no-pie -nostdlib -ffreestanding -fno-stack-protector -s -o $@ $<

test-tools:
	@scripts/setup.sh test

# The first pass tests the default build. It compiles the ROCm SMI crate too, unused, because that crate
# changes the features of others: this way the second pass rebuilds only the daemon and the binary.
test: test-tools
	$(CARGO) test --workspace --locked $(if $(ROCM_SMI),--features gputally-daemon/rocm_smi_lib)
	$(if $(ROCM_SMI),$(CARGO) test --workspace --locked --features gputally/rocm-smi --test e2e rocm_smi,\
		@echo "devices::rocm_smi (skipped: needs librocm_smi64.so on x86-64)"; [ -z "$$CI" ])

# Prints the true and the given verdict of each case in tests/corpus, or ONLY of those whose names hold that text.
# Then COUNT random programs, from SEED on, are checked against a simulator.
verdicts: test-tools
	VERDICTS_TABLE="$(ONLY)" VERDICTS_SEED=$(or $(SEED),1) VERDICTS_COUNT=$(or $(COUNT),30) \
		$(CARGO) test --workspace --locked --test e2e -- --nocapture --test-threads 1 \
		$(if $(ONLY),verdicts::corpus::,verdicts:: $(addprefix --skip verdicts::,stalls merged suspension efficiency devices))

# Measures the costs beside their targets. PEER names DLB's libdlb_mpi.so, and ONLY some of the measures.
bench: test-tools
	$(CARGO) bench --locked -p gputally --bench cost -- $(if $(PEER),--peer "$(PEER)") $(ONLY)

# Lists the functions that the daemon calls, for the linker. Run it when `make bench` shows that the idle daemon has grown.
code-order: test-tools
	$(CARGO) bench --locked -p gputally --bench cost -- --code-order

# The stress tests at their full size, and then the fuzzer. SEED chooses their random signals.
stress: test-tools
	for filter in stress:: segment_that_is_overwritten limits::; do \
		CI=true STRESS_SEED=$(or $(SEED),1) $(CARGO) test --locked --release -p gputally --test e2e -- \
			--nocapture --test-threads 1 $$filter || exit; \
	done
	$(MAKE) fuzz

# Coverage-guided fuzzing for EACH seconds of each target, or ONLY of one.
fuzz:
	CARGO="$(CARGO)" tests/fuzz/run.sh $(or $(EACH),60) $(ONLY)

# Checks the product on a real NVIDIA GPU, or ONLY some steps. tests/gpu/check.py also runs alone, on a prebuilt binary.
gpu-check:
	$(CARGO) build --locked --release -p gputally
	python3 tests/gpu/check.py target/release/gputally $(ONLY)

# released.binpb is the last release's schema, from `buf build '.git#ref=82a4e98' --exclude-source-info`.
lint: export PATH := $(PATH):$(TOOLS)/conda/bin
lint: test-tools
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets --features gputally-fuzz/guided $(if $(ROCM_SMI),--features gputally/rocm-smi) -- -D warnings
	@command -v buf >/dev/null || { echo "make lint needs buf: put buf or micromamba on PATH" >&2; exit 1; }
	buf lint
	buf breaking --against proto/released.binpb
	python3 scripts/import_cycles.py */src
	git ls-files -z '*.sh' | xargs -0 shellcheck .ci/run packaging/deb/p* deploy/slurm/prolog deploy/slurm/epilog
	"$(TOOLS)/venv/bin/ruff" check
	"$(TOOLS)/venv/bin/ruff" format --check
	PATH="$(TOOLS)/venv/bin:$$PATH" examples/scheduler/stubs.sh target/stubs
	MYPYPATH=target/stubs "$(TOOLS)/venv/bin/mypy" --strict --follow-imports=silent examples/scheduler
	git ls-files -z '*.py' ':!tests' ':!examples/scheduler' | xargs -0 -r "$(TOOLS)/venv/bin/mypy" --strict
