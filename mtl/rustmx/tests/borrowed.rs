//! Typed slices, scopes, and the waits for any request or with a time limit.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use rustmx::{Endpoint, Error, Settings};

/// In elements: past every transport's eager limit.
const LONG: usize = 1 << 17;
const BRIEF: Duration = Duration::from_millis(5);

fn pair(transports: &str) -> [Endpoint; 2] {
    let mut settings = Settings::default();
    settings.set("mtl_rustmx_transports", transports).unwrap();
    settings.set("interfaces", "lo").unwrap();
    let [mut one, mut other] = [0, 1].map(|rank| Endpoint::open(&settings, rank, 2).unwrap());
    assert_eq!((one.add_peer(other.address()), other.add_peer(one.address())), (Ok(1), Ok(0)));
    [one, other]
}

fn numbers(len: usize) -> Vec<f64> {
    (0..len).map(|index| index as f64 + 0.5).collect()
}

#[test]
fn slices_of_any_length_arrive_on_shm_and_tcp() {
    for transport in ["shm", "tcp"] {
        let [mut one, mut other] = pair(transport);
        let lens = [0, 1, 700, LONG];
        std::thread::scope(|threads| {
            threads.spawn(|| {
                lens.into_iter().flat_map(|len| [len; 2]).for_each(|len| one.send_slice(1, 3, &numbers(len)).unwrap());
                one.receive_into::<u8>(None, None, &mut []).unwrap();
            });
            for len in lens {
                let mut room = vec![-1.0; len + 1];
                assert_eq!(other.receive_into(Some(0), None, &mut room).unwrap().count::<f64>(), Some(len));
                assert!(room[..len] == numbers(len) && room[len] == -1.0);
                assert!(other.receive_vec::<f64>(None, Some(3)).unwrap().0 == numbers(len));
            }
            other.send_slice::<u8>(0, 0, &[]).unwrap();
            assert_eq!(other.transport(0), Some(transport));
            other.close(Duration::from_secs(60)).unwrap();
        });
    }
}

#[test]
fn a_scope_finishes_what_was_forgotten() {
    std::thread::scope(|threads| {
        for mut endpoint in pair("shm") {
            threads.spawn(move || {
                let (peer, ours, mut theirs) = (1 - endpoint.rank(), numbers(LONG), vec![0.0; LONG]);
                let exchanged = endpoint.scope(|scope| {
                    scope.send(peer, 0, &ours);
                    Box::leak(Box::new(scope.receive(Some(peer), None, &mut theirs)));
                    Ok(())
                });
                assert!(exchanged.is_ok() && theirs == ours);
            });
        }
    });
}

#[test]
fn after_an_error_or_a_panic_a_slice_is_no_longer_written() {
    let [mut endpoint, _other] = pair("self");
    let mut buffer = [0u32];
    for ending in ["panic", "error", "failed operation"] {
        let ended = catch_unwind(AssertUnwindSafe(|| {
            endpoint.scope(|scope| {
                scope.receive(None, None, &mut buffer);
                match ending {
                    "panic" => panic!("on purpose"),
                    "error" => return Err(Error::Unflushed),
                    _ => scope.send(9, 0, &[1u8]),
                };
                Ok(())
            })
        }));
        assert!(!matches!(ended, Ok(Ok(()))));
        endpoint.send_slice(0, 0, &[7u32]).unwrap();
        assert_eq!((endpoint.probe(None, None).unwrap().is_some(), buffer), (true, [0]), "{ending}");
        assert_eq!(endpoint.receive_vec::<u32>(None, None).unwrap().0, [7]);
    }
}

#[test]
fn a_scope_gives_slices_back_as_their_messages_come() {
    let [mut endpoint, _other] = pair("self");
    let mut buffers = [[0u16; 4]; 2];
    let ended = endpoint.scope(|scope| {
        let mut receives: Vec<_> =
            (0..).zip(&mut buffers).map(|(tag, room)| scope.receive(None, Some(tag), room)).collect();
        assert_eq!(scope.wait_any_timeout(&receives, BRIEF), None);
        scope.send(0, 1, &[5u16, 6]);
        let (index, result) = scope.wait_any(&mut receives).unwrap();
        let (message, status) = result?;
        assert_eq!((index, &*message, status.tag), (1, &[5, 6][..], 1));
        message[0] = 8;
        assert!(!scope.wait_timeout(&receives[0], Duration::ZERO));
        scope.cancel(&receives[0]);
        assert_eq!(scope.wait_any(&mut receives).unwrap().1, Err(Error::Cancelled));
        Ok(scope.wait_any(&mut receives).is_none())
    });
    assert_eq!((ended, buffers), (Ok(true), [[0; 4], [8, 6, 0, 0]]));
}

#[test]
#[should_panic(expected = "another scope")]
fn an_operation_of_an_earlier_scope_is_refused() {
    let [mut endpoint, _other] = pair("self");
    let escaped = endpoint.scope(|scope| Ok(scope.send(0, 0, &[1u8]))).unwrap();
    _ = endpoint.scope(|scope| {
        scope.send(0, 0, &[0u8; 100]);
        scope.wait(escaped)
    });
}

#[test]
fn a_message_of_the_wrong_length_is_an_error() {
    let [mut endpoint, _other] = pair("self");
    (0..2).for_each(|_| endpoint.send_slice(0, 0, &[1u8; 6]).unwrap());
    let error = endpoint.receive_vec::<u32>(None, None).unwrap_err();
    assert!(matches!(error, Error::PartialElement { element: 4, .. }), "{error}");
    assert_eq!(endpoint.receive_into(None, None, &mut [0u32; 2]), Err(error));
    assert!(matches!(endpoint.receive_into(None, None, &mut [0u32]), Err(Error::Truncated { room: 4, .. })));
}

#[test]
fn waits_take_any_request_and_give_up_in_time() {
    let [mut one, mut other] = pair("shm");
    let mut receives: Vec<_> = (0..3).map(|tag| one.receive(Some(1), Some(tag), vec![0; 1])).collect();
    assert!(!one.wait_timeout(&receives[0], BRIEF) && one.wait_any_timeout(&receives, BRIEF).is_none());
    for (tag, index) in [(1, 1), (2, 1), (0, 0)] {
        other.send_slice(0, tag, &[tag as u8]).unwrap();
        assert_eq!(one.wait_any_timeout(&receives, Duration::MAX), Some(index));
        let (found, result) = one.wait_any(&mut receives).unwrap();
        assert_eq!((found, result.unwrap().buffer), (index, vec![tag as u8]));
    }
    assert!(one.wait_any(&mut receives).is_none() && one.wait_any_timeout(&[], Duration::MAX).is_none());
}
