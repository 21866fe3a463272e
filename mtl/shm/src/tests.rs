//! Whole transports, through each of the two ways in. They run one at a time, since a fork copies every test's memory.
#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{ForkResult, Pid, Uid, fork, pause, setuid};
use rustmx_transport::Polling;
use serial_test::serial;

use super::*;
use crate::mailbox::RINGS;
use crate::socket::{Request, Server};

const OWNER: PeerId = PeerId(99);

#[derive(Debug, PartialEq)]
enum Heard {
    Frame(u32, u8),
    Failure(u32),
}

#[derive(Default)]
struct Ear(Vec<Heard>);

impl Sink for Ear {
    fn identify(&mut self, name: PeerName) -> PeerId {
        PeerId(name.0 as u32)
    }

    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        self.0.push(Heard::Frame(from.0, frame[0]));
        Polling::Continue
    }

    fn read_finished(&mut self, _: ReadToken, _: Result<(), ReadFailed>) {
        unreachable!("nothing is read");
    }

    fn peer_failed(&mut self, peer: PeerId, cause: String) {
        assert!(cause.contains("has ended"), "{cause}");
        self.0.push(Heard::Failure(peer.0));
    }
}

#[derive(Clone, Copy)]
enum Way {
    Segment,
    Socket,
}

const WAYS: [Way; 2] = [Way::Segment, Way::Socket];

impl Way {
    fn address(self, of: &Shm, seen_by: &Shm) -> Vec<u8> {
        match self {
            Self::Segment => of.address(),
            Self::Socket => of.access.foreign_address(&seen_by.access),
        }
    }

    fn connect(self, from: &mut Shm, peer: PeerId, to: &Shm) {
        from.connect(peer, PeerName(peer.0.into()), &self.address(to, from)).unwrap();
    }

    fn sender(self, name: u32, owner: &Shm) -> Shm {
        let mut sender = open(name);
        self.connect(&mut sender, OWNER, owner);
        sender
    }

    /// As many as there are rings, each with one.
    fn tenants(self, owner: &mut Shm) -> Vec<Shm> {
        let tenant = |name| {
            let mut sender = self.sender(name, owner);
            (0..17).for_each(|byte| send(&mut sender, byte).unwrap());
            assert!(sender.has_ring(OWNER));
            sender
        };
        (0..RINGS as u32).map(tenant).collect()
    }
}

fn open(name: u32) -> Shm {
    Shm::open(PeerName(name.into()), "here").unwrap()
}

fn send(sender: &mut Shm, byte: u8) -> Result<(), SendError> {
    sender.send_with(OWNER, 1, |frame| {
        frame[0] = byte;
        1
    })
}

fn poll(owner: &mut Shm) -> Vec<Heard> {
    let mut ear = Ear::default();
    owner.poll(&mut ear);
    ear.0
}

/// Its lifelines go, and it writes no marker.
fn die(mut sender: Shm) {
    std::mem::forget(std::mem::take(&mut sender.links));
}

/// A process that lives until this is dropped.
struct Child(Pid);

impl Child {
    fn start(work: impl FnOnce()) -> Self {
        // SAFETY: the test harness's other threads are waiting, and hold no lock.
        match unsafe { fork() }.unwrap() {
            ForkResult::Parent { child } => Self(child),
            ForkResult::Child => {
                if catch_unwind(AssertUnwindSafe(work)).is_err() {
                    std::process::abort();
                }
                loop {
                    pause();
                }
            }
        }
    }

    /// Also gives what `work` returned, once it has.
    fn report(work: impl FnOnce() -> Vec<u8>) -> (Self, Vec<u8>) {
        let (mut reader, mut writer) = io::pipe().unwrap();
        let child = Self::start(move || writer.write_all(&work()).unwrap());
        let mut report = Vec::new();
        reader.read_to_end(&mut report).unwrap();
        (child, report)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        kill(self.0, Signal::SIGKILL).unwrap();
        waitpid(self.0, None).unwrap();
    }
}

