.PHONY: gpu-tests-built test-gpu gpu-costs

gpu-tests-built: setup-ompi5 component
	$(CARGO) build --quiet --workspace --bin rustmx
	tests/hca-model/run true
	tests/gpu/build "$(TARGET)/gpu" "$(TARGET)/release/librustmx_pml_shim.a"

test-gpu: gpu-tests-built
	tests/gpu/run $(GPU_TESTS)

gpu-costs: gpu-tests-built
	tests/gpu/run --costs
