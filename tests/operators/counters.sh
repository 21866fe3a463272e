# shellcheck shell=bash disable=SC2154
# The counters as MPI_T performance variables.

test_they_count_what_was_sent() {
    use_component
    job -np 2 "${named[@]}" "$(program counters)"
    succeeded
    says_times 2 "counters ok"
}

test_ompi_info_lists_them() {
    use_component
    attempt isolated ompi_info --param mtl rustmx --level 9
    says mtl_rustmx_shm_eager_messages
    says mtl_rustmx_cache_hits
}