#[test]
#[serial]
fn one_poll_hears_any_quiet_ring() {
    for way in WAYS {
        let mut owner = open(OWNER.0);
        for (name, sender) in (0..).zip(&mut way.tenants(&mut owner)) {
            (0..3 * REVIEW_POLLS + name).for_each(|_| _ = poll(&mut owner));
            send(sender, 77).unwrap();
            sender.send_with(OWNER, 100, |frame| frame.iter_mut().map(|byte| *byte = 78).count()).unwrap();
            assert_eq!(poll(&mut owner), [Heard::Frame(name, 77), Heard::Frame(name, 78)]);
        }
    }
}

/// Waits for one sender's frame, and keeps those that come before their turn.
#[derive(Default)]
struct InTurn {
    awaited: Option<u32>,
    early: Vec<u32>,
}

impl Sink for InTurn {
    fn identify(&mut self, name: PeerName) -> PeerId {
        PeerId(name.0 as u32)
    }

    fn frame(&mut self, from: PeerId, _: &[u8]) -> Polling {
        if self.awaited.take_if(|awaited| *awaited == from.0).is_some() {
            return Polling::Stop;
        }
        self.early.push(from.0);
        Polling::Continue
    }

    fn read_finished(&mut self, _: ReadToken, _: Result<(), ReadFailed>) {}
    fn peer_failed(&mut self, _: PeerId, _: String) {}
}

#[test]
#[serial]
fn polls_fall_into_step_with_a_program_that_receives_from_its_neighbours_in_turn() {
    let mut owner = open(OWNER.0);
    let mut tenants = Way::Segment.tenants(&mut owner);
    while !poll(&mut owner).is_empty() {}
    for first in [5, 20, 0, 27] {
        let mut round = || {
            let mut sink = InTurn::default();
            tenants.iter_mut().for_each(|tenant| send(tenant, 0).unwrap());
            for name in (first..RINGS as u32).chain(0..first) {
                sink.awaited = Some(name).filter(|name| !sink.early.contains(name));
                while sink.awaited.is_some() {
                    owner.poll(&mut sink);
                }
            }
            sink.early.len()
        };
        assert!(round() > 0 && round() == 0, "from {first}");
    }
}

#[test]
#[serial]
fn senders_that_die_in_mid_frame_cost_the_next_one_poll() {
    for way in WAYS {
        let mut owner = open(OWNER.0);
        let mut healthy = way.sender(0, &owner);
        for round in 0..3 {
            // More than the data area holds.
            for name in 1..10 {
                let mut sender = way.sender(name, &owner);
                let write = || sender.send_with(OWNER, mailbox::FRAME_LIMIT, |_| resume_unwind(Box::new(())));
                _ = catch_unwind(AssertUnwindSafe(write));
                die(sender);
            }
            assert_eq!(poll(&mut owner), []);
            healthy
                .send_with(OWNER, mailbox::FRAME_LIMIT, |frame| frame.iter_mut().map(|b| *b = round).count())
                .unwrap();
            assert_eq!(poll(&mut owner), [Heard::Frame(0, round)]);
        }
    }
}

#[test]
#[serial]
fn the_last_sender_can_fill_the_pool_that_idle_and_dead_ones_leave() {
    let mut owner = open(OWNER.0);
    let mut tenants = Way::Segment.tenants(&mut owner);
    let send_long = |sender: &mut Shm| sender.send_with(OWNER, mailbox::FRAME_LIMIT, |frame| frame.len());
    let mut last = tenants.pop().unwrap();
    let mut flood = |owner: &mut Shm| {
        while !poll(owner).is_empty() {}
        std::iter::from_fn(|| send_long(&mut last).ok()).count()
    };
    assert_eq!([flood(&mut owner), flood(&mut owner)], [80, 80]);
    while !poll(&mut owner).is_empty() {}
    tenants.iter_mut().for_each(|tenant| tenant.send_with(OWNER, 200, |frame| frame.len()).unwrap());
    assert_eq!(flood(&mut owner), 80 - 41);
    tenants.into_iter().for_each(die);
    owner.receiver.hear_last_words(&mut Ear::default());
    assert_eq!(flood(&mut owner), 80);
}

