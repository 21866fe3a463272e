//! The files from which a process reads asynchronous events and completion events.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;

use rustix::net::{self, RecvFlags, SendFlags};

use super::counters::Counter;
use super::{Card, ContextId};
use crate::abi::*;

/// Both kinds of event begin with the name that the process gave the object.
pub struct Queue {
    writer: OwnedFd,
    /// A copy of the process's end, for taking events back.
    reader: OwnedFd,
    /// Events that the socket had no room for.
    backlog: VecDeque<Vec<u8>>,
    raised: BTreeMap<u64, u32>,
}

impl Queue {
    /// Also returns the process's end.
    pub fn new() -> rustix::io::Result<(Self, OwnedFd)> {
        let (family, kind) = (net::AddressFamily::UNIX, net::SocketType::SEQPACKET);
        let (writer, reader) = net::socketpair(family, kind, net::SocketFlags::CLOEXEC, None)?;
        let theirs = rustix::io::fcntl_dupfd_cloexec(&reader, 0)?;
        Ok((Self { writer, reader, backlog: VecDeque::new(), raised: BTreeMap::new() }, theirs))
    }

    pub fn inode(&self) -> Option<u64> {
        rustix::fs::fstat(&self.reader).ok().map(|status| status.st_ino)
    }

    pub fn push(&mut self, event: &[u8]) {
        *self.raised.entry(u64::from_prefix(event)).or_default() += 1;
        self.backlog.push_back(event.to_vec());
        self.flush();
    }

    pub fn flush(&mut self) {
        while self.backlog.front().is_some_and(|event| net::send(&self.writer, event, SendFlags::DONTWAIT).is_ok()) {
            self.backlog.pop_front();
        }
    }

    /// Takes back a destroyed object's unread events. Returns how many were read: libibverbs waits until
    /// that many have been acknowledged.
    pub fn retire(&mut self, object: u64) -> u32 {
        let Some(raised) = self.raised.remove(&object) else { return 0 };
        let (mut unread, mut event) = (VecDeque::new(), [0; size_of::<ib_uverbs_async_event_desc>()]);
        while let Ok((len @ 1.., _)) = net::recv(&self.reader, &mut event, RecvFlags::DONTWAIT) {
            unread.push_back(event[..len].to_vec());
        }
        unread.append(&mut self.backlog);
        let (taken, kept): (VecDeque<_>, _) = unread.into_iter().partition(|event| u64::from_prefix(event) == object);
        self.backlog = kept;
        self.flush();
        raised - taken.len() as u32
    }
}

impl Card {
    pub(super) fn raise(&mut self, context: ContextId, element: u64, event_type: ibv_event_type) {
        self.count(context, Counter::AsyncEvents, 1);
        if let Some(events) = &mut self.context_mut(context).events {
            events.push(ib_uverbs_async_event_desc { element, event_type, reserved: 0 }.bytes());
        }
    }

    pub(super) fn retire_events(&mut self, context: ContextId, element: u64) -> u32 {
        self.context_mut(context).events.as_mut().map_or(0, |events| events.retire(element))
    }
}
