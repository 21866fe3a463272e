# shellcheck shell=bash disable=SC2034,SC2154
# The tests that tests/gpu/run runs. Those named any_ work on a real GPU too, and those named stand_in_ do not.

# Someone else's code must run on the stand-in, or passing on it would mean little. With IPC, ob1 writes past the end of
# a truncated receive.
stand_in_serves_ob1_of_open_mpi_5() {
    ob1 --mca btl_smcuda_use_cuda_ipc 0 -- mpi
    ob1 -- mpi_{sizes,managed,modes,buffered,unexpected,crowd,reused,collectives,types} longest
}

stand_in_serves_ob1_of_open_mpi_4() {
    ompi=ompi4
    ob1 --mca btl_smcuda_use_cuda_ipc 0 -- mpi_{modes,truncation}
    ob1 -- mpi_{sizes,managed,buffered,unexpected,cancelled,to_self,crowd,reused,collectives,types} pooled
}

stand_in_faults_when_the_processor_touches_it() {
    says fails 'Segmentation fault' on self,shm -- touch
    says fails 'Segmentation fault' on self,shm --mca mtl_rustmx_gpu no -- mpi_sizes
}

any_shm_with_ipc() {
    quietly on self,shm -- --late=yes --path=ipc --by=shm_direct_bytes paths mpi own pooled longest strides freed_send resets
}

any_shm_staged() {
    quietly on self,shm "${staged[@]}" -- --path=staged --by=shm_pipelined_bytes paths mpi own longest
}

any_shm_on_open_mpi_4() {
    ompi=ompi4
    quietly on self,shm --mca btl self -- --path=ipc --by=shm_direct_bytes paths mpi own pooled strides
}

any_four_ranks_and_threads() {
    ranks=4
    quietly on self,shm -- --threads=yes threads mpi_{collectives,crowd}
}

any_cm() {
    local cm=(--mca pml cm --mca mtl rustmx) cases=(mpi_{modes,buffered,unexpected,truncation,collectives} own_{types,restarted})
    quietly job "${cm[@]}" -- mpi_modes
    for ompi in ompi5 ompi4; do quietly job "${cm[@]}" --mca mtl_rustmx_shortcut 0 -- "${cases[@]}"; done
}

any_accelerator_framework() {
    says 0 'staged through Open MPI.s accelerator' on self,shm --mca mtl_rustmx_gpu accelerator --mca mtl_rustmx_verbose 1 \
        -- mpi own_types
}

any_tcp() {
    quietly on self,tcp -- --path=staged --by=tcp_pipelined_bytes paths mpi own longest freed_send
}

any_card_staged() {
    use_card
    quietly on rc_mlx5 -- --path=staged --by=rc_mlx5_pipelined_bytes paths mpi own_cancelled longest
    quietly on self,ud_mlx5 "${direct[@]}" -- --path=staged --by=ud_mlx5_pipelined_bytes paths mpi_{modes,truncation}
}

# The software card takes only the stand-in's dmabufs.
stand_in_card_direct_by_dmabuf() {
    use_card
    quietly on rc_mlx5 "${direct[@]}" -- --path=direct --by=rc_mlx5_direct_bytes paths registrations mpi own pooled longest resets
    for transport in dc_mlx5 rc_verbs; do
        quietly on "self,$transport" "${direct[@]}" -- --path=direct "--by=${transport}_direct_bytes" paths mpi_{truncation,reused}
    done
    # It has no memory hooks, so the host's buffers would be paged on demand.
    says 0 'gpu_direct_bytes' rustmx check --gpu --max-size 2m --set gpu_direct=yes --set transports=dc_mlx5 --set stats=yes
}

stand_in_card_direct_by_peermem() {
    use_card ib,no-dmabuf
    CUDA_STAND_IN=peermem quietly on self,rc_mlx5 "${direct[@]}" -- --path=direct --by=rc_mlx5_direct_bytes paths mpi_reused
}

stand_in_card_that_cannot_reach_the_gpu_stages_and_says_why() {
    use_card
    CUDA_STAND_IN=no-dmabuf says 0 'GPU memory, which needs .* dmabuf .* nvidia_peermem' on self,rc_mlx5 "${direct[@]}" -- \
        --path=staged --by=rc_mlx5_pipelined_bytes paths mpi_truncation
}

any_windows_on_shm() {
    ranks=4
    quietly on self,shm -- --late=yes window
    ranks=2 ompi=ompi4
    quietly on self,shm -- window
}

any_windows_on_tcp() {
    quietly on self,tcp -- window
    quietly on self,tcp --mca mtl_rustmx_progress_thread yes -- window_atomics unattended_window
}

any_windows_on_the_card() {
    use_card
    quietly on self,rc_mlx5 "${direct[@]}" -- --card=yes window
}

stand_in_host_buffers_are_classified_once() {
    for ompi in ompi5 ompi4; do on self,shm -- classified_once; done
}

# The same build serves a node that has no driver, and a program that never starts the one that is there.
stand_in_host_programs_need_no_gpu() {
    program=ring
    for ompi in ompi5 ompi4; do
        LD_LIBRARY_PATH='' says 0 '^ring ok' on self,shm --
        says 0 '^ring ok' on self,shm --
    done
}

stand_in_staging_overlaps_and_is_bounded() {
    on self,shm "${staged[@]}" -- mpi_crowd staging_overlaps
    CUDA_STAND_IN=no-pinning says 0 'cannot pin memory for a GPU' on self,shm "${staged[@]}" -- mpi_modes
}

stand_in_mappings_are_kept_and_bounded() {
    on self,shm --mca mtl_rustmx_gpu_ipc_limit 8m -- mappings_are_kept mappings_expire
}

stand_in_refused_ipc_is_staged_in_silence() {
    for refusal in no-ipc-export no-ipc-open; do
        CUDA_STAND_IN=$refusal quietly on self,shm -- --path=staged --by=shm_pipelined_bytes paths mpi_{modes,reused,unexpected}
    done
}

stand_in_a_failed_copy_ends_the_job_with_its_cause() {
    CUDA_STAND_IN=faulted says fails 'cannot copy GPU memory: cuMemcpyAsync gave CUDA_ERROR_ILLEGAL_ADDRESS' on self,shm -- mpi_sizes
}

any_command() {
    says 0 'staging, ipc$' rustmx info
    says 0 'gpu_direct is off' rustmx info
    says 0 'ok +shm' rustmx check --gpu --max-size 1m
    says 0 '2 MiB' rustmx perf --gpu --sizes 8,2m --time 0.01
}

stand_in_command_says_what_is_missing() {
    CUDA_STAND_IN=no-device says 0 'cuInit gave CUDA_ERROR_NO_DEVICE' rustmx info
    CUDA_STAND_IN=no-device says 1 'gpu needs an NVIDIA GPU' rustmx perf --gpu
    says 2 'give auto, accelerator or no' rustmx info --set gpu=rocm
    says 0 'no RC or DC transport' rustmx info --set gpu_direct=yes
    use_card
    CUDA_STAND_IN=no-dmabuf says 0 'nvidia_peermem is not loaded' rustmx info --set gpu_direct=yes
    says 0 'staging, ipc, direct$' rustmx info --set gpu_direct=yes
}