#[test]
#[serial]
fn answers_in_a_senders_own_pool_outlive_it_and_a_dead_readers_come_back() {
    const PEER: PeerId = PeerId(7);
    let send_long = |from: &mut Shm, to, byte| {
        from.send_with(to, mailbox::FRAME_LIMIT, |frame| frame.iter_mut().map(|b| *b = byte).count()).unwrap()
    };
    for (way, owner_dies) in WAYS.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let mut owner = open(OWNER.0);
        let mut peer = way.sender(PEER.0, &owner);
        way.connect(&mut owner, PEER, &peer);
        for _ in 0..16 {
            send(&mut peer, 0).unwrap();
            owner.send_with(PEER, 1, |_| 1).unwrap();
        }
        (0..64).for_each(|byte| send_long(&mut peer, OWNER, byte));
        while poll(&mut owner).len() + poll(&mut peer).len() > 0 {}
        (0..64).for_each(|byte| send_long(&mut owner, PEER, byte));
        let home = owner.links.get(PEER).unwrap().mailbox.pair.home.get().unwrap().pool;
        assert_eq!(home.units_of(pool::OWNER), pair::MOST_ANSWERING);
        if owner_dies {
            die(owner);
            peer.check(OWNER);
            let expected: Vec<_> = (0..64).map(|byte| Heard::Frame(99, byte)).chain([Heard::Failure(99)]).collect();
            assert_eq!(poll(&mut peer), expected);
        } else {
            die(peer);
            owner.check(PEER);
            assert_eq!((poll(&mut owner), home.units_of(pool::OWNER)), (vec![Heard::Failure(PEER.0)], 0));
        }
    }
}

/// Joins pieces by their offsets, and places them or not at random.
struct Assembler(Vec<u8>, fastrand::Rng);

impl Assembler {
    fn expect(&self, header: &[u8]) {
        assert_eq!(header, rustmx_transport::header_after([0; 16], self.0.len()));
    }
}

impl Sink for Assembler {
    fn identify(&mut self, name: PeerName) -> PeerId {
        PeerId(name.0 as u32)
    }

    fn frame(&mut self, _: PeerId, frame: &[u8]) -> Polling {
        if let Some((header, bytes)) = frame.split_at_checked(16) {
            assert!(frame.len() <= mailbox::FRAME_LIMIT);
            self.expect(header);
            self.0.extend(bytes);
        }
        Polling::Continue
    }

    fn place(&mut self, _: PeerId, header: &PieceHeader, len: usize, read: rustmx_transport::Read) -> Option<Polling> {
        self.expect(header);
        let (mut room, takes) = (vec![0; len + self.1.usize(..100_000)], self.1.bool());
        if takes {
            let len = read(&mut room, 0);
            self.0.extend(&room[..len]);
        }
        takes.then_some(Polling::Continue)
    }

    fn read_finished(&mut self, _: ReadToken, _: Result<(), ReadFailed>) {
        unreachable!("nothing is read");
    }

    fn peer_failed(&mut self, _: PeerId, cause: String) {
        panic!("{cause}");
    }
}

#[test]
#[serial]
fn growing_frames_arrive_whole_however_they_are_cut_and_taken() {
    let mut rng = fastrand::Rng::with_seed(1);
    let bytes: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(8 << 20).collect();
    let mut owner = open(OWNER.0);
    let mut sender = Way::Segment.sender(0, &owner);
    let mut assembler = Assembler(Vec::new(), rng.fork());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut sent = 0;
            while sent < bytes.len() {
                let most = 1 << rng.u8(..19);
                let payload = &bytes[sent..bytes.len().min(sent + rng.usize(1..=most))];
                let promised = rng.bool() && sender.reserve_pieces(OWNER, payload.len());
                let short = send(&mut sender, 0);
                let header = rustmx_transport::header_after([0; 16], sent);
                let taken = sender.send_pieces(OWNER, header, payload, 64 << rng.u8(..9));
                assert!(!promised || (short, taken) == (Ok(()), Ok(payload.len())));
                sent += taken.unwrap_or(0);
            }
        });
        let deadline = std::time::Instant::now() + Duration::from_secs(60);
        while assembler.0.len() < bytes.len() && std::time::Instant::now() < deadline {
            owner.poll(&mut assembler);
        }
    });
    assert!(assembler.0 == bytes && sender.has_ring(OWNER));
}

