//! One MPI rule, one test, every transport.

pub mod cancel;
pub mod flow;
pub mod order;
pub mod payload;

/// A length in each protocol of every transport.
const CLASSES: [usize; 7] = [0, 8, 200, 3000, 20_000, 70_000, 1_100_000];

/// Makes a module of tests that run every rule on `$medium`.
#[macro_export]
macro_rules! every_rule {
    ($module:ident: $medium:ty) => {
        $crate::every_rule! { $module, $medium,
            order {
                wildcard_posted_first_wins exact_posted_first_wins messages_of_all_sizes_keep_their_order
                any_tag_skips_negative_tags tags_have_all_32_bits contexts_do_not_mix deep_queues_keep_their_order
                a_reused_context_starts_empty a_probe_leaves_the_message a_claim_hides_the_message
            }
            payload {
                every_size_arrives_whole truncation_keeps_what_fits_and_the_lane
                a_synchronous_send_waits_for_its_receive
            }
            cancel {
                a_cancelled_receive_takes_nothing a_matched_receive_is_not_cancelled an_unmatched_send_is_cancelled
                a_claimed_send_is_not_cancelled a_send_to_a_closed_context_is_cancelled
                a_race_of_cancel_and_match_has_one_winner
            }
            flow {
                the_last_of_a_flood_is_received_first senders_hold_payloads_past_the_budget
                a_completed_send_needs_no_more_help many_senders_each_keep_their_order
                long_messages_arrive_whole_past_the_caches
            }
        }
    };
    ($module:ident, $medium:ty, $($group:ident { $($rule:ident)* })*) => {
        mod $module {
            use super::*;
            $($(
                #[test]
                fn $rule() {
                    $crate::rules::$group::$rule::<$medium>();
                }
            )*)*
        }
    };
}
