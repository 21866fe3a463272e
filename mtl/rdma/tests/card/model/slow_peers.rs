//! Peers that are slow, stopped or dead hold up nobody else.

use crate::job::{Job, kinds};
use crate::launch::{IB, control};
use rustmx_transport::{PeerId, Transport};

card_tests! {
    #[on(IB)]
    fn a_flush_of_one_peer_waits_for_its_frames_alone() {
        for kind in kinds() {
            let mut job = Job::new(kind, 4);
            job.exchange(40, |_| 8);
            job.ranks[3].rdma = None;
            control("pause");
            [1, 3].into_iter().for_each(|to| job.send(0, to, 8));
            let flushed = |job: &mut Job| [1, 2, 3].map(|peer| job.ranks[0].rdma().flush_peer(PeerId(peer)));
            assert_eq!(flushed(&mut job), [false, true, false]);
            control("resume");
            job.until(|job| flushed(job)[0]);
            assert_eq!(flushed(&mut job), [true, true, false]);
            job.ranks[0].rdma = None;
            job.until(|job| job.has_delivered(0, 1));
        }
    }
}
