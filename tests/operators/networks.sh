# shellcheck shell=bash disable=SC2154,SC2016
# TCP between two pretend hosts, east and west, on the networks that sites have.

# Runs on east before the job. The launcher keeps to the link `cable`, which is made last, and so is tried last.
plumbing='
    west() { nsenter --target "$WEST_PID" --net "$@"; }
    plug() {
        ip link set "$1" up && ip address add "$2" dev "$1" ${4-}
        west ip link set "$1" up && west ip address add "$3" dev "$1" ${4-}
    }
    wire() { ip link add name "$1" type veth peer name "$1" netns "$WEST_PID" && plug "$@"; }
    # Each host has the network, but nothing joins them.
    dead_end() {
        for host in env west; do
            $host ip link add name "$1" type veth peer name "$1-end" && $host ip link set "$1-end" up
        done
        plug "$@"
    }
    # As a firewall does: what either host sends there vanishes.
    drop() {
        ip neighbour replace "$3" lladdr 02:00:00:00:00:99 dev "$1"
        west ip neighbour replace "$2" lladdr 02:00:00:00:00:99 dev "$1"
    }
    ip link delete cable'
cable='wire cable 192.0.2.1/24 192.0.2.2/24'

# across NETWORKS ARGUMENT...  Runs a job on two ranks of each host, with no word of rustmx but its priority.
across() {
    use_component 2>/dev/null || true
    export OMPI_MCA_oob_tcp_if_include=cable PRTE_MCA_oob_tcp_if_include=cable
    # Open MPI 4.1 would open ports of its own.
    export OMPI_MCA_btl=self
    attempt isolated mpi-tests/two-hosts none none sh -ec "$plumbing; $1; exec \"\$@\"" sh "${MPIRUN:-mpirun}" --oversubscribe \
        --bind-to none --host east:2,west:2 "${unnamed[@]}" --mca mtl_rustmx_priority 100 "${with_stats[@]}" "${@:2}"
}

talked() { succeeded && says "talk ok" && says tcp_eager_messages; }

test_hosts_without_cards_need_no_flag_and_hear_no_warning() {
    across "$cable" "$(program talk)" plain
    talked && says shm_eager_messages
    never_says "over TCP"
}

test_the_same_docker_address_on_each_host_is_passed_over() {
    across "dead_end docker0 172.17.0.1/16 172.17.0.1/16; $cable" "$(program talk)" plain
    talked
}

test_a_network_that_leads_nowhere_is_passed_over() {
    across "dead_end fast 10.1.0.1/24 10.1.0.2/24; dead_end apart 10.2.0.1/24 10.3.0.2/24; $cable" "$(program talk)" plain
    talked
}

test_a_path_that_is_dropped_in_silence_is_passed_over() {
    across "wire fast 10.1.0.1/24 10.1.0.2/24; drop fast 10.1.0.1 10.1.0.2; $cable" "$(program talk)" plain
    talked
}

# Open MPI's launcher needs IPv4, so the ranks are kept from its link.
test_ipv6_alone_serves() {
    across "wire six fd00:1::1/64 fd00:1::2/64 nodad; $cable" --mca mtl_rustmx_interfaces ^cable "$(program talk)" ports
    talked && says "listens on [fd00:1::2]:" && never_says "listens on 192."
    across "wire six fe80::1/64 fe80::2/64 nodad; $cable" --mca mtl_rustmx_interfaces six "$(program talk)" ports
    talked && says "listens on [fe80::2]"
}

test_a_failure_names_every_address_within_seconds() {
    SECONDS=0
    across "wire fast 10.1.0.1/24 10.1.0.2/24; drop fast 10.1.0.1 10.1.0.2; dead_end apart 10.2.0.1/24 10.3.0.2/24; $cable" \
        --mca mtl_rustmx_interfaces "fast, 10.2.0.0/15" --mca mtl_rustmx_ports 50000-50001 "$(program talk)" plain
    failed
    [[ $output =~ tried\ 10.1.0.[12]:5000[01]\ \(no\ answer\ in\ 8\ s\),\ 10.[23].0.[12]:5000[01]\ \(network\ is\ unreachable\) ]] ||
        fail "both addresses, with their errors"
    [ $SECONDS -lt 30 ] || fail "an end within seconds"
}

test_open_mpis_own_choice_of_interfaces_is_followed() {
    across "wire fast 10.1.0.1/24 10.1.0.2/24; $cable" --mca btl_tcp_if_exclude lo,cable --mca mtl_rustmx_ports 50000-50001 \
        "$(program talk)" ports
    talked && says "listens on 10.1.0.2:50000" && says "listens on 10.1.0.2:50001" && says_times 4 "listens on"
    across "$cable" --mca mtl_rustmx_ports 50000 "$(program talk)" plain
    failed && says "every port from 50000 to 50000 is taken"
}

test_a_partition_ends_the_job_and_a_long_computation_does_not() {
    local settings=(--mca mtl_rustmx_interfaces fast --mca mtl_rustmx_peer_timeout 2)
    across "wire fast 10.1.0.1/24 10.1.0.2/24; $cable" "${settings[@]}" "$(program talk)" "then" "sleep 5"
    talked
    across "wire fast 10.1.0.1/24 10.1.0.2/24; $cable" "${settings[@]}" --mca mtl_rustmx_hang_report 1 \
        "$(program talk)" "then" "ip neighbour replace 10.1.0.1 lladdr 02:00:00:00:00:99 dev fast"
    failed && says "has failed: tcp to 10.1.0." && says "does not answer for 2 s"
    says "delayed connections" && says "has had no answer for"
}

test_a_job_on_one_host_opens_no_port_until_it_spawns_on_another() {
    across "$cable" -np 2 "$(program talk)" ports
    succeeded && says "talk ok" && never_says "listens on"
    across "$cable" -np 2 "$(program talk)" spawn
    talked
}

test_sixty_four_ranks_all_talk_over_loopback() {
    use_component
    job "${named[@]}" --mca mtl_rustmx_transports self,tcp "${with_stats[@]}" --mca btl self -np 64 "$(program talk)" ports
    talked && says_times 64 "listens on" && says_times 64 "listens on 127.0.0.1:"
    [ "$(grep -cE 'tcp_connections +63$' <<<"$output")" = 64 ] || fail "one connection for each pair"
}

test_a_rank_without_descriptors_says_what_to_raise() {
    use_component
    for starved in 0 1; do
        job "${named[@]}" --mca mtl_rustmx_transports self,tcp -np 2 "$(program talk)" no-descriptors $starved
        failed && says "too many open files" && says "ulimit -Hn"
    done
}
