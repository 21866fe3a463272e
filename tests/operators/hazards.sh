# shellcheck shell=bash disable=SC2154
# Legal programs that are easy to get wrong: by a wrong byte, a leak, a hang or a false alarm.

# Our table swapped in for cm's, cm's own requests, and our table by name.
swapped="--mca pml cm --mca mtl rustmx"
plain_mtl="$swapped --mca mtl_rustmx_shortcut 0"
by_name="--mca pml rustmx"
# A command to put before mpirun.
around=()

# try 'WAY' RANKS PROGRAM CASE...
try() {
    [ -d ~/.openmpi ] || use_component
    rm -rf ~/signals
    mkdir ~/signals
    # shellcheck disable=SC2086
    attempt isolated "${around[@]}" mpirun --oversubscribe --bind-to none --mca btl_tcp_if_include lo $1 -np "$2" \
        "$(program "$3")" "${@:4}"
}

holds() {
    try "$@"
    succeeded
    never_says rustmx:
    for case in "${@:4}"; do says "$case ok"; done
}

both_ways() {
    holds "$by_name" "$@"
    holds "$plain_mtl" "$@"
}

# over TRANSPORT RANKS PROGRAM CASE...
over() {
    around=(tests/hca-model/run)
    holds "$swapped --mca btl self --mca mtl_rustmx_transports self,$1" "${@:2}"
}

test_nothing_leaks() {
    both_ways 2 lifetimes nothing_leaks
    THREADS=1 both_ways 2 lifetimes nothing_leaks
}

test_strided_complex_numbers() {
    both_ways 2 lifetimes complex_fields
}

test_what_a_thread_frees_under_a_blocked_call() {
    THREADS=1 both_ways 2 lifetimes freed_under_a_blocked_call
}

test_a_window_on_one_node() {
    both_ways 2 lifetimes smallest_window
}

prompt=(an_answer_behind_a_flood an_answer_to_a_posted_receive
    a_buffered_send_goes_by_itself a_buffer_is_free_once_its_message_is_received
    a_message_to_self_ends_both_its_sides one_probe_sees_an_old_message)

test_nothing_waits_for_another_call() {
    both_ways 2 promptness "${prompt[@]}"
    THREADS=1 holds "$swapped" 2 promptness "${prompt[@]}"
}

test_nothing_waits_for_another_call_on_a_card() {
    for transport in rc_mlx5 dc_mlx5 ud_verbs; do over $transport 2 promptness "${prompt[@]}"; done
}

test_waits() {
    both_ways 2 promptness a_wait_for_every_kind_of_request
}

test_callbacks_of_many_segments() {
    export OMPI_MCA_coll_adapt_priority=100 OMPI_MCA_coll_adapt_bcast_segment_size=1024
    both_ways 2 promptness a_broadcast_of_many_segments
}

test_workers_that_end_cleanly() {
    both_ways 1 endings workers_that_end_cleanly
}

test_workers_that_end_cleanly_on_a_card() {
    for transport in rc_mlx5 ud_mlx5; do over $transport 1 endings workers_that_end_cleanly; done
}

test_collectives_fail_after_a_death() {
    local recovery=--enable-recovery
    [[ $(mpirun --version) == *" 4."* ]] || recovery="--runtime-options recoverable"
    # The second barrier waits for any source.
    for way in "$swapped" "$plain_mtl --mca coll ^tuned,han --mca coll_basic_crossover 100"; do
        try "$way $recovery" 5 endings collectives_after_a_death
        says_times 4 "survived collectives"
    done
}

test_a_new_communicator_with_an_unreachable_peer() {
    for way in "$swapped" "$plain_mtl"; do
        try "$way --mca mtl_rustmx_transports self" 2 endings a_new_communicator
        failed
        says "is unreachable"
        never_says "NBC subrequest"
    done
}
