# shellcheck shell=bash disable=SC2154
# What tag matching and on-demand paging are for, on the software card.

# offloading 'MODEL OPTIONS' 'MPIRUN OPTIONS' PROGRAM ARGUMENT...
offloading() {
    [ -d ~/.openmpi ] || use_component
    # shellcheck disable=SC2086
    attempt isolated tests/hca-model/run $1 "${MPIRUN:-mpirun}" --oversubscribe --bind-to none --mca btl self \
        "${named[@]}" "${with_stats[@]}" --mca mtl_rustmx_transports self,rc_mlx5 $2 \
        -np 2 "$(program "$3" -O1)" "${@:4}"
}

test_a_long_message_arrives_while_its_receiver_makes_no_call() {
    offloading "--lag-rate 0" "--mca mtl_rustmx_tag_offload 1" offloads overlap ~/sent
    succeeded && says "offloads ok" && says offloaded_rendezvous
}

test_a_gigabyte_goes_without_a_copy_under_a_low_limit() {
    offloading "--device odp --memlock 8m" "" offloads gigabyte
    succeeded && says "offloads ok" && says_times 2 on_demand_transfers
    grep -qE "bytes_read +1073741824$" <<<"$output" || fail "all of it to be read"
    never_says pipelined && never_says copied
}

test_a_feature_that_the_card_lacks_is_an_error() {
    offloading "--device no-tm" "--mca mtl_rustmx_tag_offload 1" offloads overlap ~/sent
    failed && says "mlx5_0:1: it has no tag matching"
    offloading "" "--mca mtl_rustmx_registration on_demand" offloads overlap ~/sent
    failed && says "mlx5_0:1: it has no on-demand paging"
}

test_windows_agree_with_a_model_on_two_rails_with_each_feature() {
    for setting in "tag_offload 1" "registration on_demand"; do
        offloading "--device odp --device odp --fault late-write=0.02 --fault overtake=0.2" \
            "--mca mtl_rustmx_$setting" epochs 9 6 created allocated dynamic hinted
        succeeded && says " ok" && says window_card_accesses && says card_atomics
    done
}
