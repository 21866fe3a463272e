//! Requests that own their buffers, matched messages, and statuses.

use std::{mem, ptr, sync::Mutex};

use mpi::ffi;

use super::{Buffer, int};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Status {
    pub source: i32,
    pub tag: i32,
    pub bytes: usize,
    pub cancelled: bool,
    /// The MPI error class.
    pub error: u32,
}

impl Status {
    /// The status of a message that arrived whole.
    pub fn of(source: i32, tag: i32, bytes: usize) -> Self {
        Self { source, tag, bytes, cancelled: false, error: ffi::MPI_SUCCESS }
    }

    /// A status full of nonsense, so that a field which MPI leaves unset shows.
    pub(super) fn unset(cancelled: bool) -> ffi::MPI_Status {
        ffi::MPI_Status { MPI_SOURCE: -77, MPI_TAG: -77, MPI_ERROR: 0, _cancelled: cancelled.into(), _ucount: 77 }
    }

    /// What a call said, by its return code and its status.
    pub(super) fn read(code: i32, raw: &ffi::MPI_Status) -> Self {
        let (mut bytes, mut cancelled, mut class) = (0, 0, 0);
        // SAFETY: these calls read `raw` and write the integers.
        unsafe {
            must!(ffi::MPI_Get_elements_x(raw, ffi::RSMPI_UINT8_T, &mut bytes));
            must!(ffi::MPI_Test_cancelled(raw, &mut cancelled));
            must!(ffi::MPI_Error_class(code, &mut class));
        }
        let (source, tag) = (raw.MPI_SOURCE, raw.MPI_TAG);
        Self { source, tag, bytes: bytes as usize, cancelled: cancelled != 0, error: class as u32 }
    }
}

/// Dropping an active request frees it and leaks its buffer, which MPI may still use.
pub struct Request {
    raw: ffi::MPI_Request,
    buffer: Option<Buffer>,
    active: bool,
}

impl Request {
    /// Takes the request that `create` writes for `buffer`.
    pub(super) fn new(buffer: Buffer, active: bool, create: impl FnOnce(&mut ffi::MPI_Request) -> i32) -> Self {
        let mut raw = ffi::MPI_Request(ptr::null_mut());
        must!(create(&mut raw));
        Self { raw, buffer: Some(buffer), active }
    }

    pub fn start(&mut self) {
        assert!(!mem::replace(&mut self.active, true));
        // SAFETY: the request is inactive, and its buffer is ours.
        must!(unsafe { ffi::MPI_Start(&mut self.raw) });
    }

    pub fn start_all(requests: &mut [Self]) {
        let mut handles: Vec<_> = requests.iter().map(|request| request.raw).collect();
        assert!(requests.iter().all(|request| !request.active));
        // SAFETY: as in `start`, for each.
        must!(unsafe { ffi::MPI_Startall(int(handles.len()), handles.as_mut_ptr()) });
        for (request, raw) in requests.iter_mut().zip(handles) {
            (request.raw, request.active) = (raw, true);
        }
    }

    pub fn cancel(&mut self) {
        // SAFETY: the handle is live, or null, which MPI refuses.
        must!(unsafe { ffi::MPI_Cancel(&mut self.raw) });
    }

    /// Whether the request is complete. It stays active.
    pub fn is_complete(&self) -> bool {
        let mut done = 0;
        // SAFETY: the handle is live or null.
        must!(unsafe { ffi::MPI_Request_get_status(self.raw, &mut done, ffi::RSMPI_STATUS_IGNORE) });
        done != 0
    }

    pub fn wait(&mut self) -> Status {
        let mut status = Status::unset(true);
        // SAFETY: the handle is live or null.
        let code = unsafe { ffi::MPI_Wait(&mut self.raw, &mut status) };
        self.active = false;
        Status::read(code, &status)
    }

    /// Waits for a request that must succeed, and must not have been cancelled.
    #[track_caller]
    pub fn finish(&mut self) {
        let status = self.wait();
        assert!(status.error == ffi::MPI_SUCCESS && !status.cancelled, "a request ended with {status:?}");
    }

    /// Waits for requests that must all succeed.
    pub fn wait_all(requests: &mut [Self]) -> Vec<Status> {
        let mut handles: Vec<_> = requests.iter().map(|request| request.raw).collect();
        let mut statuses = vec![Status::unset(true); requests.len()];
        // SAFETY: both arrays have the length given, and each handle is live or null.
        must!(unsafe { ffi::MPI_Waitall(int(handles.len()), handles.as_mut_ptr(), statuses.as_mut_ptr()) });
        for (request, raw) in requests.iter_mut().zip(handles) {
            (request.raw, request.active) = (raw, false);
        }
        statuses.iter().map(|status| Status::read(0, status)).collect()
    }

    /// Lets go of the buffer's datatype, which frees it unless a clone lives. Only `memory()` stays meaningful.
    pub fn release_type(&mut self) {
        self.buffer.as_mut().unwrap().release_type();
    }

    pub fn buffer(&self) -> &Buffer {
        assert!(!self.active, "MPI is using the buffer");
        self.buffer.as_ref().unwrap()
    }

    pub fn fill(&mut self, seed: usize) {
        assert!(!self.active, "MPI is using the buffer");
        self.buffer.as_mut().unwrap().fill(seed);
    }

    pub fn clear(&mut self) {
        assert!(!self.active, "MPI is using the buffer");
        self.buffer.as_mut().unwrap().clear();
    }

    /// Waits, and gives the buffer back.
    pub fn complete(mut self) -> (Status, Buffer) {
        (self.wait(), self.buffer.take().unwrap())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.active {
            // Still reachable, so that memcheck reports only what MPI leaks.
            static ABANDONED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
            ABANDONED.lock().unwrap().push(Box::into_raw(Box::new(self.buffer.take())) as usize);
        }
        // SAFETY: the handle is ours, and a buffer that MPI may still use was leaked above.
        unsafe {
            if self.raw != ffi::RSMPI_REQUEST_NULL {
                must!(ffi::MPI_Request_free(&mut self.raw));
            }
        }
    }
}

/// A message that a matched probe took out of the queue.
pub struct Matched(pub(super) ffi::MPI_Message);

impl Matched {
    pub fn mrecv(mut self, buffer: &mut Buffer) -> Status {
        let (address, count, datatype) = buffer.target();
        let mut status = Status::unset(true);
        // SAFETY: the message is live, and the buffer covers its layout.
        let code = unsafe { ffi::MPI_Mrecv(address, count, datatype, &mut self.0, &mut status) };
        assert!(code != 0 || self.is_null(), "MPI_Mrecv left the message handle set");
        Status::read(code, &status)
    }

    pub fn imrecv(mut self, mut buffer: Buffer) -> Request {
        let (address, count, datatype) = buffer.target();
        // SAFETY: the message is live, and the request keeps the buffer.
        let start = |raw: &mut _| unsafe { ffi::MPI_Imrecv(address, count, datatype, &mut self.0, raw) };
        let request = Request::new(buffer, true, start);
        assert!(self.is_null(), "MPI_Imrecv left the message handle set");
        request
    }

    fn is_null(&self) -> bool {
        // SAFETY: a constant.
        self.0 == unsafe { ffi::RSMPI_MESSAGE_NULL }
    }
}
