//! The small UD QP over which RC makes connections, and over which the scout sends echoes.

use crate::adapter::Adapter;
use crate::address::Address;
use crate::driver::{Cq, Cqe, DoorbellUser, Driver, Fault, SendQueue, Signal, copy_of};
use crate::{Error, datagram};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Messages that can wait for us at once. More are lost and repeated.
pub const SLOTS: u32 = 256;

#[repr(C, packed)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Message<B> {
    /// The receiver's token.
    to: U64,
    from: Address,
    body: B,
}

/// Carries messages that bear their sender's address, and so need no state for a peer. Any may be lost.
pub struct ControlQp<D: Driver> {
    // Dropped first, so that the CQ destroys the QP before the buffers that it receives into.
    pub sq: D::Sq,
    cq: D::RqCq,
    /// Why the QP has stopped.
    pub fault: Option<Fault>,
}

impl<D: Driver> ControlQp<D> {
    /// Opens one for bodies of type `B`, and enters it in the adapter's address.
    pub fn open<B>(adapter: &mut Adapter) -> Result<Self, Error> {
        let (sq, cq) = datagram::open::<D>(adapter, SLOTS, size_of::<Message<B>>(), DoorbellUser::Background)?;
        Ok(Self { sq, cq, fault: None })
    }

    /// Needs room, and returns whether the message has left.
    pub fn send<B: IntoBytes + Immutable>(
        &mut self,
        from: Address,
        av: &D::Av,
        to: U64,
        body: B,
        signal: Signal,
    ) -> bool {
        let message = Message { to, from, body };
        let posted = self.sq.send_inline(Some(av), size_of_val(&message), signal, copy_of(message.as_bytes()));
        self.fault = self.fault.or(posted.err());
        posted.is_ok()
    }

    /// The next message that is meant for `local` and can be answered, with its sender.
    pub fn receive<B: FromBytes>(&mut self, local: &Address) -> Option<(Address, B)> {
        let parse = |bytes: &[u8]| Message::read_from_bytes(bytes).ok();
        for _ in 0..SLOTS {
            let mut message = None;
            let polled = self.cq.poll(|_, cqe| match cqe {
                Cqe::Received(packet) => message = datagram::payload(packet, 0).and_then(parse),
                Cqe::ReceiveFailed(fault) => self.fault = self.fault.or(Some(fault)),
                Cqe::Tagged(_) => {}
                Cqe::Sent(position, result) => {
                    self.sq.complete(position);
                    self.fault = self.fault.or(result.err());
                }
            });
            polled.then_some(())?;
            if let Some(Message { to, from, body }) = message
                && to == local.token
                && Address::parse(from.as_bytes()).and_then(|from| local.reaches(&from)).is_ok()
            {
                return Some((from, body));
            }
        }
        None
    }
}