#[test]
#[serial]
fn a_sender_with_a_share_of_the_pool_goes_round_in_it() {
    let mut owner = open(OWNER.0);
    let mut sender = Way::Segment.tenants(&mut owner).remove(0);
    let ring = sender.links.get_mut(OWNER).unwrap().ring().unwrap();
    let mut flood = || {
        while !poll(&mut owner).is_empty() {}
        let mut starts = Vec::new();
        let mut note = |offset, room: &mut [u8], _| starts.extend((offset == 0).then(|| room.as_ptr().addr()));
        while ring.push_growing([0; 16], 1 << 20, 4096, Some(512 << 10), &mut note).is_ok() {}
        starts
    };
    let first = flood();
    assert_eq!((first.len(), flood()), (4, first));
}

#[test]
#[serial]
fn a_sender_that_dies_inside_a_growing_frame_leaves_its_ring_clean() {
    let mut owner = open(OWNER.0);
    let mut tenants = Way::Segment.tenants(&mut owner);
    while !poll(&mut owner).is_empty() {}
    let mut victim = tenants.remove(0);
    let fill = |offset, room: &mut [u8], _| if offset == 0 { room.fill(5) } else { resume_unwind(Box::new(())) };
    let ring = victim.links.get_mut(OWNER).unwrap().ring().unwrap();
    catch_unwind(AssertUnwindSafe(|| ring.push_growing([7; 16], 64 << 10, 2048, None, fill))).unwrap_err();
    assert_eq!(poll(&mut owner), [Heard::Frame(0, 7)]);
    assert_eq!(owner.poll(&mut Ear::default()), 0, "waiting for the rest is not progress");
    send(&mut tenants[0], 8).unwrap();
    assert_eq!(poll(&mut owner), [Heard::Frame(1, 8)]);

    die(victim);
    owner.receiver.hear_last_words(&mut Ear::default());
    let mut heir = Way::Segment.sender(60, &owner);
    for byte in 0..40 {
        send(&mut heir, byte).unwrap();
        assert_eq!(poll(&mut owner), [Heard::Frame(60, byte)]);
    }
    assert!(heir.has_ring(OWNER));
}

#[test]
#[serial]
fn a_conversation_goes_back_and_forth_in_the_same_lines() {
    const PEER: PeerId = PeerId(7);
    let mut owner = open(OWNER.0);
    let mut peer = Way::Segment.sender(PEER.0, &owner);
    Way::Segment.connect(&mut owner, PEER, &peer);
    let mut say = |from_owner| {
        let ((from, to), hearer) =
            if from_owner { ((&mut owner, PEER), &mut peer) } else { ((&mut peer, OWNER), &mut owner) };
        let mut address = 0;
        let fill = |frame: &mut [u8]| {
            address = frame.as_ptr().addr();
            frame.len()
        };
        from.send_with(to, 12 << 10, fill).unwrap();
        assert_eq!(poll(hearer).len(), 1);
        address
    };
    let addresses: Vec<_> = (0..60).map(|_| [say(false), say(true)]).collect();
    assert!(addresses[20..].iter().all(|pair| *pair == addresses[20]), "{addresses:x?}");
}

/// Checks every byte, and each sender's order.
struct Checker([u32; 4]);

impl Checker {
    fn frame_for(sender: u32, serial: u32) -> (usize, u8) {
        let lens = [8, 48, 49, 3000, 8, mailbox::FRAME_LIMIT, 200];
        (lens[(serial + sender) as usize % lens.len()], (serial * 4 + sender) as u8)
    }
}

impl Sink for Checker {
    fn identify(&mut self, name: PeerName) -> PeerId {
        PeerId(name.0 as u32)
    }

