MPICC ?= mpicc
CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
COMPONENT := $(TARGET)/component/mca_mtl_rustmx.so

.PHONY: component

component:
	$(CARGO) build --release -p rustmx-pml-shim
	mkdir -p "$(TARGET)/component"
	$(MPICC) -O2 -g -fPIC -shared -fvisibility=hidden -fno-strict-aliasing -fno-plt -mcx16 -DNDEBUG \
		-Wall -Wextra -Werror -Wno-unused-parameter $$($(MPICC) --showme:incdirs | sed 's/[^ ][^ ]*/-isystem &/g') \
		pml-shim/c/*.c "$(TARGET)/release/librustmx_pml_shim.a" -Wl,-z,now,-z,nodelete,--gc-sections,--exclude-libs,ALL \
		-o "$(COMPONENT).new"
	mv "$(COMPONENT).new" "$(COMPONENT)"
