# docs/contributing/testing.md describes these.
.PHONY: bench test-instructions

ifdef RACE
bench: setup-race component
	benches/mpi/race $(RACE)
else
bench: setup-bench component
	benches/mpi/bench $(BENCH)
endif

test-instructions: setup-tests component
	benches/mpi/instructions
