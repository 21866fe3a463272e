# shellcheck shell=bash disable=SC2154
# What only Open MPI 5 has: sessions, partitioned communication, and a convertor that loses its place.

# passes RANKS PROGRAM [CASE]
passes() {
    use_component
    job -np "$1" "${named[@]}" "${with_stats[@]}" "$(program "$2")" "${@:3}"
    ran_on_rustmx
    says_times "$1" "$2 ok"
}

test_communicators_from_groups() {
    passes 4 sessions groups
}

test_sessions_in_a_row() {
    passes 2 sessions in_a_row
}

test_a_sender_may_end_its_session_first() {
    passes 4 sessions early_end
}

test_threads_in_a_session() {
    passes 2 sessions threads
}

test_threads_in_a_session_after_mpi_init() {
    passes 2 sessions late_threads
}

test_new_types_in_pieces() {
    passes 2 pieces
}

test_partitioned_sends() {
    passes 2 partitioned
}

test_later_sessions_keep_their_registrations() {
    use_component
    attempt isolated tests/hca-model/run mpirun --oversubscribe --bind-to none --mca btl self "${named[@]}" \
        "${with_stats[@]}" --mca mtl_rustmx_transports self,rc_mlx5 -np 2 "$(program sessions)" in_a_row
    succeeded
    says cache_misses
    never_says "memory hooks"
}

test_fault_tolerant_jobs_are_declined() {
    use_component
    job -np 2 --with-ft ulfm "${named[@]}" "$(program ring)"
    failed
    says "(ULFM) works only with Open MPI's ob1"
    never_says "Segmentation"
}
