//! Compact address vectors, on-demand paging and dmabufs.

use crate::job::{Job, atomic, kinds_with_reads, name, port};
use crate::launch::{IB, card_counter};
use crate::memory::{Mapping, trust_hooks};
use rustmx_rdma::{Feature, Kind, Rdma, Registration, Settings};
use rustmx_transport::{Access, AtomicOperation, PeerId, Reads, Transport};
use rustmx_verbs_sys::abi::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ};
use rustmx_verbs_sys::{Context, Device, Library, MemoryRegion};
use std::os::fd::{AsFd, FromRawFd};

const LEN: usize = 256 << 10;

fn with(registration: Registration) -> Settings {
    Settings { registration, ..Settings::default() }
}

fn paged_transfers(job: &Job) -> [u64; 2] {
    [0, 1].map(|rank| job.ranks[rank].counter("on_demand_transfers"))
}

card_tests! {
    #[on("--device ib --device ib,no-compact --device ib,grh --device roce")]
    fn address_vectors_are_compact_where_the_card_and_the_path_allow() {
        for (kind, header) in [(Kind::DcMlx5, 12), (Kind::UdMlx5, 20)] {
            for (from, to, limit) in [(0, 0, 220), (0, 1, 220), (1, 0, 188), (0, 2, 188), (2, 0, 188), (3, 3, 188)] {
                let mut job = Job::of(&[(kind, from), (kind, to)]);
                let compact = format!("mlx5_{from}.compact_avs");
                let before = card_counter(&compact);
                job.exchange(3, |_| 100);
                // These are the frames for which `send` asks no more room than it fills.
                for (len, is_inline) in [(limit - header, true), (limit - header + 1, false)] {
                    let inline = card_counter("inline_bytes");
                    job.send(0, 1, len);
                    job.settle();
                    assert_eq!(card_counter("inline_bytes") - inline >= limit as u64, is_inline, "{kind:?} {from} {to}");
                }
                // Rank 0 has also sent to itself.
                assert_eq!(card_counter(&compact) > before, from == 0, "{kind:?} {from} {to}");
            }
        }
    }

    #[on("--device ib,odp --memlock 24m")]
    fn auto_pages_only_what_cannot_be_pinned() {
        trust_hooks();
        let (source, target) = (Mapping::new(32 << 20, 1), Mapping::new(32 << 20, 2));
        for kind in kinds_with_reads() {
            let mut job = Job::new(kind, 2);
            job.transfer(source.region().part(0, LEN), target.region().part(0, LEN));
            assert_eq!(paged_transfers(&job), [0, 0]);
            job.transfer(source.region(), target.region());
            assert!(*target == *source && paged_transfers(&job) == [1, 1]);
        }
        assert_eq!(["page_faults", "whole_space_keys"].map(card_counter), [0, 0]);
        let mut job = Job::with(&[(Kind::RcMlx5, 0); 2], &with(Registration::Pinned));
        assert!(job.expose(0, 1, source.region()).is_none());
    }

    #[on("--device ib,odp", "--device roce,odp")]
    fn without_hooks_a_paged_region_is_reused_and_follows_new_pages() {
        for kind in kinds_with_reads() {
            let (mut source, mut target) = (Mapping::new(LEN, 1), Mapping::new(LEN, 2));
            let (mut job, before) = (Job::new(kind, 2), card_counter("on_demand_registrations"));
            assert_eq!(job.lane(0, 1).reads, Reads::From(32 << 10));
            for seed in 3..6 {
                job.transfer(source.region().part(seed, LEN - seed), target.region().part(seed, LEN - seed));
                assert!(target[seed..] == source[seed..]);
                source.replace(seed as u64);
                target.replace(0);
            }
            assert_eq!((card_counter("on_demand_registrations") - before, paged_transfers(&job)), (2, [3, 3]));
        }
    }

    #[on("--device ib,odp")]
    fn paged_regions_are_dropped_when_revoked_or_long_idle() {
        let memory = Mapping::new(100 * 4096, 1);
        let mut job = Job::new(Kind::RcMlx5, 2);
        let mut key_of = |page: usize, revoke: bool| {
            let (exposure, key) = job.expose(0, 1, memory.region().part(page * 4096, 1)).unwrap();
            let remote = job.ranks[0].rdma().remote_memory().unwrap();
            if revoke { remote.revoke(PeerId(1), exposure) } else { remote.withdraw(PeerId(1), exposure) }
            key
        };
        let keys: Vec<_> = (0..100).map(|page| key_of(page, page == 98)).collect();
        assert_eq!([99, 40, 98, 0].map(|page| key_of(page, false) == keys[page]), [true, true, false, false]);
    }

    #[on("--device ib,odp --memlock 24m")]
    fn on_demand_pins_no_buffer_or_window() {
        trust_hooks();
        for kind in kinds_with_reads() {
            let (window, local) = (Mapping::new(LEN, 1), Mapping::new(LEN, 2));
            let mut job = Job::with(&[(kind, 0); 2], &with(Registration::OnDemand));
            let pinned = card_counter("registered_bytes");
            let (_, key) = job.open_window(0, window.region()).unwrap();
            job.access(&key, 0, Access::Write(local.region()));
            job.access(&key, 0, atomic(AtomicOperation::Add, 0, local.region().part(0, 8)));
            assert!(*window == *local && card_counter("registered_bytes") == pinned && paged_transfers(&job) == [0, 1]);
        }
    }

    #[on("--device ib,no-tm,no-masked --device roce,odp")]
    fn a_feature_that_is_asked_for_and_lacking_is_named_with_its_card() {
        use Feature::*;
        assert_eq!([0, 1].map(|index| port(index).features()), [vec![Atomics, CompactAvs], vec![Atomics, MaskedAtomics, Paging]]);
        let tags = Settings { tag_offload: true, ..Settings::default() };
        for (index, settings, words) in [
            (0, &with(Registration::OnDemand), "mlx5_0:1: it has no on-demand paging, since the card"),
            (0, &tags, "mlx5_0:1: it has no tag matching, since the card"),
            (1, &tags, "mlx5_1:1: it has no tag matching, since that needs an InfiniBand port"),
        ] {
            let error = Rdma::open(Kind::RcMlx5, &port(index), name(0), settings).err().unwrap();
            assert!(error.to_string().starts_with(words) && port(index).offers(settings) == Err(error), "{words}");
        }
    }

    #[on(IB)]
    fn a_dmabuf_is_registered_under_the_addresses_that_it_is_given() {
        #[allow(unsafe_code)]
        // SAFETY: the descriptor is new, and so ours.
        let file = unsafe { std::fs::File::from_raw_fd(libc::memfd_create(c"device".as_ptr(), 0)) };
        file.set_len(LEN as u64).unwrap();
        let context = Context::open(&Device::all(Library::load(None).unwrap()).unwrap()[0]).unwrap();
        let (addresses, access) = (1 << 40..(1 << 40) + LEN - 4096, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ);
        let region = MemoryRegion::register_dmabuf(&context, file.as_fd(), 4096, addresses.clone(), access).unwrap();
        assert!(region.remote_key != 0 && ["dmabuf_registrations", "registered_bytes"].map(card_counter) == [1, 0]);
        let refused = MemoryRegion::register_dmabuf(&context, std::fs::File::open("/dev/null").unwrap().as_fd(), 0, addresses, access);
        assert_eq!(refused.err().unwrap().raw_os_error(), Some(libc::EINVAL));
    }
}
