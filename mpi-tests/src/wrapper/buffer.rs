//! Memory that is large enough for its layout, between guard zones. `MPI_Pack` and `MPI_Unpack` say what it must hold.

use std::{
    ffi::c_void,
    ops::{Deref, DerefMut},
};

use mpi::{Address, ffi};

use super::{Datatype, Pages, int};
use crate::pattern::{self, BLANK};

/// Wider than any vector store or cache line that a copy could overshoot by.
const GUARD: usize = 256;

/// A count of elements of one type.
#[derive(Clone)]
pub struct Layout {
    datatype: Datatype,
    count: usize,
}

impl Datatype {
    pub fn times(&self, count: usize) -> Layout {
        Layout { datatype: self.clone(), count }
    }
}

impl Layout {
    pub fn bytes(len: usize) -> Self {
        Datatype::byte().times(len)
    }

    /// `len` bytes in runs of `run`, one every `stride` bytes.
    pub fn strided(len: usize, run: usize, stride: i32) -> Self {
        assert!(len.is_multiple_of(run), "{len} bytes are not whole runs of {run}");
        Datatype::byte().vector(len / run, run, stride).times(1)
    }

    pub fn size(&self) -> usize {
        self.datatype.size() * self.count
    }

    /// The memory that it needs, guards included.
    pub fn footprint(&self) -> usize {
        let span = self.datatype.span(self.count);
        (span.end - span.start) as usize + 2 * GUARD
    }

    pub fn blank(&self) -> Buffer {
        self.over(Memory::Heap(vec![BLANK; self.footprint()]))
    }

    /// A buffer whose message is the pattern of `seed`, with blank gaps.
    pub fn filled(&self, seed: usize) -> Buffer {
        let mut buffer = self.blank();
        buffer.fill(seed);
        buffer
    }

    /// A buffer in `pages`, whose contents stay as they are.
    pub fn in_pages(&self, pages: Pages) -> Buffer {
        self.over(Memory::Mapped(pages))
    }

    fn over(&self, memory: Memory) -> Buffer {
        assert!(memory.len() >= self.footprint());
        let origin = GUARD as Address - self.datatype.span(self.count).start;
        Buffer { memory, origin, layout: self.clone(), absolute: None }
    }
}

enum Memory {
    Heap(Vec<u8>),
    Mapped(Pages),
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(pages) => pages,
        }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(pages) => pages,
        }
    }
}

pub struct Buffer {
    memory: Memory,
    /// Where displacement 0 lies, from the start of the memory. It may be outside it.
    origin: Address,
    layout: Layout,
    /// The layout at its absolute address, for calls that pass `MPI_BOTTOM`.
    absolute: Option<Datatype>,
}

impl Buffer {
    /// Makes MPI calls name this buffer as `MPI_BOTTOM` and a type of absolute addresses.
    pub fn at_bottom(mut self) -> Self {
        let address = self.memory.as_ptr().expose_provenance() as Address + self.origin;
        self.absolute = Some(self.layout.datatype.hindexed(&[(self.layout.count, address)]));
        self
    }

    /// Offers MPI only the first `count` elements. The rest becomes guard zone.
    pub fn shortened(mut self, count: usize) -> Self {
        assert!(count <= self.layout.count && self.absolute.is_none());
        self.layout.count = count;
        self
    }

    /// The memory between the guards, gaps included.
    pub fn span(&self) -> &[u8] {
        &self.memory[GUARD..self.layout.footprint() - GUARD]
    }

    pub fn span_mut(&mut self) -> &mut [u8] {
        let end = self.layout.footprint() - GUARD;
        &mut self.memory[GUARD..end]
    }

    /// All of the memory, guards included.
    pub fn memory(&self) -> &[u8] {
        &self.memory
    }

    pub fn into_pages(self) -> Pages {
        let Memory::Mapped(pages) = self.memory else { panic!("this buffer is on the heap") };
        pages
    }

    pub fn clear(&mut self) {
        self.memory.fill(BLANK);
    }

    pub fn fill(&mut self, seed: usize) {
        if self.layout.datatype.is_derived() {
            self.unpack(&pattern::generate(self.layout.size(), seed));
        } else {
            pattern::fill(self.span_mut(), seed);
        }
    }

    /// The message that sending this buffer must give.
    pub fn pack(&self) -> Vec<u8> {
        let mut packed = vec![0_u8; self.layout.size()];
        let (address, count, datatype) = self.source();
        let (out, len) = (packed.as_mut_ptr().cast(), int(packed.len()));
        // SAFETY: the memory covers the layout, and `packed` has `len` bytes.
        must!(unsafe { ffi::MPI_Pack(address, count, datatype, out, len, &mut 0, ffi::RSMPI_COMM_SELF) });
        packed
    }

    fn unpack(&mut self, packed: &[u8]) {
        let (address, count, datatype) = self.target();
        let (source, len) = (packed.as_ptr().cast(), int(packed.len()));
        // SAFETY: the memory covers the layout, and `packed` has `len` bytes.
        must!(unsafe { ffi::MPI_Unpack(source, len, &mut 0, address, count, datatype, ffi::RSMPI_COMM_SELF) });
    }

    /// Checks that the first `len` bytes of the layout hold the pattern of `seed`, and that all else is blank.
    #[track_caller]
    pub fn assert_holds(&self, len: usize, seed: usize) {
        if self.layout.datatype.is_derived() {
            return self.assert_holds_message(pattern::generate(len, seed));
        }
        pattern::assert_filled(&self.span()[..len], seed);
        pattern::assert_blank(&self.memory[..GUARD], "before the message");
        pattern::assert_blank(&self.memory[GUARD + len..], "after the message");
    }

    /// Checks that the layout begins with `message`, and that all else is blank.
    #[track_caller]
    pub fn assert_holds_message(&self, mut message: Vec<u8>) {
        assert!(message.len() <= self.layout.size());
        message.resize(self.layout.size(), BLANK);
        let memory = Memory::Heap(vec![BLANK; self.memory.len()]);
        let mut expected = Buffer { memory, origin: self.origin, layout: self.layout.clone(), absolute: None };
        expected.unpack(&message);
        pattern::assert_same(&self.memory, &expected.memory);
    }

    pub(super) fn release_type(&mut self) {
        (self.layout, self.absolute, self.origin) = (Layout::bytes(0), None, 0);
    }

    /// The first three arguments of a call that reads the buffer.
    pub(super) fn source(&self) -> (*mut c_void, i32, ffi::MPI_Datatype) {
        self.arguments(self.memory.as_ptr().cast_mut())
    }

    /// The first three arguments of a call that writes it.
    pub(super) fn target(&mut self) -> (*mut c_void, i32, ffi::MPI_Datatype) {
        let start = self.memory.as_mut_ptr();
        self.arguments(start)
    }

    fn arguments(&self, start: *mut u8) -> (*mut c_void, i32, ffi::MPI_Datatype) {
        match &self.absolute {
            Some(datatype) => (std::ptr::null_mut(), 1, datatype.raw()),
            None => (start.wrapping_offset(self.origin).cast(), int(self.layout.count), self.layout.datatype.raw()),
        }
    }
}
