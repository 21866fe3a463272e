//! Each case in `programs` that breaks a rule must stop the run and name its rule. With the rule allowed, the case goes on
//! to check the card's answer.

mod support;

use std::collections::BTreeSet;

use support::{RIG, VIOLATION, run};

fn check(rule: &str, case: &str, options: &str) {
    let options = format!("--step manual {options}");
    let stopped = run(&options, &[&RIG, case]);
    assert_eq!(stopped.status, Some(VIOLATION), "{}", stopped.stderr);
    assert!(stopped.stderr.starts_with(&format!("hca-model: violation [{rule}] mlx5_")), "{}", stopped.stderr);
    let allowed = run(&format!("{options} --allow {rule}"), &[&RIG, case]).passed();
    assert!(allowed.counter("violations") > 0);
}

macro_rules! cases {
    ($($rule:literal: $($case:ident $(($options:expr))?),+;)*) => {
        const RULES: &[&str] = &[$($rule),*];
        $($(#[test]
        fn $case() {
            check($rule, stringify!($case), &["" $(, $options)?].concat());
        })+)*
    };
}

const ROCE: &str = "--device roce";
const HELD: &str = "--lag 1h --lag-rate 1";

cases! {
    "transition": skipped_state, dct_to_error;
    "attribute-mask": missing_attribute, access_flags_on_dci;
    "attribute-value": unknown_port;
    "teardown": cq_before_qp, srq_before_dct, domain_before_region;
    "leak": close_with_objects;
    "lkey": unknown_lkey, receive_with_unknown_lkey;
    "rkey": unknown_rkey;
    "bounds": write_past_region, send_past_region;
    "access": write_to_read_only, remote_write_alone, qp_forbids_write, atomic_without_right;
    "protection-domain": rkey_of_other_domain;
    "stale-registration": remapped_buffer, discarded_buffer;
    "send-state": send_in_init;
    "sq-overrun": never_signaled;
    "rq-overrun": too_many_receives;
    "srq-overrun": srq_tail_posted;
    "cq-overrun": unread_completions;
    "srq-link": link_out_of_srq, link_to_posted_slot;
    "malformed": wrong_index, wrong_qpn, size_of_zero, size_past_record, unknown_opcode, unknown_flag,
        no_remote_address, write_on_ud, inline_past_size, inline_read,
        masked_on_plain_card("--device no-masked"), compact_on_plain_card("--device no-compact");
    "zero-length": empty_pointer, empty_receive_pointer;
    "never-rung": unrung_at_destroy, unrung_for_long;
    "doorbell": doorbell_before_record, other_register;
    "blueflame": wrong_blueflame_copy, blueflame_without_buffer("--device no-bf");
    "changed-in-flight": buffer_reused_early(HELD), slot_reused_early(HELD);
    "mtu": path_above_port_mtu("--device mtu=1k"), unequal_path_mtus, datagram_above_mtu,
        datagram_above_peer_mtu("--device ib --device mtu=512");
    "message-size": message_above_limit("--device max-msg=64k");
    "receive-length": short_receive, no_room_for_grh, eager_past_its_entry;
    "read-depth": no_reads_allowed, no_reads_served, fewer_reads_served;
    "grh": path_without_grh(ROCE), compact_address(ROCE);
    "address": swapped_lid, truncated_qpn, dci_as_target, missing_mac(ROCE), missing_udp_port(ROCE);
    "psn": unequal_psns;
    "dc-key": wrong_dc_key;
    "qkey": wrong_qkey;
    "alignment": misaligned_atomic, dmabuf_offset_unlike_address;
    "paging": unmapped_on_demand("--device odp");
    "tag-header": no_tag_operation;
    "tag-list": list_operation_without_list;
    "tag-count": count_ahead_of_card;
}

#[test]
fn every_rule_has_a_case_and_a_line_in_the_manual() {
    let complaint = run("--allow ?", &["true"]).stderr;
    let listed = complaint.split_once("possible values: ").unwrap().1.split_once(']').unwrap().0;
    assert_eq!(listed.split(", ").collect::<BTreeSet<_>>(), RULES.iter().copied().collect());
    for rule in RULES {
        assert!(include_str!("../../../docs/contributing/hca-model.md").contains(&format!("`{rule}`")), "{rule}");
    }
}

#[test]
fn a_violation_names_the_queue_and_the_request() {
    let text = run("", &[&RIG, "send_past_region"]).stderr;
    assert!(text.contains("RC QP 0x10200, work request 0 (SEND, bytes 0000000a01020002"), "{text}");
}

#[test]
fn a_violation_stops_a_command_that_swallows_it() {
    let outcome = run("", &["sh", "-c", r#""$0" skipped_state; sleep 200; echo survived"#, &RIG]);
    assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(VIOLATION), ""));
}

#[test]
fn allowing_one_rule_leaves_the_others() {
    assert_eq!(run("--allow leak,rkey", &[&RIG, "skipped_state"]).status, Some(VIOLATION));
}
