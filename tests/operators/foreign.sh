# shellcheck shell=bash disable=SC2154
# A component from $OTHER_COMPONENT_DIR, built for another major version of Open MPI.

foreign_ring() {
    use_component "$OTHER_COMPONENT_DIR"
    job -np 3 "$@" "$(program ring)"
}

test_a_job_that_names_it_is_refused() {
    foreign_ring "${named[@]}"
    failed
    says_once "cannot start: $HOME/.openmpi/components/mca_mtl_rustmx.so was built for Open MPI"
}

test_a_job_that_names_the_pml_is_refused() {
    foreign_ring "${named_pml[@]}"
    failed
    says_once "cannot start: $HOME/.openmpi/components/mca_"
    says_once "_rustmx.so was built for Open MPI"
}

test_a_plain_job_is_undisturbed() {
    foreign_ring "${unnamed[@]}"
    undisturbed
}

test_a_raised_priority_is_passed_over_with_a_word() {
    foreign_ring "${unnamed[@]}" --mca mtl_rustmx_priority 100
    succeeded
    says_once "not used, despite mtl_rustmx_priority"
}

test_ompi_info_still_works() {
    use_component "$OTHER_COMPONENT_DIR"
    attempt isolated ompi_info --param mtl rustmx
    succeeded
    says mtl_rustmx_transports
}
