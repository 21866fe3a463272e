MINUTES ?= 20
JOBS ?= 500
LONG := $(CARGO) test --quiet --workspace --test long -- --exact

.PHONY: test-cluster test-tcp test-faults test-finalize test-memcheck test-valgrind test-yama soak bench-crowded

test: test-cluster

test-cluster: setup-tests
	$(CARGO) test --quiet --workspace --test cluster --no-run
	$(ISOLATED) $(CARGO) test --quiet --workspace --test cluster

test-tcp: setup-tests component
	RUSTMX_TEST_TRANSPORTS=self,tcp RUSTMX_TEST_BATCH=1 RUSTMX_TEST_SCALE=4 $(CARGO) test --quiet --workspace --test mpirun

test-faults test-memcheck test-valgrind: test-%: setup-tests component
	$(LONG) $*

test-finalize: setup-tests component
	RUSTMX_TEST_FINALIZE_JOBS="$(JOBS)" $(LONG) finalize

test-yama: setup-lab component
	$(LONG) yama

soak: setup-tests component
	RUSTMX_TEST_SOAK_SECONDS=$$((60 * $(MINUTES))) $(LONG) soak

bench-crowded: setup-tests component
	$(LONG) crowded
