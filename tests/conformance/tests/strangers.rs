//! Peers on shm that are killed at the worst moment, or are of another release.

use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustmx_conformance::{ANY_SOURCE, Job, Medium, Names, open_transports};
use rustmx_engine::{Engine, Envelope, Mode, Options, Outcome};
use rustmx_fabric::address::WIRE_VERSION;
use rustmx_fabric::{Place, Transports};
use rustmx_settings::Settings;
use rustmx_transport::{PeerId, PeerName, Transport};

struct Node;

impl Medium for Node {
    type Transport = Transports;

    fn open(ranks: usize) -> Vec<Transports> {
        open_transports("shm", ranks)
    }
}

const VICTIM: &str = "RUSTMX_TEST_VICTIM";

/// Reads an address, and is killed with half a frame in that rank's inbox.
#[allow(unsafe_code)]
fn die_mid_frame() {
    let mut address = Vec::new();
    io::stdin().read_to_end(&mut address).unwrap();
    let mut settings = Settings::default();
    settings.set("transports", "shm").unwrap();
    let mut router = Transports::open(&settings.fabric, &Place::new(PeerName(2), "here", 3)).unwrap();
    router.connect(PeerId(0), PeerName(0), &address).unwrap();
    let _ = router.send_with(PeerId(0), 2000, |frame| {
        frame[..1000].fill(0xee);
        // SAFETY: it has no preconditions.
        unsafe { libc::raise(libc::SIGKILL) as usize }
    });
}

#[test]
fn a_sender_killed_while_it_fills_a_frame_does_not_block_the_inbox() {
    if std::env::var_os(VICTIM).is_some() {
        return die_mid_frame();
    }
    let mut job = Job::<Node>::new(2);
    job.send(1, 0, 0, b"before");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg("a_sender_killed").env(VICTIM, "1").stdin(Stdio::piped()).stdout(Stdio::null());
    let mut victim = command.spawn().unwrap();
    victim.stdin.take().unwrap().write_all(&job.engine(0).address()).unwrap();
    assert_eq!(victim.wait().unwrap().signal(), Some(libc::SIGKILL));

    // A receiver that waits for nobody in particular looks for abandoned frames only now and then.
    (0..200_000).for_each(|_| _ = job.engine(0).progress());
    // Long enough to go round the inbox, over the place that was abandoned.
    let after = vec![3; 60_000];
    for message in [&b"before"[..]].into_iter().chain([&after[..]; 20]) {
        let receive = job.receive(0, ANY_SOURCE, 0, after.len());
        job.expect(receive, 1, 0, message);
        job.send(1, 0, 0, &after);
    }
}

#[test]
fn a_peer_of_another_wire_version_fails_alone() {
    let mut ends = open_transports("shm", 3);
    let mut addresses: Vec<_> = ends.iter().map(Transport::address).collect();
    addresses[1][0] = WIRE_VERSION + 1;
    let mut engine = Engine::new(ends.remove(0), Box::new(Names(addresses.into())), Options::default());
    let mut send_to = |rank| {
        let peer = engine.peer(PeerName(rank));
        engine.send(
            peer,
            Envelope { context: 0, source: 0, tag: 0 },
            Mode::Standard,
            rustmx_conformance::TestBuffer::blank(0, 8, true),
        );
        engine.progress();
        engine.next_completion().unwrap().outcome
    };
    let (Outcome::Failed(peer), Outcome::Sent) = (send_to(1), send_to(2)) else { panic!("only rank 1 should fail") };
    let expected = format!("rank 1 is unreachable: it speaks wire version {} and we speak", WIRE_VERSION + 1);
    let sentence = engine.peers().failure(peer).unwrap();
    assert!(sentence.starts_with(&expected) && sentence.contains("install one release"), "{sentence}");
}

#[test]
fn the_address_of_another_process_is_refused() {
    let [mut ours, second, _third] = Node::open(3).try_into().ok().unwrap();
    let refusal = ours.connect(PeerId(0), PeerName(2), &second.address()).unwrap_err();
    assert_eq!(refusal.0, "the address is that of another process");
    assert!(ours.connect(PeerId(0), PeerName(1), &second.address()).is_ok());
}
