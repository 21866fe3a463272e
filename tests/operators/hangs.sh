# shellcheck shell=bash disable=SC2154
# `rustmx why`, on jobs that were given no setting for it. It runs outside their namespaces.

rustmx=${CARGO_TARGET_DIR:-target}/debug/rustmx

# hang RANKS CASE [MPIRUN_OPTION...]  Starts a job, which ends with the test. $launcher is an ancestor of its ranks.
hang() {
    use_component
    mkdir ~/ranks ~/go
    scripts/isolated --limit=60 "${MPIRUN:-mpirun}" --oversubscribe --bind-to none -np "$1" "${named_pml[@]}" "${@:3}" \
        "$(program hangs)" "$2" >~/job 2>&1 </dev/null &
    launcher=$!
    trap 'touch ~/go/0; cat ~/ranks/* | xargs sh -c "kill -KILL \"\$@\"" sh 2>/dev/null || true; wait; cat ~/job' EXIT
    until [ "$(cat ~/ranks/* 2>/dev/null | wc -l)" = "$1" ]; do kill -0 "$launcher" && sleep 0.1 || return; done
}

# why_until WORDS ARGUMENT...  A rank counts as stuck only once it has polled for a while, which takes long on a busy core.
why_until() {
    for _ in {1..10}; do
        attempt "$rustmx" why "${@:2}"
        output=$(sed -E 's/ \(pid [0-9]+\)//; s/(rank [0-9]+) on [[:alnum:]_-]+(\.[[:alnum:]_-]+)*/\1/g' <<<"$output")
        [[ $output != *"$1"* ]] || break
    done
    succeeded && says "$1"
}

ends_well() {
    touch ~/go/0
    wait "$launcher" || fail "the job to end well"
    rm ~/ranks/*
}

test_a_probe_and_a_barrier_are_named_and_make_a_deadlock() {
    hang 2 probe
    why_until "This looks like a deadlock: rank 0 waits for rank 1, which waits for rank 0." "$launcher"
    says $'last probe, which found nothing:\n    source 1, tag 7 on communicator "halo"'
    says "near miss: a message has the right source but tag 8"
    says 'rank 1, in a probe with tag 7 on communicator "halo"'
    says "rank 0, in MPI_Barrier on MPI_COMM_WORLD"
}

test_collectives_that_differ_are_named_over_tcp_and_under_cm() {
    named_pml=("${named[@]}" --mca mtl_rustmx_shortcut 0)
    hang 2 mismatch --mca mtl_rustmx_transports self,tcp
    why_until deadlock "$launcher"
    says 'rank 1, in MPI_Barrier on communicator "halo"'
    says 'rank 0, in MPI_Allreduce on communicator "halo"'
    says "near miss: a message has the right source but belongs to MPI_Allreduce"
}

test_a_chain_leads_to_the_rank_outside_mpi_and_the_job_goes_on() {
    hang 3 chain
    why_until "Look at rank 2: it is waited for, and is asleep or blocked outside MPI." --timeout 2 "$launcher"
    says_once "rank 2 is asleep"
    never_says deadlock
    why_until "Waited for, but not asked: rank 1." "$(cat ~/ranks/0)"
    never_says "rank 2"
    kill -STOP "$(cat ~/ranks/1)"
    why_until "rank 1 is stopped" --timeout 0.2 "$(cat ~/ranks/1)"
    kill -CONT "$(cat ~/ranks/1)"
    ends_well
    ! grep rustmx ~/job || fail "the job to say nothing"
}

test_a_rank_that_has_finalized_is_named() {
    hang 2 unsent
    why_until "Look at rank 1: it is waited for, and has called MPI_Finalize." "$launcher"
    says "rank 1, in a receive with any tag on MPI_COMM_WORLD"
}

test_a_limit_on_file_size_does_not_kill_the_rank_that_is_asked() {
    hang 3 no_room
    until grep -q 'ulimit -f. is too low' ~/job; do "$rustmx" why --timeout 1 "$(cat ~/ranks/0)"; done
    ends_well
}

test_only_the_owner_can_ask() {
    hang 2 probe
    # A plain user cannot become another, but in a user namespace of its own it has as little right to the job.
    local stranger=(unshare --user)
    [ "$(id -u)" != 0 ] || stranger=(setpriv --reuid 65534 --regid 65534 --clear-groups)
    # Through a descriptor, since the stranger may have no way into the checkout.
    attempt "${stranger[@]}" /proc/self/fd/3 why "$launcher" 3<"$rustmx"
    failed
    says "only a job's owner, or root, can ask"
    never_says halo
}

test_a_process_that_is_no_job_is_refused() {
    attempt "$rustmx" why $BASHPID
    failed
    says "is a rank on rustmx"
    attempt "$rustmx" why 4294967295
    failed
    says "there is no process 4294967295"
}
