COMPONENT_HOME := $(DESTDIR)$(if $(PREFIX),$(PREFIX)/lib/openmpi,$(HOME)/.openmpi/components)

.PHONY: install uninstall

install: component
	install -D -m 644 "$(RUSTMX_COMPONENT_DIR)/$(COMPONENT)" "$(COMPONENT_HOME)/$(COMPONENT)"

uninstall:
	rm -f "$(COMPONENT_HOME)/$(COMPONENT)"
