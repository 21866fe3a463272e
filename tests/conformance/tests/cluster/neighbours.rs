//! Ranks of one node that also has a card.

use rustmx_fabric::{Place, Transports};
use rustmx_settings::Settings;
use rustmx_transport::{PeerId, PeerName, Transport};

model_tests! {
    #[on("--device ib")]
    fn a_neighbour_that_has_ended_is_not_sought_on_the_network() {
        let place = |name| Place { spans_nodes: true, ..Place::new(PeerName(name), "here", 2) };
        let [mut survivor, neighbour] = [0, 1].map(|name| Transports::open(&Settings::default().fabric, &place(name)).unwrap());
        let address = neighbour.address();
        drop(neighbour);
        let why = survivor.connect(PeerId(1), PeerName(1), &address).unwrap_err();
        assert!(why.0.ends_with("shm: it has ended"), "{why}");
    }
}
