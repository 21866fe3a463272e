# shellcheck shell=bash disable=SC2154
# Each message of docs/troubleshooting.md, provoked in a job and compared with the manual's words.

manual=docs/troubleshooting.md
over_rdma=(--mca mtl_rustmx_transports "self,rc_mlx5")

# The job said what the manual quotes, in which "...", N, HOST, X and Y stand for anything.
quoted() {
    grep -qF -- "\`$1\`" $manual || fail "$manual to quote: $1"
    grep -q -- "$(sed -E 's/\.\.\.|\b(N|HOST|X|Y)\b/.*/g' <<<"$1")" <<<"$output" || fail "to read: $1"
}

plain() {
    [ -d ~/.openmpi ] || use_component
    job -np 2 "${named[@]}" "$@"
}

# on_card 'MODEL OPTIONS' MPIRUN_ARGUMENT...
on_card() {
    [ -d ~/.openmpi ] || use_component
    # shellcheck disable=SC2086
    attempt isolated tests/hca-model/run $1 mpirun --oversubscribe --bind-to none --mca btl self "${named[@]}" "${@:2}"
}

# rdma_ring 'MODEL OPTIONS' [MPIRUN_OPTION...]
rdma_ring() {
    on_card "$1" -np 2 "${over_rdma[@]}" "${@:2}" "$(program ring)"
}

