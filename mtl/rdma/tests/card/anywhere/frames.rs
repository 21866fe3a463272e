//! Frames on each transport.

use crate::job::{Job, kinds};
use crate::launch::{IB, ROCE};
use rustmx_rdma::{Kind, Settings, ports};

/// Every length around the limits of completions, inline sends and blocks, and then a spread of longer ones.
pub fn every_length(number: usize) -> usize {
    if number < 300 { number + 1 } else { 1 + number * 613 % 9000 }
}

card_tests! {
    #[on(IB, ROCE, "--device ib,grh,mtu=256")]
    fn all_ranks_connect_at_once_and_exchange_every_length() {
        for kind in kinds() {
            Job::new(kind, 3).exchange(400, every_length);
        }
    }

    #[on(IB, ROCE)]
    fn the_two_drivers_of_a_service_talk_to_each_other() {
        let kinds = kinds();
        for verbs in [Kind::RcVerbs, Kind::UdVerbs] {
            let first = *kinds.iter().find(|kind| kind.service() == verbs.service()).unwrap();
            Job::of(&[(first, 0), (verbs, 0)]).exchange(400, every_length);
        }
    }

    #[on("--device roce --device roce")]
    fn the_first_and_the_last_port_talk_to_each_other() {
        let last = ports(&Settings::default()).unwrap().len() - 1;
        for kind in kinds() {
            Job::of(&[(kind, 0), (kind, last)]).exchange(100, |number| every_length(number * 7));
        }
    }

    // More than 65,536 frames wrap every 16-bit index. Mixed lengths make requests straddle each ring's end.
    #[on("--device ib --lag-rate 0.001")]
    fn a_long_stream_wraps_every_ring() {
        for kind in kinds() {
            let mut job = Job::new(kind, 2);
            for number in 0..67_000 {
                job.send(0, 1, 1 + number * 7 % 250);
            }
            job.settle();
        }
    }

    #[on(IB)]
    fn a_frame_arrives_with_no_further_call_from_either_side_to_connect() {
        for kind in kinds() {
            let mut job = Job::new(kind, 2);
            job.ranks[1].computing = true;
            (0..20).for_each(|_| job.send(0, 1, 900));
            (job.ranks[0].computing, job.ranks[1].computing) = (true, false);
            job.until(|job| job.has_delivered(0, 1));
        }
    }

    #[on(IB, ROCE)]
    fn closing_with_traffic_in_flight_needs_no_help_and_leaves_the_port_usable() {
        for kind in kinds() {
            for round in 0..3 {
                let mut job = Job::new(kind, 3);
                job.exchange(round * 10, every_length);
                for pair in 0..9 {
                    (0..200).for_each(|_| _ = job.try_send(pair / 3, pair % 3, [8, 5000][pair % 2]));
                }
                job.ranks[round].rdma = None;
                job.poll();
            }
        }
    }
}
