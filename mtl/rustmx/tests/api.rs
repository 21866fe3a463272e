//! The public API, with each rank an endpoint of this process.

mod support;

use std::time::Duration;

use rustmx::{Endpoint, Error, MAX_TAG, Settings};
use support::{LONG, a_dead_peer_fails_alone, bytes, finish, job, open};

#[test]
fn messages_arrive_and_both_buffers_come_back() {
    let [mut one, mut other] = job("self,shm");
    for len in [0, 8, 8, 5000, LONG] {
        let receive = other.receive(Some(0), Some(MAX_TAG), vec![0xff; len + 1]);
        let send = one.send(1, MAX_TAG, bytes(len));
        let received = finish(&mut other, receive, &mut [&mut one]).unwrap();
        assert_eq!((received.status.source, received.status.tag, received.status.len), (0, MAX_TAG, len));
        assert!(received.message() == bytes(len) && received.buffer[len..] == [0xff]);
        let sent = one.wait(send).unwrap();
        assert!(sent.status == received.status && sent.buffer == bytes(len));
    }
    let send = one.send(0, 1, bytes(3));
    let receive = one.receive(Some(0), None, vec![0; 3]);
    assert_eq!(one.wait(receive).unwrap().buffer, one.wait(send).unwrap().buffer);
    assert_eq!([one.transport(0), one.transport(1), other.transport(1)], [Some("self"), Some("shm"), None]);
}

#[test]
fn wildcards_and_probes_keep_the_order() {
    let [mut receiver, mut one, mut other] = job("shm");
    assert_eq!(receiver.probe(None, None), Ok(None));
    let _sends = [one.send(0, 5, bytes(1)), one.send(0, 6, bytes(2)), other.send(0, 5, bytes(3))];
    while receiver.probe(Some(1), Some(6)).unwrap().and(receiver.probe(Some(2), None).unwrap()).is_none() {}
    assert_eq!(receiver.probe(Some(1), None).unwrap().unwrap().len, 1);
    for (from, tag, expected) in [(Some(2), None, (2, 5, 3)), (None, Some(6), (1, 6, 2)), (None, None, (1, 5, 1))] {
        let receive = receiver.receive(from, tag, vec![0; 8]);
        let status = receiver.wait(receive).unwrap().status;
        assert_eq!((status.source, status.tag, status.len), expected);
    }
}

#[test]
fn a_synchronous_send_waits_for_its_receive_or_a_cancel() {
    let [mut one, mut other] = job("shm");
    let [cancelled, kept] = [1, 2].map(|tag| one.send_synchronous(1, tag, bytes(4)));
    while other.probe(None, Some(2)).unwrap().is_none() {}
    assert!(!one.test(&cancelled) && !one.test(&kept));
    one.cancel(&cancelled);
    let failure = finish(&mut one, cancelled, &mut [&mut other]).unwrap_err();
    assert_eq!((failure.error, failure.buffer), (Error::Cancelled, bytes(4)));

    let matched = other.receive(None, None, vec![0; 4]);
    other.cancel(&matched);
    assert_eq!(other.wait(matched).unwrap().status.tag, 2);
    finish(&mut one, kept, &mut [&mut other]).unwrap();

    let unmatched = other.receive(None, None, bytes(9));
    other.cancel(&unmatched);
    let failure = other.wait(unmatched).unwrap_err();
    assert_eq!((failure.error, failure.buffer), (Error::Cancelled, bytes(9)));
}

#[test]
fn truncation_gives_back_what_fits() {
    let [mut one, mut other] = job("shm");
    for len in [11, LONG] {
        let (send, receive) = (one.send(1, 3, bytes(len)), other.receive(None, None, vec![0; 10]));
        let failure = finish(&mut other, receive, &mut [&mut one]).unwrap_err();
        assert!(matches!(failure.error, Error::Truncated { status, room: 10, .. } if status.len == len), "{failure}");
        assert_eq!(failure.buffer, bytes(10));
        finish(&mut one, send, &mut [&mut other]).unwrap();
    }
}

#[test]
fn wrong_arguments_are_named_and_lose_no_buffer() {
    assert!(Endpoint::open(&Settings::default(), 2, 2).unwrap_err().to_string().contains("has no rank 2"));
    let mut alone = open("self", 0, 2);
    let requests = [
        (alone.send(1, 0, bytes(5)), "add_peer"),
        (alone.receive(Some(u32::MAX), None, bytes(5)), "add_peer"),
        (alone.send(0, MAX_TAG + 1, bytes(5)), "from 0 to 2147483647"),
        (alone.receive(None, Some(u32::MAX), bytes(5)), "from 0 to 2147483647"),
    ];
    for (request, words) in requests {
        let failure = alone.wait(request).unwrap_err();
        assert!(failure.to_string().contains(words) && failure.buffer == bytes(5), "{failure}");
    }
}

#[test]
fn wrong_addresses_are_refused() {
    let mut endpoint = open("shm", 0, 2);
    let address = open("shm", 1, 2).address().to_vec();
    for len in 0..address.len() {
        assert!(matches!(endpoint.add_peer(&address[..len]), Err(Error::BadAddress(_))), "{len}");
    }
    for (rank, words) in [(0, "is already rank 0"), (2, "rank 2, in a job of 2")] {
        assert!(endpoint.add_peer(open("shm", rank, 3).address()).unwrap_err().to_string().contains(words));
    }
    assert_eq!(endpoint.add_peer(&address), Ok(1));
}

#[test]
#[should_panic(expected = "another endpoint")]
fn a_request_of_another_endpoint_is_refused() {
    let [mut one, mut other] = job("self");
    let (request, _same_slot) = (one.send(0, 0, Vec::new()), other.send(1, 0, Vec::new()));
    other.test(&request);
}

#[test]
fn a_peer_out_of_reach_or_never_added_fails() {
    let [mut one, _other] = job("self");
    let send = one.send(1, 0, Vec::new());
    assert!(one.wait(send).unwrap_err().to_string().contains("is unreachable"));

    let (mut one, mut stranger) = (open("shm", 0, 2), open("shm", 1, 2));
    stranger.add_peer(one.address()).unwrap();
    let (_send, receive) = (stranger.send(0, 0, bytes(LONG)), one.receive(None, None, bytes(LONG)));
    let error = one.wait(receive).unwrap_err().error;
    assert!(matches!(&error, Error::PeerFailed { rank: 1, cause, .. } if cause.contains("add_peer")), "{error}");
}

#[test]
fn closing_sends_what_waits_or_says_that_it_could_not() {
    const MESSAGES: u32 = 400;
    let flood = |sender: &mut Endpoint| (0..MESSAGES).for_each(|tag| _ = sender.send(1, tag, bytes(10_000)));
    let [mut sender, _asleep] = job("shm");
    flood(&mut sender);
    assert_eq!(sender.close(Duration::from_millis(10)), Err(Error::Unflushed));

    let [mut sender, mut receiver] = job("shm");
    flood(&mut sender);
    let closing = std::thread::spawn(|| sender.close(Duration::from_secs(60)));
    for tag in 0..MESSAGES {
        let receive = receiver.receive(None, None, vec![0; 10_000]);
        assert_eq!(finish(&mut receiver, receive, &mut []).unwrap().status.tag, tag);
    }
    assert_eq!(closing.join().unwrap(), Ok(()));
}

#[test]
fn a_dead_peer_on_shm() {
    a_dead_peer_fails_alone("shm");
}
