MPICC ?= mpicc
CARGO ?= cargo
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
RUSTMX_COMPONENT_DIR := $(TARGET)/component
COMPONENT := mca_mtl_rustmx.so
# Endpoints listen on every interface, so the tests get a network of their own, with only loopback.
ISOLATED := scripts/isolated --limit=2h
export MPICC CARGO RUSTMX_COMPONENT_DIR

.PHONY: component demo test lint
.NOTPARALLEL:

component:
	@scripts/setup build
	@scripts/find-headers "$(TARGET)/open-mpi-headers" >/dev/null
	$(CARGO) build --release --locked -p rustmx-pml-shim
	scripts/build-component "$(TARGET)/release/librustmx_pml_shim.a" "$(RUSTMX_COMPONENT_DIR)/$(COMPONENT)"

setup-%:
	@scripts/setup $*

demo: setup-demo component
	@benches/mpi/demo

test: setup-tests component
	$(CARGO) test --workspace --quiet --no-run
	$(ISOLATED) $(CARGO) test --workspace --quiet
	$(ISOLATED) $(CARGO) test --workspace --quiet --test endpoint_on_card

lint: setup-lint
	scripts/lint

include mk/*.mk
