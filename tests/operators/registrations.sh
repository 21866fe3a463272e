# shellcheck shell=bash disable=SC2154
# The registration cache under Open MPI's memory hooks, on the software card, which reports any use of a stale region.

# over_rc 'MODEL OPTIONS' RANKS PROGRAM [ARGUMENT...]
over_rc() {
    [ -d ~/.openmpi ] || use_component
    # A thief must find the program's GOT filled in, and writable.
    local path
    path=$(program "$3" -Wl,-z,now,-z,norelro)
    # shellcheck disable=SC2086
    attempt isolated tests/hca-model/run $1 mpirun --oversubscribe --bind-to none --mca btl self "${named[@]}" \
        "${with_stats[@]}" --mca mtl_rustmx_transports self,rc_mlx5 -np "$2" "$path" "${@:4}"
    succeeded
    says_times "$2" "$3 ok"
}

# each_rank_counts NAME VALUE
each_rank_counts() {
    [ "$(grep -cE "$1[ =]+$2\b" <<<"$output")" = 2 ] || fail "$1 to be $2 in both ranks"
}

test_a_buffer_is_registered_once() {
    over_rc "" 2 pages never
    never_says "memory hooks"
    each_rank_counts cache_misses 1
}

test_new_pages_are_registered_however_they_came() {
    for way in munmap syscall brk mmap mremap madvise newer_advice shmdt shmat ftruncate fallocate; do
        over_rc "" 2 pages $way
        never_says "memory hooks"
        each_rank_counts cache_misses 4
    done
}

test_a_library_takes_its_variables_away() {
    LIBRARY=$(program variable -shared -fPIC) over_rc "" 2 pages dlclose
    each_rank_counts cache_misses 2
}

test_another_library_replaces_a_hook() {
    for theft in {munmap,mmap,mremap,madvise,shmdt,shmat}:patch munmap:got; do
        over_rc "" 2 pages "${theft%:*}" "${theft#*:}"
        says "another library has replaced the memory hooks"
    done
}

test_a_hook_that_was_replaced_before_mpi_init() {
    over_rc "" 2 pages munmap got early
    says "memory hooks do not work here"
}

test_a_new_hook_that_is_heard_leaves_the_cache_at_work() {
    over_rc "" 2 pages munmap polite_got
    never_says "memory hooks"
    says cache_hits
}

# UCX 1.13 bypasses syscall() for brk, which ends the cache. With later releases it goes on.
test_ucx_and_rustmx_both_hear_of_new_pages() {
    for way in munmap brk; do
        over_rc "" 2 pages $way ucx
    done
}

test_children_come_and_go_during_transfers() {
    over_rc "" 2 forks
}

test_transfers_leave_locked_memory_for_new_peers() {
    over_rc "--memlock 8m" 6 hog
    says_once "cannot register a buffer"
}
