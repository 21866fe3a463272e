# shellcheck shell=bash disable=SC2154
# What a job says about its parameters, and about a component that does not fit.

misspelling="there is no setting mtl_rustmx_trnasports; did you mean mtl_rustmx_transports?"

ring() {
    use_component
    job -np 3 "$@" "$(program ring)"
}

test_a_misspelling_on_the_command_line_is_reported_once() {
    ring "${named[@]}" --mca mtl_rustmx_trnasports shm
    succeeded
    says_once "$misspelling"
}

test_a_misspelling_in_the_environment_is_reported_once() {
    OMPI_MCA_mtl_rustmx_trnasports=shm ring "${named[@]}"
    says_once "$misspelling"
}

test_a_misspelling_in_a_file_is_reported_once() {
    mkdir ~/.openmpi
    printf '%s\n' "# mtl_rustmx_comment = 1" "mtl_rustmx_trnasports = shm" "mtl_rustmx_verbose = no" \
        >~/.openmpi/mca-params.conf
    ring "${named[@]}"
    says_once "$misspelling"
    says_once "rustmx:"
}

test_a_misspelling_in_a_tuning_file_is_reported_once() {
    echo "--mca mtl_rustmx_trnasports shm" >~/tuning
    ring "${named[@]}" --tune ~/tuning
    says_once "$misspelling"
}

test_a_warning_that_the_first_rank_lacks_is_printed_once() {
    use_component
    # shellcheck disable=SC2016
    job -np 3 "${named[@]}" sh -c '[ "$PMIX_RANK" = 0 ] || export OMPI_MCA_mtl_rustmx_trnasports=shm; exec "$0"' \
        "$(program ring)"
    says_once "$misspelling"
}

# Ranks on different nodes share no folder.
test_a_warning_is_printed_once_without_a_shared_folder() {
    use_component
    job -np 3 "${named[@]}" --mca mtl_rustmx_trnasports shm -x "LD_PRELOAD=$(program pretend -shared -fPIC)" \
        -x PRETEND_NO_FOLDER=1 "$(program ring)"
    says_once "$misspelling"
}

test_each_ranks_own_lines_are_all_printed() {
    ring "${named[@]}" "${with_stats[@]}" --mca mtl_rustmx_verbose yes --mca mtl_rustmx_trnasports shm
    says_times 3 "$misspelling"
    says_times 3 statistics
}

test_faults_do_not_disturb_a_job_without_rustmx() {
    ring "${unnamed[@]}" --mca mtl_rustmx_trnasports shm --mca mtl_rustmx_transports tcp
    undisturbed
}

test_a_misspelt_priority_is_reported_though_rustmx_does_not_run() {
    ring "${unnamed[@]}" --mca mtl_rustmx_priorty 100
    succeeded
    says_once "not used: there is no setting mtl_rustmx_priorty; did you mean mtl_rustmx_priority?"
}

test_a_failed_start_is_explained_once_with_its_warnings() {
    ring "${named[@]}" --mca mtl_rustmx_unexpected_limit lots --mca mtl_rustmx_trnasports shm
    failed
    says_once 'cannot start: mtl_rustmx_unexpected_limit cannot be "lots"'
    says_once "$misspelling"
}

test_another_release_is_refused() {
    ring "${named[@]}" -x "LD_PRELOAD=$(program pretend -shared -fPIC)" -x PRETEND_RELEASE=4.1.99
    failed
    says_once "but this is Open MPI 4.1.99"
}

test_another_build_of_the_same_release_is_refused() {
    ring "${named[@]}" -x "LD_PRELOAD=$(program pretend -shared -fPIC)" -x PRETEND_LONGER_CONVERTOR=1
    failed
    says_once "with other options, whose opal_convertor_t has another size"
}