    fn frame(&mut self, from: PeerId, frame: &[u8]) -> Polling {
        let next = &mut self.0[from.0 as usize - 10];
        let (len, byte) = Self::frame_for(from.0, *next);
        assert!(frame == vec![byte; len], "frame {next} from {}", from.0);
        *next += 1;
        Polling::Continue
    }

    fn read_finished(&mut self, _: ReadToken, _: Result<(), ReadFailed>) {
        unreachable!("nothing is read");
    }

    fn peer_failed(&mut self, _: PeerId, cause: String) {
        panic!("{cause}");
    }
}

#[test]
#[serial]
fn senders_that_doze_in_mid_frame_lose_no_byte_and_keep_their_order() {
    const FRAMES: u32 = 3000;
    let mut owner = open(OWNER.0);
    let _tenants = Way::Segment.tenants(&mut owner);
    while !poll(&mut owner).is_empty() {}
    let senders = [10, 11, 12, 13].map(|name| {
        let mut sender = Way::Segment.sender(name, &owner);
        std::thread::spawn(move || {
            for serial in 0..FRAMES {
                let (len, byte) = Checker::frame_for(name, serial);
                let fill = |frame: &mut [u8]| {
                    frame[..len / 2].fill(byte);
                    if serial % 101 == name {
                        std::thread::sleep(Duration::from_millis(2));
                    }
                    frame[len / 2..].fill(byte);
                    len
                };
                while sender.send_with(OWNER, len, fill).is_err() {
                    std::thread::sleep(Duration::from_micros(20));
                }
            }
        })
    });
    let mut checker = Checker([0; 4]);
    while !senders.iter().all(|sender| sender.is_finished()) {
        owner.poll(&mut checker);
    }
    while owner.poll(&mut checker) > 0 {}
    assert_eq!(checker.0, [FRAMES; 4]);
}

#[test]
#[serial]
fn the_rings_of_dead_senders_come_back_with_their_frames() {
    for way in WAYS {
        let mut owner = open(OWNER.0);
        let mut half_way = way.sender(50, &owner);
        let mut tenants = way.tenants(&mut owner);
        drop(tenants.pop());
        let mut heard = Vec::new();
        while half_way.links.get_mut(OWNER).unwrap().mailbox.take_ring().is_none() {
            heard.extend(poll(&mut owner));
        }
        tenants.into_iter().chain([half_way]).for_each(die);
        std::thread::sleep(receiver::SWEEP_PERIOD);

        let mut heirs: Vec<_> = (60..60 + RINGS as u32).map(|name| way.sender(name, &owner)).collect();
        for byte in 0..40 {
            heirs.iter_mut().for_each(|heir| send(heir, byte).unwrap());
            heard.extend(poll(&mut owner));
        }
        assert!(heirs.iter_mut().all(|heir| heir.has_ring(OWNER)));
        for (name, count) in (0..RINGS as u32).flat_map(|index| [(index, 17), (60 + index, 40)]) {
            let from_it = heard.iter().filter(|heard| matches!(heard, Heard::Frame(from, _) if *from == name));
            assert!(from_it.eq(&(0..count).map(|byte| Heard::Frame(name, byte)).collect::<Vec<_>>()), "from {name}");
        }
    }
}

#[test]
#[serial]
fn a_peers_last_frames_come_before_its_failure() {
    for (way, rings_taken) in WAYS.into_iter().flat_map(|way| [(way, false), (way, true)]) {
        let mut owner = open(OWNER.0);
        let _tenants = rings_taken.then(|| way.tenants(&mut owner));
        while !poll(&mut owner).is_empty() {}
        let mut sender = way.sender(7, &owner);
        way.connect(&mut owner, PeerId(7), &sender);
        (0..=255).for_each(|byte| send(&mut sender, byte).unwrap());
        owner.check(PeerId(7));
        die(sender);
        owner.check(PeerId(7));
        let expected: Vec<_> = (0..=255).map(|byte| Heard::Frame(7, byte)).chain([Heard::Failure(7)]).collect();
        assert_eq!(poll(&mut owner), expected);
    }
}

