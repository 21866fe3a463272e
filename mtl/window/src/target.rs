//! Carries out another rank's requests, and answers them.

use rustmx_fabric::Wire;
use rustmx_memory::copy_short;
use rustmx_transport::{Lane, SendError};
use smallvec::smallvec;
use zerocopy::IntoBytes;

use crate::action::Action;
use crate::common::Common;
use crate::link::{Link, Reply};
use crate::memory::Work;
use crate::shape::Segment;
use crate::specification::Flavor;
use crate::wire::{Answer, Header};

impl Link {
    #[inline]
    pub fn on_request(&mut self, common: &Common, action: Action, segments: &[Segment], len: usize, data: &[u8]) {
        let request = self.target.requests;
        self.target.requests += 1;
        let serve = || {
            if action == Action::Get {
                return Some(Reply::Get(segments.into(), len));
            }
            let mut result = smallvec![0; action.result_len(len)];
            let work = Work { action, segments, data, result: &mut result };
            match work.carry_out(&common.own_memory(), common.own_control(), common.foreign) {
                Ok(()) => (!result.is_empty()).then_some(Reply::Result(result, 0)),
                Err(_) => Some(Reply::Refused),
            }
        };
        let reply = match common.members[self.rank as usize].seat.filter(|_| common.flavor != Flavor::Allocated) {
            Some(seat) => common.node.turn(common.seat(), seat as usize).serve(request, serve).flatten(),
            None => serve(),
        };
        self.target.replies.extend(reply.map(|reply| (request, reply)));
    }

    /// Sends the replies that are due, and then one for all the requests after them. Returns how many have gone.
    pub fn answer(&mut self, common: &Common, wire: &mut dyn Wire) -> usize {
        let mut sent = 0;
        while self.target.has_work()
            && let Some(lane) = wire.lane(self.peer)
            && self.send_reply(common, wire, &lane).is_ok()
        {
            sent += 1;
        }
        sent
    }

    fn send_reply(&mut self, common: &Common, wire: &mut dyn Wire, lane: &Lane) -> Result<(), SendError> {
        let (peer, route, target) = (self.peer, self.route, &mut self.target);
        let room = lane.frame_limit as usize - size_of::<Header>();
        let send = |wire: &mut dyn Wire, request, answer, bytes: &[u8]| {
            wire.send_with(peer, size_of::<Header>() + bytes.len(), &mut |frame| {
                let (front, body) = frame.split_at_mut(size_of::<Header>());
                copy_short(bytes, body);
                front.copy_from_slice(route.reply(request, answer).as_bytes());
                frame.len()
            })
        };
        let Some(&mut (request, ref mut reply)) = target.replies.front_mut() else {
            send(wire, target.requests - 1, Answer::Done, &[])?;
            target.answered = target.requests;
            return Ok(());
        };
        let read = |memory, segments: &[Segment], result: &mut [u8]| {
            Work { action: Action::Get, segments, data: &[], result }.carry_out(
                memory,
                common.own_control(),
                common.foreign,
            )
        };
        let mut memory = common.own_memory();
        match reply {
            &mut Reply::Get(ref segments, len) if len <= room => {
                if len >= rustmx_memory::SHORTEST_STREAMED {
                    memory.stores = wire.pace(peer).stores;
                }
                wire.send_with(peer, size_of::<Header>() + len, &mut |frame| {
                    let (front, body) = frame.split_at_mut(size_of::<Header>());
                    let (answer, len) =
                        read(&memory, segments, body).map_or((Answer::Refused, 0), |()| (Answer::Done, len));
                    front.copy_from_slice(route.reply(request, answer).as_bytes());
                    size_of::<Header>() + len
                })?;
            }
            // The way back takes shorter frames than the way here.
            Reply::Get(segments, len) => {
                let mut result = smallvec![0; *len];
                *reply = read(&memory, segments, &mut result).map_or(Reply::Refused, |()| Reply::Result(result, 0));
                return Ok(());
            }
            Reply::Result(result, gone) if result.len() - *gone > room => {
                send(wire, request, Answer::Part, &result[*gone..][..room])?;
                *gone += room;
                return Ok(());
            }
            Reply::Result(result, gone) => send(wire, request, Answer::Done, &result[*gone..])?,
            Reply::Refused => send(wire, request, Answer::Refused, &[])?,
        }
        target.replies.pop_front();
        target.answered = request + 1;
        Ok(())
    }
}
