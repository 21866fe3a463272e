//! Lets a transport read a piece straight into its receive.

use rustmx_transport::{PeerId, PieceHeader, Read};

use crate::buffer::Buffer;
use crate::flow::Arriving;
use crate::state::State;
use crate::wire::{self, Frame};

impl<B: Buffer> State<B> {
    /// Takes only the next bytes of a contiguous receive that has room for them all. The rest come as frames.
    pub(crate) fn read_in_place(&mut self, from: PeerId, header: &PieceHeader, len: usize, read: Read) -> Option<()> {
        let (arriving, bytes_wanted) = (self.flows.of(from).arriving, self.bytes_wanted);
        let (receive, offset) = match (wire::parse(header)?, arriving) {
            (Frame::More(_), Some(Arriving::Receive(receive))) => (receive, None),
            (Frame::Lead { offset, .. }, Some(Arriving::Lead(receive))) => (receive, Some(offset)),
            (Frame::Data { receive, offset, .. }, _) if arriving != Some(Arriving::Receive(receive)) => {
                (receive, Some(offset))
            }
            _ => return None,
        };
        let (buffer, transfer) = self.transfer(receive)?;
        if transfer.peer != from || offset.is_some_and(|offset| offset != transfer.front) {
            return None;
        }
        let room = buffer.as_mut_slice()?.get_mut(transfer.front..transfer.back).filter(|room| room.len() >= len)?;
        let len = read(room, bytes_wanted - transfer.front);
        transfer.front += len;
        let (is_whole, flow) = (transfer.front == transfer.back && transfer.reading == 0, self.flows.of(from));
        flow.fragments = flow.fragments.wrapping_add(u16::from(len > 0));
        if is_whole {
            flow.arriving.take_if(|arriving| *arriving == Arriving::Receive(receive));
            self.finish_transfer(receive);
        }
        Some(())
    }
}