test_every_message_in_the_tables_is_provoked_here() {
    # shellcheck disable=SC2016
    mapfile -t messages < <(sed -n '/^## At start-up/,/^## Hangs/p' $manual | cut -sd'|' -f2 | grep -o '`[^`]*`')
    [ ${#messages[@]} -gt 0 ] || fail "messages in $manual"
    for message in "${messages[@]}"; do
        grep -qF -- "quoted \"${message//\`/}\"" "$here/manual.sh" || fail "a test that provokes $message"
    done
}

test_a_missing_component() {
    # Without mpirun, which now and then garbles a help text that a rank passes on to it.
    attempt isolated env OMPI_MCA_ess_singleton_isolated=1 OMPI_MCA_pml=cm OMPI_MCA_mtl=rustmx "$(program ring)"
    failed
    quoted "A requested component was not found"
    quoted "PML cm cannot be selected"
}

test_another_open_mpi() {
    plain -x "LD_PRELOAD=$(program pretend -shared -fPIC)" -x PRETEND_RELEASE=4.1.99 "$(program ring)"
    quoted "was built for Open MPI X, but this is Open MPI Y"
}

test_wrong_settings() {
    plain --mca mtl_rustmx_stat yes --mca mtl_rustmx_verbose loud "$(program ring)"
    quoted "there is no setting ...; did you mean ...?"
    quoted "mtl_rustmx_... cannot be ..."
}

test_too_little_shared_memory() {
    use_component
    attempt isolated sh -c 'echo 4096 >/proc/sys/kernel/shmmax && exec "$@"' sh \
        mpirun --oversubscribe -np 2 --mca btl self "${named[@]}" prlimit --fsize=1000000 "$(program ring)"
    failed
    quoted "cannot create ... of System V shared memory"
}

test_missing_libraries() {
    rdma_ring "" --mca mtl_rustmx_verbs_dir ~
    quoted "cannot load libibverbs"
    ln -s "$(cc -print-file-name=libibverbs.so.1)" ~
    rdma_ring "" --mca mtl_rustmx_verbs_dir ~
    quoted "cannot load libmlx5"
}

test_no_card() {
    on_card "" -np 2 -x HCA_MODEL_DEVICES=none --mca mtl_rustmx_transports shm,rc_mlx5 "$(program ring)"
    succeeded
    quoted "finds no RDMA device"
    quoted "no RDMA, which a job on one node can do without"
}

test_ports_that_are_not_ready() {
    rdma_ring "--device down"
    quoted "the port is down"
    cp "$(program unmanaged -shared -fPIC -Wl,--no-as-needed -libverbs)" ~/libibverbs.so.1
    rdma_ring "" --mca mtl_rustmx_verbs_dir ~
    quoted "the port is not active"
}

test_what_a_port_lacks() {
    rdma_ring "" --mca mtl_rustmx_gid_index 9
    quoted "it has no GID index"
    rdma_ring "" --mca mtl_rustmx_partition_key 0x8123
    quoted "it has no partition key"
    rdma_ring "--device roce" --mca mtl_rustmx_service_level 8
    quoted "it has no service level"
    rdma_ring "" --mca mtl_rustmx_devices mlx5_0,mlx4_0
    succeeded
    quoted "this node has no ...; its ports are"
}

test_too_little_locked_memory() {
    rdma_ring "--memlock 64k"
    failed
    quoted "the limit on locked memory may be too low"
    on_card "" -np 2 "${over_rdma[@]}" "$(program trouble)" between_rounds "fault reg-fail=1"
    succeeded
    quoted "cannot register a buffer"
}

test_no_memory_hooks() {
    rdma_ring "" --mca memory ^patcher
    succeeded
    quoted "Open MPI's memory hooks do not work here"
}

test_an_unreachable_peer() {
    plain --mca mtl_rustmx_transports self "$(program ring)"
    failed
    quoted "rank N on HOST is unreachable"
    says MPI_ERR_OTHER
}

test_a_failed_peer() {
    on_card "" -np 2 "${over_rdma[@]}" "$(program trouble)" between_rounds "fault retry-exceeded=1"
    failed
    quoted "rank N on HOST has failed"
}

test_a_peer_that_has_ended() {
    use_component
    mkdir ~/signals
    job -np 1 "${named[@]}" --mca btl_tcp_if_include lo "$(program endings)" a_send_to_a_worker_that_has_ended
    failed
    quoted "rank N on HOST has ended, and cannot finish a message"
}

test_a_silent_peer() {
    on_card "" -np 2 --mca mtl_rustmx_transports self,ud_mlx5 --mca mtl_rustmx_peer_timeout 21 \
        "$(program trouble)" between_rounds "fault ud-loss=1"
    failed
    quoted "rank N on HOST is silent"
}

test_replaced_memory_hooks() {
    on_card "" -np 2 "${over_rdma[@]}" "$(program pages -Wl,-z,now,-z,norelro)" munmap patch
    succeeded
    quoted "another library has replaced the memory hooks"
}

test_a_corrupt_frame() {
    use_component
    job -np 1 "${named[@]}" --mca mtl_rustmx_transports shm "$(program trouble)" stray_write
    failed
    quoted "rank N on HOST sent ...; is its memory or the link corrupt?"
}

test_a_lost_rail() {
    local rank=("$(program trouble)" between_rounds "port-down mlx5_1")
    on_card "--device ib --device ib --device ib --device ib --retry-time 200ms" "${over_rdma[@]}" \
        -np 1 env HCA_MODEL_DEVICES=mlx5_0,mlx5_1 "${rank[@]}" : -np 1 env HCA_MODEL_DEVICES=mlx5_2,mlx5_3 "${rank[@]}"
    succeeded
    quoted "long messages go on over the other ports"
}

test_a_send_that_is_held_back() {
    plain --mca mtl_rustmx_unexpected_limit 64k "$(program trouble)" flood "raise the limit"
    quoted "a send has waited 5 s for ..."
}

test_a_panic() {
    plain -x "LD_PRELOAD=$(program pretend -shared -fPIC)" -x PRETEND_NO_CLOCK=1 "$(program ring)"
    quoted "internal error, please report it"
}

test_the_hang_report() {
    plain --mca mtl_rustmx_hang_report 2 "$(program trouble)" wrong_tag "near miss"
    succeeded
    # shellcheck disable=SC2016
    says "$(sed -n '/^rustmx: rank 1/,/^```/p' $manual | sed "\$d; s/node1/$(hostname -s)/; s/30 s/2 s/")"
}

test_the_statistics() {
    on_card "--fault ud-loss=5%" -np 2 "${with_stats[@]}" --mca mtl_rustmx_transports self,ud_mlx5 "$(program ring)"
    for counter in ud_mlx5_{eager,pipelined}_{messages,bytes} peak_receives peak_sends retransmissions; do
        says "  $counter "
    done
    on_card "" -np 2 "${with_stats[@]}" "${over_rdma[@]}" "$(program trouble)" same_buffer
    for counter in rc_mlx5_direct_{messages,bytes} cache_{hits,misses}; do says "  $counter "; done
}
