.PHONY: test-outside test-slurm

test-outside: setup-outside component
	tests/outside/run $(OUTSIDE)

test-slurm: setup-slurm component
	tests/slurm/run
