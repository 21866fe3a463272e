.PHONY: bench test-instructions

bench: setup-bench component
	benches/mpi/race $(RACE)

test-instructions: setup-tests component
	benches/mpi/instructions
