//! The point-to-point calls, under their MPI names.

use std::{marker::PhantomData, ptr};

use mpi::{ffi, topology::SimpleCommunicator, traits::*};

use super::{Buffer, Matched, Request, Status};

pub const ANY_SOURCE: i32 = ffi::MPI_ANY_SOURCE;
pub const ANY_TAG: i32 = ffi::MPI_ANY_TAG;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Standard,
    Synchronous,
    Buffered,
    Ready,
}

/// A communicator, a peer and a tag.
#[derive(Clone, Copy)]
pub struct Route<'comm> {
    pub peer: i32,
    pub tag: i32,
    comm: ffi::MPI_Comm,
    borrow: PhantomData<&'comm ()>,
}

/// A route in `MPI_COMM_WORLD`.
pub fn to(peer: i32, tag: i32) -> Route<'static> {
    Route { peer, tag, comm: SimpleCommunicator::world().as_raw(), borrow: PhantomData }
}

pub use to as from;

impl Route<'_> {
    pub fn on(self, comm: &impl Communicator) -> Route<'_> {
        Route { peer: self.peer, tag: self.tag, comm: comm.as_raw(), borrow: PhantomData }
    }

    pub fn send(self, mode: Mode, buffer: &Buffer) {
        let send = [ffi::MPI_Send, ffi::MPI_Ssend, ffi::MPI_Bsend, ffi::MPI_Rsend][mode as usize];
        let (address, count, datatype) = buffer.source();
        // SAFETY: the buffer covers its layout, and the communicator is borrowed.
        must!(unsafe { send(address, count, datatype, self.peer, self.tag, self.comm) });
    }

    pub fn isend(self, mode: Mode, buffer: Buffer) -> Request {
        let isend = [ffi::MPI_Isend, ffi::MPI_Issend, ffi::MPI_Ibsend, ffi::MPI_Irsend][mode as usize];
        let (address, count, datatype) = buffer.source();
        // SAFETY: as in `send`, and the request keeps the buffer.
        Request::new(buffer, true, |raw| unsafe {
            isend(address, count, datatype, self.peer, self.tag, self.comm, raw)
        })
    }

    pub fn send_init(self, mode: Mode, buffer: Buffer) -> Request {
        let init = [ffi::MPI_Send_init, ffi::MPI_Ssend_init, ffi::MPI_Bsend_init, ffi::MPI_Rsend_init][mode as usize];
        let (address, count, datatype) = buffer.source();
        // SAFETY: as in `isend`.
        Request::new(buffer, false, |raw| unsafe {
            init(address, count, datatype, self.peer, self.tag, self.comm, raw)
        })
    }

    pub fn recv(self, buffer: &mut Buffer) -> Status {
        let (address, count, datatype) = buffer.target();
        let mut status = Status::unset(true);
        // SAFETY: as in `send`.
        let code = unsafe { ffi::MPI_Recv(address, count, datatype, self.peer, self.tag, self.comm, &mut status) };
        Status::read(code, &status)
    }

    pub fn irecv(self, mut buffer: Buffer) -> Request {
        let (address, count, datatype) = buffer.target();
        // SAFETY: as in `isend`.
        Request::new(buffer, true, |raw| unsafe {
            ffi::MPI_Irecv(address, count, datatype, self.peer, self.tag, self.comm, raw)
        })
    }

    pub fn recv_init(self, mut buffer: Buffer) -> Request {
        let (address, count, datatype) = buffer.target();
        // SAFETY: as in `isend`.
        Request::new(buffer, false, |raw| unsafe {
            ffi::MPI_Recv_init(address, count, datatype, self.peer, self.tag, self.comm, raw)
        })
    }

    /// Swaps the buffer's contents with the peer.
    pub fn sendrecv_replace(self, buffer: &mut Buffer) -> Status {
        let (Self { peer, tag, comm, .. }, (address, count, datatype)) = (self, buffer.target());
        let mut status = Status::unset(true);
        // SAFETY: as in `send`.
        let code =
            unsafe { ffi::MPI_Sendrecv_replace(address, count, datatype, peer, tag, peer, tag, comm, &mut status) };
        Status::read(code, &status)
    }

    pub fn probe(self) -> Status {
        self.probe_into(Status::unset(false))
    }

    /// Probes with a status that last described a cancelled request.
    pub fn probe_into_cancelled_status(self) -> Status {
        self.probe_into(Status::unset(true))
    }

    fn probe_into(self, mut status: ffi::MPI_Status) -> Status {
        // SAFETY: the communicator is borrowed.
        let code = unsafe { ffi::MPI_Probe(self.peer, self.tag, self.comm, &mut status) };
        Status::read(code, &status)
    }

    pub fn iprobe(self) -> Option<Status> {
        let (mut found, mut status) = (0, Status::unset(false));
        // SAFETY: the communicator is borrowed.
        must!(unsafe { ffi::MPI_Iprobe(self.peer, self.tag, self.comm, &mut found, &mut status) });
        (found != 0).then(|| Status::read(0, &status))
    }

    pub fn mprobe(self) -> (Matched, Status) {
        let (mut message, mut status) = (ffi::MPI_Message(ptr::null_mut()), Status::unset(false));
        // SAFETY: the communicator is borrowed.
        must!(unsafe { ffi::MPI_Mprobe(self.peer, self.tag, self.comm, &mut message, &mut status) });
        (Matched(message), Status::read(0, &status))
    }

    pub fn improbe(self) -> Option<(Matched, Status)> {
        let (mut found, mut message, mut status) = (0, ffi::MPI_Message(ptr::null_mut()), Status::unset(false));
        // SAFETY: the communicator is borrowed.
        must!(unsafe { ffi::MPI_Improbe(self.peer, self.tag, self.comm, &mut found, &mut message, &mut status) });
        (found != 0).then(|| (Matched(message), Status::read(0, &status)))
    }

    /// `MPI_Probe`, `MPI_Mprobe` and `MPI_Mrecv`, each with `MPI_STATUS_IGNORE`.
    pub fn probe_and_receive_without_status(self, buffer: &mut Buffer) {
        let (address, count, datatype) = buffer.target();
        let mut message = ffi::MPI_Message(ptr::null_mut());
        // SAFETY: as in `send`, and `MPI_Mprobe` sets the message.
        unsafe {
            must!(ffi::MPI_Probe(self.peer, self.tag, self.comm, ffi::RSMPI_STATUS_IGNORE));
            must!(ffi::MPI_Mprobe(self.peer, self.tag, self.comm, &mut message, ffi::RSMPI_STATUS_IGNORE));
            must!(ffi::MPI_Mrecv(address, count, datatype, &mut message, ffi::RSMPI_STATUS_IGNORE));
        }
    }
}
