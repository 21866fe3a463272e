//! Finding ports, and explaining why one cannot serve.

use crate::job::{Job, name, port};
use crate::launch::{ROCE, card_counter};
use rustmx_rdma::{Kind, LinkLayer, Listing, PortState, Rdma, Reach, Settings, ports};
use rustmx_transport::{PeerId, Transport};

fn open(kind: Kind, index: usize) -> Rdma {
    Rdma::open(kind, &port(index), name(index), &Settings::default()).unwrap()
}

fn refusal(kind: Kind, settings: Settings) -> String {
    Rdma::open(kind, &port(0), name(0), &settings).err().unwrap().to_string()
}

card_tests! {
    #[on("--device ib --device roce,no-dc --device ib,down")]
    fn every_port_is_listed_and_says_what_it_lacks() {
        let ports = ports(&Settings::default()).unwrap();
        let seen = ports.iter().map(|port| (port.name(), port.link_layer(), port.state(), port.mtu()));
        assert_eq!(seen.collect::<Vec<_>>(), [
            ("mlx5_0:1", LinkLayer::InfiniBand, PortState::Active, 4096),
            ("mlx5_1:1", LinkLayer::Ethernet, PortState::Active, 1024),
            ("mlx5_2:1", LinkLayer::InfiniBand, PortState::Down, 4096),
        ]);
        assert_eq!(ports[0].rate_mbps(), Some(100_000));
        let no_dc = ports[1].supports(Kind::DcMlx5).unwrap_err().to_string();
        assert!(no_dc.starts_with("mlx5_1:1: ") && no_dc.ends_with("use rc_mlx5 or ud_mlx5"), "{no_dc}");
        assert_eq!(ports[1].supports(Kind::RcMlx5), Ok(()));
        assert!(ports[2].supports(Kind::UdVerbs).unwrap_err().to_string().contains("down; check its cable"));
    }

    #[on("--device ib env HCA_MODEL_DEVICES=none")]
    fn no_device_is_explained() {
        assert!(ports(&Settings::default()).unwrap_err().to_string().contains("no RDMA device"));
    }

    #[on("--device ib --device ib --device ib,fabric=1 --device roce --device roce --device roce,fabric=1")]
    fn a_port_that_is_out_of_reach_is_refused_with_the_reason() {
        for kind in Kind::ALL {
            let mut ends: Vec<_> = (0..6).map(|index| open(kind, index)).collect();
            let addresses: Vec<_> = ends.iter().map(Rdma::address).collect();
            let mut connect =
                |to: usize| ends[0].connect(PeerId(to as u32), name(to), &addresses[to]).map_err(|why| why.0);
            assert_eq!(connect(1).unwrap().transport, kind.name());
            assert!(connect(2).unwrap_err().starts_with("mlx5_0:1: it is on another InfiniBand subnet"));
            assert_eq!(connect(3).unwrap_err(), "mlx5_0:1: it is on RoCE v2, and this port on InfiniBand");
            let listing = |index: usize| Listing::new(&ends[index], &port(index));
            let reaches = [0, 4, 5].map(|other| listing(3).reach(&listing(other)).ok());
            assert_eq!(reaches, [None, Some(Reach::Direct), Some(Reach::Routed)]);
        }
    }

    #[on("--device ib --device ib,mtu=512", "--device ib,grh --device ib")]
    fn unlike_ports_agree_on_a_path() {
        for kind in Kind::ALL.into_iter().filter(|&kind| kind != Kind::DcMlx5 || port(0).mtu() == port(1).mtu()) {
            Job::of(&[(kind, 0), (kind, 1)]).exchange(20, |number| 1 + number * 450);
        }
    }

    #[on(ROCE)]
    fn every_gid_works_and_a_wrong_one_lists_them() {
        for (kind, index) in Kind::ALL.into_iter().flat_map(|kind| (0..4).map(move |index| (kind, index))) {
            let (service_level, traffic_class, partition_key) = (Some(3), Some(96), Some(0x7fff));
            let gid_index = Some(index);
            let settings = Settings { gid_index, service_level, traffic_class, partition_key, ..Settings::default() };
            Job::with(&[(kind, 0); 2], &settings).exchange(2, |_| 500);
        }
        let error = refusal(Kind::RcMlx5, Settings { gid_index: Some(9), ..Settings::default() });
        assert!(error.starts_with("mlx5_0:1: it has no GID index 9; the choices are 0 (RoCE v1, fe80:"), "{error}");
        assert!(error.contains("3 (RoCE v2, "), "{error}");
    }

    #[on("--device ib --memlock 64k")]
    fn too_little_locked_memory_names_the_limit_and_leaves_nothing() {
        for kind in Kind::ALL {
            assert!(refusal(kind, Settings::default()).ends_with("raise `ulimit -l`"));
            assert_eq!(["qps", "registered_bytes"].map(card_counter), [0; 2]);
        }
    }
}
