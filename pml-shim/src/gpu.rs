//! The C half's calls that choose a GPU's driver, and ask it where a buffer lies.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::num::NonZeroUsize;

use rustmx_memory::gpu::{self, Backend, Choice, Cuda, Direction, Driver, Error, Event, Place, Stream};

use crate::lifecycle::settings;

/// Open MPI 5's accelerator framework. Each function returns Open MPI's code, which is negative for a failure.
#[repr(C)]
pub struct Accelerator {
    /// Positive if it is.
    pub is_on_gpu: extern "C" fn(address: usize) -> c_int,
    pub new_stream: extern "C" fn(stream: &mut usize) -> c_int,
    pub new_event: extern "C" fn(event: &mut usize) -> c_int,
    pub pin: unsafe extern "C" fn(address: usize, len: usize) -> c_int,
    pub copy:
        unsafe extern "C" fn(stream: usize, to: usize, to_gpu: bool, from: usize, from_gpu: bool, len: usize) -> c_int,
    pub record: extern "C" fn(event: usize, stream: usize) -> c_int,
    /// Positive if it has.
    pub has_happened: extern "C" fn(event: usize) -> c_int,
}

fn check(what: &str, code: c_int) -> Result<bool, Error> {
    if code < 0 { Err(Error(format!("Open MPI's accelerator could not {what} (error {code})"))) } else { Ok(code > 0) }
}

/// The framework does not tell its devices apart, so they are all one place.
impl Driver for &'static Accelerator {
    fn locate(&self, address: usize) -> Option<Place> {
        ((self.is_on_gpu)(address) > 0).then_some(Place(NonZeroUsize::MIN))
    }

    fn new_stream(&self, _place: Place) -> Result<Stream, Error> {
        let mut stream = 0;
        check("make a stream", (self.new_stream)(&mut stream)).map(|_| Stream(stream))
    }

    fn new_event(&self, _place: Place) -> Result<Event, Error> {
        let mut event = 0;
        check("make an event", (self.new_event)(&mut event)).map(|_| Event(event))
    }

    unsafe fn pin(&self, _place: Place, address: usize, len: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        check("pin memory", unsafe { (self.pin)(address, len) }).map(drop)
    }

    unsafe fn copy(
        &self,
        stream: Stream,
        direction: Direction,
        to: usize,
        from: usize,
        len: usize,
    ) -> Result<(), Error> {
        let (to_gpu, from_gpu) = (direction != Direction::ToHost, direction != Direction::ToGpu);
        // SAFETY: the caller's promise.
        check("start a copy", unsafe { (self.copy)(stream.0, to, to_gpu, from, from_gpu, len) }).map(drop)
    }

    fn record(&self, event: Event, stream: Stream) -> Result<(), Error> {
        check("record an event", (self.record)(event.0, stream.0)).map(drop)
    }

    fn has_happened(&self, event: Event) -> Result<bool, Error> {
        check("finish a copy", (self.has_happened)(event.0))
    }
}

/// Says whether buffers may be on a GPU. `vendor` is Open MPI's name for its GPU support, such as `cuda` or `rocm`, and
/// `accelerator` is null before Open MPI 5.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_start_gpus(
    texts: *const *const c_char,
    vendor: *const c_char,
    accelerator: Option<&'static Accelerator>,
) -> bool {
    // SAFETY: the caller's strings.
    let (settings, vendor) = unsafe { (settings(texts, |_| true), CStr::from_ptr(vendor).to_string_lossy()) };
    let options = settings.expect("the engine has started with them").gpu;
    let cuda = match (options.choice, accelerator) {
        (Choice::None, _) => return false,
        (Choice::Accelerator, Some(_)) => Err(Error("mtl_rustmx_gpu says so".into())),
        _ if vendor == "cuda" => Cuda::load(),
        _ => Err(Error(format!("it has chosen {vendor}"))),
    };
    let backend = match (cuda, accelerator) {
        (Ok(cuda), _) => {
            tracing::info!("GPU buffers go through NVIDIA's driver");
            Backend::Cuda(cuda)
        }
        (Err(why), Some(accelerator)) => {
            tracing::info!("GPU buffers are staged through Open MPI's accelerator framework: {why}");
            Backend::Other(Box::new(accelerator))
        }
        (Err(why), None) => {
            tracing::info!("every buffer is taken to be the host's: {why}");
            return false;
        }
    };
    gpu::start(backend, options);
    true
}

/// Zero for memory that the processor may use. It needs no lock.
#[unsafe(no_mangle)]
pub extern "C" fn rustmx_locate(address: *const u8) -> usize {
    gpu::locate(address.addr()).map_or(0, |place| place.0.get())
}
