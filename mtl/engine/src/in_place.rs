//! Lets a transport read a piece straight into its receive.

use rustmx_transport::{PeerId, PieceHeader, Read};

use crate::buffer::Buffer;
use crate::flow::Arriving;
use crate::state::State;
use crate::wire::{self, Frame};

impl<B: Buffer> State<B> {
    /// Takes only the next bytes of a contiguous receive that has room for them all. The rest come as frames.
    pub(crate) fn read_in_place(&mut self, from: PeerId, header: &PieceHeader, len: usize, read: Read) -> Option<()> {
        let arriving = self.flows.of(from).arriving;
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
        transfer.front += read(buffer.as_mut_slice()?.get_mut(transfer.front..transfer.back)?.get_mut(..len)?);
        if transfer.front == transfer.back && transfer.reading == 0 {
            self.flows.of(from).arriving.take_if(|arriving| *arriving == Arriving::Receive(receive));
            self.finish_transfer(receive);
        }
        Some(())
    }
}
