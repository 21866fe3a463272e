//! What staging needs of a GPU's driver.

use std::num::NonZeroUsize;

/// Where memory lies, in the driver's own terms: for CUDA, a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place(pub NonZeroUsize);

#[derive(Clone, Copy, Debug)]
pub struct Stream(pub usize);

#[derive(Clone, Copy, Debug)]
pub struct Event(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToHost,
    ToGpu,
    Between,
}

/// The call that failed, and what it gave.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T = ()> = std::result::Result<T, Error>;

/// One side of a strided copy.
#[derive(Clone, Copy, Debug)]
pub struct Pitched {
    pub address: usize,
    /// Bytes from one row to the next.
    pub pitch: usize,
    /// Rows from one slice to the next.
    pub slice_rows: usize,
}

/// Bytes in a row, rows in a slice, and slices.
pub type Extent = [usize; 3];

/// Streams and events are made and used between `enter` and `leave`, but may be waited for anywhere.
pub trait Driver: Send + Sync {
    /// `None` for memory that the processor may use.
    fn locate(&self, address: usize) -> Option<Place>;

    /// Changes when the program resets a place, which ends its streams, events and mappings.
    fn generation(&self, _place: Place) -> u64 {
        0
    }

    /// Makes `place` this thread's, and says whether `leave` must undo that.
    fn enter(&self, _place: Place) -> Result<bool> {
        Ok(false)
    }

    fn leave(&self) {}

    /// Its copies start after the program's earlier work on the default stream, as those of Open MPI do.
    fn new_stream(&self, place: Place) -> Result<Stream>;

    fn new_event(&self, place: Place) -> Result<Event>;

    /// # Safety
    /// The host memory stays mapped for as long as the place lasts.
    unsafe fn pin(&self, place: Place, address: usize, len: usize) -> Result;

    /// # Safety
    /// Both ranges stay valid, and `to` otherwise unused, until the copy has finished.
    unsafe fn copy(&self, stream: Stream, direction: Direction, to: usize, from: usize, len: usize) -> Result;

    /// Like `copy`, between host and GPU. After `false` nothing has been asked for, and the caller copies less at a time.
    ///
    /// # Safety
    /// As for `copy`.
    unsafe fn copy_strided(&self, _stream: Stream, _to: Pitched, _from: Pitched, _extent: Extent) -> bool {
        false
    }

    fn record(&self, event: Event, stream: Stream) -> Result;

    fn has_happened(&self, event: Event) -> Result<bool>;

    fn wait(&self, event: Event) -> Result {
        while !self.has_happened(event)? {
            std::hint::spin_loop();
        }
        Ok(())
    }

    /// Waits for all that the stream has been asked. It may use `spare`.
    fn drain(&self, stream: Stream, spare: Event) -> Result {
        self.record(spare, stream).and_then(|()| self.wait(spare))
    }
}

/// Ends the process if a copy has failed. A frame that is being filled cannot be taken back, and must not carry wrong bytes.
pub fn vital<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        tracing::error!(
            "cannot copy GPU memory: {error}. An earlier kernel may have faulted, or the buffer may be freed or too short"
        );
        std::process::abort()
    })
}
