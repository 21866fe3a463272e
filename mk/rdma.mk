.PHONY: test-rdma test-lab check-aarch64

test-rdma: setup-tests component
	tests/on-card model
	tests/on-card offloads
	tests/operators/run offloads

test-lab: setup-lab component
	tests/lab/transports
	tests/on-card lab

# The barriers and prefetches are assembly, so only a build for the target checks them. It takes its compiler from
# conda-forge, because that brings the target's standard library wherever rustup cannot.
AARCH64_RUST := $(TARGET)/aarch64-rust
check-aarch64:
	test -x "$(AARCH64_RUST)/bin/cargo" || micromamba create -qy -p "$(AARCH64_RUST)" -c conda-forge \
		rust=1.90.0 rust-std-aarch64-unknown-linux-gnu=1.90.0
	PATH="$(AARCH64_RUST)/bin:$$PATH" CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false \
		cargo build --quiet --locked -p rustmx-pml-shim --target aarch64-unknown-linux-gnu --target-dir "$(TARGET)/aarch64"
