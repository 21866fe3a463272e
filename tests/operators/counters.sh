# shellcheck shell=bash disable=SC2154
# The counters as MPI_T performance variables.

test_they_count_what_was_sent() {
    use_component
    for way in "${named[*]}" "${named[*]} --mca mtl_rustmx_shortcut 0" "${named_pml[*]}"; do
        # shellcheck disable=SC2086
        job -np 2 $way "$(program counters)"
        succeeded
        says_times 2 "counters ok"
    done
}

test_ompi_info_lists_them() {
    use_component
    attempt isolated ompi_info --param mtl rustmx --level 9
    says mtl_rustmx_shm_eager_messages
    says mtl_rustmx_cache_hits
}
