# shellcheck shell=bash disable=SC2154
# One-sided calls, on each transport and on mixtures.

flavors=(created allocated dynamic)

# windows TRANSPORTS RANKS PROGRAM ARGUMENT...  Runs a job that must pass, inside the words of $around and with $options.
windows() {
    attempt isolated "${around[@]}" "${MPIRUN:-mpirun}" --oversubscribe --bind-to none "${named[@]}" "${with_stats[@]}" \
        --mca mtl_rustmx_transports "$1" "${options[@]}" -np "$2" "${each_rank[@]}" "$(program "$3" -O1)" "${@:4}"
    succeeded
    says " ok"
}

on_card() {
    use_component
    around=(tests/hca-model/run "$@")
}

test_random_epochs_agree_with_a_model_on_one_node() {
    use_component
    windows auto 2 epochs 1 60 "${flavors[@]}"
    says window_frames && says window_kernel_copies && says window_mapped_operations
    windows auto 4 epochs 2 15 "${flavors[@]}" hinted
    windows auto 1 epochs 3 15 "${flavors[@]}"
}

test_random_epochs_agree_with_a_model_over_tcp() {
    use_component
    windows self,tcp 3 epochs 4 20 "${flavors[@]}"
    never_says window_kernel_copies
    options=(--mca mtl_rustmx_progress_thread yes)
    windows tcp 2 epochs 5 20 "${flavors[@]}"
}

test_random_epochs_agree_with_a_model_on_the_card() {
    on_card
    for transport in rc_mlx5 dc_mlx5 rc_verbs; do
        windows "self,$transport" 2 epochs 6 8 "${flavors[@]}" hinted
        says window_card_accesses
    done
    windows self,ud_mlx5 2 epochs 7 4 "${flavors[@]}" hinted
    never_says window_card_accesses
}

# Ranks 0 and 1 share memory, 2 meets them on RC, and 3 meets all over TCP.
test_random_epochs_agree_with_a_model_on_mixed_transports() {
    on_card
    # shellcheck disable=SC2016
    each_rank=(sh -c 'case $OMPI_COMM_WORLD_RANK in 2) list=rc_mlx5,tcp ;; 3) list=tcp ;; *) list=shm,rc_mlx5,tcp ;; esac
        OMPI_MCA_mtl_rustmx_transports=self,$list exec "$@"' sh)
    windows auto 4 epochs 8 6 "${flavors[@]}" hinted
    says window_card_accesses && says tcp_writes && says shm_eager_messages
}

# With the hint, a neighbour's and a rank's own accumulates go through the card too.
test_the_card_does_all_of_a_windows_atomics_or_none() {
    on_card --counters ~/counters
    # shellcheck disable=SC2016
    each_rank=(sh -c '[ "$OMPI_COMM_WORLD_RANK" != 2 ] || export OMPI_MCA_mtl_rustmx_transports=self,rc_mlx5; exec "$@"' sh)
    windows self,shm,rc_mlx5 3 one_sided threads hinted
    never_says window_mapped_operations && never_says window_frames
    windows self,shm,rc_mlx5 3 one_sided threads created
    never_says window_card_accesses
}

test_errors_types_and_locks_hold_on_every_path() {
    use_component
    for transports in auto self,tcp; do
        windows $transports 2 one_sided errors,types,roomy,exclusion "${flavors[@]}"
        windows $transports 3 one_sided errors,types,exclusion,threads "${flavors[@]}"
    done
    options=(--mca mtl_rustmx_shortcut no)
    windows auto 2 one_sided errors,types,roomy,exclusion "${flavors[@]}"
}

test_a_target_may_compute_on_its_node_or_with_a_progress_thread() {
    use_component
    windows auto 2 one_sided passive "${flavors[@]}"
    options=(--mca mtl_rustmx_progress_thread yes)
    windows self,tcp 2 one_sided passive "${flavors[@]}"
}

test_a_target_may_compute_while_the_card_copies() {
    on_card
    for transport in rc_mlx5 dc_mlx5 rc_verbs; do
        windows "self,$transport" 2 one_sided passive_copies,errors created allocated
    done
}

test_a_fatal_error_and_a_hang_are_explained() {
    use_component
    job "${named[@]}" -np 2 "$(program one_sided -O1)" overrun created
    failed
    says "an access to rank 1 reaches from byte 6 to byte 10 of a window of 8 bytes"
    options=(--mca mtl_rustmx_hang_report 1)
    windows auto 2 one_sided stuck allocated
    says "window 1, of 2 ranks, after MPI_Win_lock on 1 ranks" && says "another rank holds its lock"
}
