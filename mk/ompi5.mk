OMPI5 := $(TARGET)/ompi5
WITH_OMPI5 := scripts/with-ompi5 env MPICC=mpicc MPIRUN=mpirun OMPI_SRC= "RUSTMX_COMPONENT_DIR=$(OMPI5)/component"

.PHONY: component-ompi5 test-ompi5

component-ompi5: setup-ompi5 component
	$(WITH_OMPI5) scripts/build-component "$(TARGET)/release/librustmx_pml_shim.a" "$(OMPI5)/component/$(COMPONENT)"

# Programs built beside Open MPI 5 need its C library, so the cases get a target folder of their own. The software card
# is built outside, and serves both.
test-ompi5: component-ompi5
	tests/hca-model/run true
	$(CARGO) build --quiet --workspace --bin rustmx
	OTHER_COMPONENT_DIR="$(OMPI5)/component" tests/operators/run foreign
	$(WITH_OMPI5) "OTHER_COMPONENT_DIR=$(RUSTMX_COMPONENT_DIR)" tests/operators/run foreign hazards messages hangs counters registrations mpi4 windows networks
	$(WITH_OMPI5) "CARGO_TARGET_DIR=$(OMPI5)/cargo" RUSTMX_TEST_BATCH=1 RUSTMX_TEST_SCALE=4 \
		$(CARGO) test --quiet -p rustmx-mpi-tests
	$(WITH_OMPI5) "CARGO_TARGET_DIR=$(OMPI5)/cargo" RUSTMX_TEST_TRANSPORTS=self,tcp RUSTMX_TEST_BATCH=1 RUSTMX_TEST_SCALE=8 \
		$(CARGO) test --quiet -p rustmx-mpi-tests -- --skip selection:: --skip surroundings:: --skip ways_in::
