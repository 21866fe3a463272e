//! Peers that are stopped for a while. To the wire they are dead until they resume.

use super::*;

#[test]
fn each_silence_brings_one_warning_and_no_failure() {
    let mut world = World::new(10, 0, 3);
    for silences in 1..=3 {
        world.ranks[1].dead = true;
        world.send(0, 1, true).unwrap();
        world.run(WARNING_TICKS as u16 - 1);
        assert_eq!(world.ranks[0].engine.silences.len(), silences - 1);
        world.run(WARNING_TICKS as u16 / 2);
        assert_eq!(world.ranks[0].engine.silences, vec![PeerId(1); silences]);
        assert!(!world.ranks[0].protocol.flush_peer(PeerId(1)));
        world.ranks[1].dead = false;
        world.run(100);
        world.assert_all_delivered();
    }
}

#[test]
fn any_number_of_stopped_peers_leave_buffers_for_the_rest_and_lose_nothing() {
    const SIZE: usize = 150;
    for (seed, loss, mtu) in [(11, 0, 3), (12, 20, 1), (13, 20, 3)] {
        let mut world = World::of(SIZE, seed, loss, mtu);
        // Some are stopped with packets that they have had but not acknowledged, and with frames of their own under way.
        for to in 2..SIZE {
            (0..5).for_each(|_| _ = (world.send(0, to, true), world.send(to, 0, true)));
            (0..to % 3).for_each(|_| world.hop());
            world.ranks[to].dead = true;
        }
        for _ in 0..100 {
            (2..SIZE).for_each(|to| while world.send(0, to, true).is_ok() {});
            world.run(1);
        }
        for _ in 0..100 {
            while world.send(0, 1, true).is_ok() {}
            world.run(1);
        }
        let passed = world.ranks[1].engine.frames[0].len();
        assert!(passed > 100, "only {passed} frames reached the peer that runs");
        assert!((2..SIZE).all(|peer| !world.ranks[0].protocol.flush_peer(PeerId(peer as u32))));

        world.ranks.iter_mut().for_each(|rank| rank.dead = false);
        for _ in 0..100 {
            (1..SIZE).for_each(|to| _ = world.send(0, to, true));
            world.run(1);
        }
        world.run(1500);
        world.assert_all_delivered();
    }
}
