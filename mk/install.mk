# docs/install.md describes these. The scripts read PREFIX, DESTDIR and OMPI_SRC from the environment.
.PHONY: install uninstall deb test-operators

install: component
	@scripts/install "$(RUSTMX_COMPONENT_DIR)/$(COMPONENT)"

uninstall:
	scripts/install --undo

deb: setup-deb component
	@scripts/build-deb "$(RUSTMX_COMPONENT_DIR)/$(COMPONENT)" "$(TARGET)/deb"

test-operators: setup-operators component
	$(CARGO) build --quiet --workspace --bin rustmx
	tests/operators/run $(or $(OPERATORS),hazards messages manual hangs counters registrations windows networks installs)