#[test]
#[serial]
fn a_peer_that_has_ended_is_refused_though_its_child_and_its_peers_live() {
    for way in WAYS {
        let (owner, mut late) = (open(OWNER.0), open(1));
        let (mut early, address) = (way.sender(0, &owner), way.address(&owner, &late));
        let _child = Child::report(Vec::new);
        drop(owner);
        assert_eq!(late.connect(OWNER, PeerName(99), &address), Err(Unreachable("it has ended".into())));
        early.check(OWNER);
        assert_eq!(poll(&mut early), [Heard::Failure(OWNER.0)]);
    }
}

#[test]
#[serial]
fn a_stopped_peer_is_waited_for_and_a_killed_one_is_not() {
    let [mut patient, mut bereaved, mut neighbour] = [0, 1, 2].map(open);
    let (child, addresses) = Child::report(|| {
        let owner = Box::leak(Box::new(open(OWNER.0)));
        WAYS.map(|way| way.address(owner, &patient)).concat()
    });
    let (near, far) = addresses.split_at(addresses.len() / 2);
    let stop = || {
        kill(child.0, Signal::SIGSTOP).unwrap();
        waitpid(child.0, Some(WaitPidFlag::WUNTRACED)).unwrap();
    };
    stop();
    neighbour.connect(OWNER, PeerName(99), near).unwrap();
    assert_eq!(send(&mut neighbour, 0), Ok(()));

    patient.connect(OWNER, PeerName(99), far).unwrap();
    patient.check(OWNER);
    assert_eq!((send(&mut patient, 0), poll(&mut patient)), (Err(SendError::Full), vec![]));
    kill(child.0, Signal::SIGCONT).unwrap();
    while send(&mut patient, 0) == Err(SendError::Full) {}
    assert_eq!(send(&mut patient, 1), Ok(()));

    stop();
    bereaved.connect(OWNER, PeerName(99), far).unwrap();
    drop(child);
    while send(&mut bereaved, 0) == Err(SendError::Full) {}
    patient.check(OWNER);
    assert_eq!([poll(&mut bereaved), poll(&mut patient)], [[Heard::Failure(99)], [Heard::Failure(99)]]);
}

#[test]
#[serial]
fn a_memfd_goes_only_to_this_user_and_only_for_its_key() {
    let given = Arc::default();
    let server = Server::start(memfd::create(4096).unwrap(), 7, Arc::clone(&given)).unwrap();
    let ask = |key, patience| Request::new(server.number, key).unwrap().answer(patience);
    assert!(ask(8, Duration::from_millis(50)).unwrap().is_none());
    // Only root can be two users.
    if Uid::current().is_root() {
        let (_child, report) = Child::report(|| match setuid(Uid::from_raw(1)) {
            Ok(()) => ask(7, Duration::MAX).unwrap_err().kind().to_string().into(),
            Err(_) => "alone in its user namespace".into(),
        });
        assert!([&b"permission denied"[..], b"alone in its user namespace"].contains(&&report[..]));
    }
    assert!(!given.load(std::sync::atomic::Ordering::SeqCst));
    assert!(ask(7, Duration::MAX).unwrap().unwrap().set_len(0).is_err(), "a peer could cause SIGBUS");
}

#[test]
#[serial]
fn a_link_holds_no_descriptor() {
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let (owner, mut sender) = (open(OWNER.0), open(0));
    let before = descriptors();
    (0..256).for_each(|peer| Way::Socket.connect(&mut sender, PeerId(peer), &owner));
    assert_eq!(descriptors(), before);
}

#[test]
#[serial]
fn the_segments_of_peers_that_have_ended_are_let_go() {
    let mut parent = open(0);
    let segments = [1, 2, 3, 4, 5, 6].map(|name| {
        let child = open(name);
        Way::Segment.connect(&mut parent, PeerId(name), &child);
        poll(&mut parent);
        child.access.segment()
    });
    assert_eq!(segments.map(sysv::is_gone), [true, true, true, true, true, false]);
}
