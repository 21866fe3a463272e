# docs/install.md describes these. The scripts read PREFIX, DESTDIR, CONDA_PREFIX and OMPI_SRC from the environment.
.PHONY: install uninstall archive install-conda uninstall-conda deb test-operators

install: component
	@scripts/install "$(RUSTMX_COMPONENT_DIR)/$(COMPONENT)"

uninstall:
	scripts/install --undo

archive: setup-compiler
	$(CARGO) build --release --locked -p rustmx-pml-shim

install-conda: archive
	@scripts/install-conda "$(TARGET)/release/librustmx_pml_shim.a"

uninstall-conda:
	scripts/install-conda --undo

deb: setup-deb component
	@scripts/build-deb "$(RUSTMX_COMPONENT_DIR)/$(COMPONENT)" "$(TARGET)/deb"

test-operators: setup-operators component
	$(CARGO) build --quiet --workspace --bin rustmx
	tests/operators/run $(or $(OPERATORS),hazards messages manual hangs counters registrations windows networks installs)
