//! NVIDIA's driver. Only [`Cuda::devices`] and [`Cuda::use_device`] initialise it: an MPI program does that itself, and
//! may choose its devices first.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::LazyLock;

use super::cuda_abi::*;
use super::driver::{Direction, Driver, Error, Event, Extent, Pitched, Place, Result, Stream};

/// The limit of every device so far. The driver refuses what is beyond its own.
const LONGEST_PITCH: usize = i32::MAX as usize;

pub struct Cuda {
    core: Core,
    dmabuf: Option<Dmabuf>,
    context_ids: Option<ContextIds>,
}

/// One `cuMemAlloc`. No other in this process ever has its id, though it may have its addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub id: u64,
    pub range: Range<usize>,
}

pub struct DeviceInfo {
    pub name: String,
    pub has_dmabuf: bool,
}

/// Calls a function of the core table. Each use's arguments are values, or pointers to locals that outlive the call.
macro_rules! call {
    ($cuda:expr, $name:ident($($argument:expr),*)) => {
        // SAFETY: see above. The driver checks handles and device addresses.
        $cuda.check(stringify!($name), unsafe { ($cuda.core.$name)($($argument),*) })
    };
}

fn out<T>(value: &mut T) -> *mut c_void {
    std::ptr::from_mut(value).cast()
}

impl Cuda {
    pub fn load() -> Result<&'static Self> {
        static LOADED: LazyLock<Result<Cuda>> = LazyLock::new(|| {
            // SAFETY: that is the driver's name, and it is leaked.
            unsafe {
                let library = libloading::Library::new(LIBRARY).map_err(|error| Error(error.to_string()))?;
                let library = Box::leak(Box::new(library));
                let core =
                    Core::find(library).map_err(|error| Error(format!("{error}; CUDA 11.1 or later is needed")))?;
                Ok(Cuda { core, dmabuf: Dmabuf::find(library).ok(), context_ids: ContextIds::find(library).ok() })
            }
        });
        LOADED.as_ref().map_err(Clone::clone)
    }

    fn check(&self, function: &str, status: Status) -> Result {
        if status == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: it gives a static string, or null.
        let name = unsafe {
            (self.core.cuGetErrorName)(status, &mut name);
            if name.is_null() { format!("error {status}") } else { CStr::from_ptr(name).to_string_lossy().into() }
        };
        Err(Error(format!("{} gave {name}", function.trim_end_matches("_v2"))))
    }

    /// Such as 12.4.
    pub fn version(&self) -> Result<String> {
        let mut version = 0;
        call!(self, cuDriverGetVersion(&mut version)).map(|()| format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    pub fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let mut count = 0;
        call!(self, cuInit(0))?;
        call!(self, cuDeviceGetCount(&mut count))?;
        let describe = |device| {
            let (mut name, mut has_dmabuf) = ([0u8; 256], 0);
            call!(self, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
            // An older driver does not know the question.
            _ = call!(self, cuDeviceGetAttribute(&mut has_dmabuf, DEVICE_DMA_BUF_SUPPORTED, device));
            let name = CStr::from_bytes_until_nul(&name).expect("the last byte is zero").to_string_lossy().into();
            Ok(DeviceInfo { name, has_dmabuf: has_dmabuf != 0 })
        };
        (0..count).map(describe).collect()
    }

    /// Makes a device's primary context this thread's. The devices are taken in turn.
    pub fn use_device(&self, number: usize) -> Result<Place> {
        let device = number.checked_rem(self.devices()?.len()).ok_or(Error("the driver has no device".into()))?;
        let place = self.primary_context(device as c_int)?;
        call!(self, cuCtxSetCurrent(place.0.get())).map(|()| place)
    }

    /// It is kept only if nobody else has it, so that the program's own release still ends it.
    fn primary_context(&self, device: c_int) -> Result<Place> {
        let (mut flags, mut active, mut context) = (0, 0, 0);
        call!(self, cuDevicePrimaryCtxGetState(device, &mut flags, &mut active))?;
        call!(self, cuDevicePrimaryCtxRetain(&mut context, device))?;
        if active != 0 {
            call!(self, cuDevicePrimaryCtxRelease_v2(device))?;
        }
        NonZeroUsize::new(context).map(Place).ok_or(Error("a device has no primary context".into()))
    }

    /// Each place must be as large as its attribute.
    fn ask<const N: usize>(&self, address: usize, attributes: [c_uint; N], places: [*mut c_void; N]) -> Option<()> {
        // SAFETY: both arrays have that length, and the callers' places are live.
        (unsafe { (self.core.cuPointerGetAttributes)(N as c_uint, attributes.as_ptr(), places.as_ptr(), address) } == 0)
            .then_some(())
    }

    /// The allocation that holds `bytes`, if another process or a card can be given it. Managed, pooled and mapped
    /// memory cannot: its pages may change while its id stays.
    pub(crate) fn shareable(&self, bytes: &Range<usize>) -> Option<Allocation> {
        let (mut id, mut start, mut len, mut capable) = (0u64, 0usize, 0usize, 0 as c_uint);
        let attributes = [POINTER_BUFFER_ID, POINTER_RANGE_START, POINTER_RANGE_SIZE, POINTER_IS_LEGACY_IPC_CAPABLE];
        self.ask(bytes.start, attributes, [out(&mut id), out(&mut start), out(&mut len), out(&mut capable)])?;
        (capable != 0 && bytes.end <= start + len).then_some(Allocation { id, range: start..start + len })
    }

    /// Makes the program's blocking copies finish before they return, since a peer or a card cannot wait for them.
    /// Those that have already returned may be unfinished, so it waits for the default stream too.
    pub(crate) fn synchronise_copies(&self, allocation: &Allocation) -> Result {
        call!(self, cuPointerSetAttribute(&1, POINTER_SYNC_MEMOPS, allocation.range.start))?;
        call!(self, cuStreamSynchronize(0))
    }

    pub(crate) fn export(&self, allocation: &Allocation) -> Result<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        call!(self, cuIpcGetMemHandle(&mut handle, allocation.range.start)).map(|()| handle)
    }

    /// Maps a peer's allocation, and gives its address here.
    pub(crate) fn open(&self, handle: IpcHandle) -> Result<usize> {
        let mut address = 0;
        call!(self, cuIpcOpenMemHandle_v2(&mut address, handle, IPC_LAZY_ENABLE_PEER_ACCESS)).map(|()| address)
    }

    pub(crate) fn close(&self, address: usize) -> Result {
        call!(self, cuIpcCloseMemHandle(address))
    }

    pub(crate) fn dmabuf(&self, pages: &Range<usize>) -> Result<OwnedFd> {
        let export = self.dmabuf.as_ref().ok_or(Error("the driver is older than CUDA 11.7".into()))?;
        let mut file = -1;
        // SAFETY: on success it has stored a new descriptor, which is ours to close.
        unsafe {
            let status =
                (export.cuMemGetHandleForAddressRange)(&mut file, pages.start, pages.len(), RANGE_HANDLE_DMA_BUF, 0);
            self.check("cuMemGetHandleForAddressRange", status).map(|()| OwnedFd::from_raw_fd(file))
        }
    }
}

impl Driver for &'static Cuda {
    fn locate(&self, address: usize) -> Option<Place> {
        let (mut memory, mut context, mut device) = (0 as c_uint, 0usize, 0 as c_int);
        let attributes = [POINTER_MEMORY_TYPE, POINTER_CONTEXT, POINTER_DEVICE_ORDINAL];
        // It fails until the program has initialised the driver, and so has any memory of the driver's.
        self.ask(address, attributes, [out(&mut memory), out(&mut context), out(&mut device)])?;
        match (memory, NonZeroUsize::new(context)) {
            (MEMORY_DEVICE, Some(context)) => Some(Place(context)),
            // Pools and mapped memory have no context. Their pages may be the host's and yet closed to the processor.
            (MEMORY_DEVICE | MEMORY_HOST, None) => self.primary_context(device.max(0)).ok(),
            _ => None,
        }
    }

    fn generation(&self, place: Place) -> u64 {
        let mut id = 0;
        // SAFETY: it stores one number, and checks the handle.
        self.context_ids.as_ref().map(|ids| unsafe { (ids.cuCtxGetId)(place.0.get(), &mut id) });
        id
    }

    fn enter(&self, place: Place) -> Result<bool> {
        let mut current = 0;
        call!(self, cuCtxGetCurrent(&mut current))?;
        if current == place.0.get() {
            Ok(false)
        } else {
            call!(self, cuCtxPushCurrent_v2(place.0.get())).map(|()| true)
        }
    }

    fn leave(&self) {
        _ = call!(self, cuCtxPopCurrent_v2(&mut 0));
    }

    fn new_stream(&self, _place: Place) -> Result<Stream> {
        let mut stream = 0;
        call!(self, cuStreamCreate(&mut stream, 0)).map(|()| Stream(stream))
    }

    fn new_event(&self, _place: Place) -> Result<Event> {
        let mut event = 0;
        call!(self, cuEventCreate(&mut event, EVENT_DISABLE_TIMING)).map(|()| Event(event))
    }

    unsafe fn pin(&self, _place: Place, address: usize, len: usize) -> Result {
        call!(self, cuMemHostRegister_v2(address, len, 0))
    }

    unsafe fn copy(&self, stream: Stream, _direction: Direction, to: usize, from: usize, len: usize) -> Result {
        call!(self, cuMemcpyAsync(to, from, len, stream.0))
    }

    unsafe fn copy_strided(&self, stream: Stream, to: Pitched, from: Pitched, extent: Extent) -> bool {
        let memory_type = MEMORY_UNIFIED;
        let flat = |it: Pitched| Side2d { memory_type, device: it.address, pitch: it.pitch, ..Side2d::default() };
        let deep = |Pitched { address: device, pitch, slice_rows: height }| Side3d {
            memory_type,
            device,
            pitch,
            height,
            ..Side3d::default()
        };
        match extent {
            _ if to.pitch.max(from.pitch) > LONGEST_PITCH => false,
            [width, height, 1] => {
                let copy = Strided { from: flat(from), to: flat(to), extent: [width, height] };
                call!(self, cuMemcpy2DAsync_v2(&copy, stream.0)).is_ok()
            }
            _ => call!(self, cuMemcpy3DAsync_v2(&Strided { from: deep(from), to: deep(to), extent }, stream.0)).is_ok(),
        }
    }

    fn record(&self, event: Event, stream: Stream) -> Result {
        call!(self, cuEventRecord(event.0, stream.0))
    }

    fn has_happened(&self, event: Event) -> Result<bool> {
        // SAFETY: the driver checks the handle.
        match unsafe { (self.core.cuEventQuery)(event.0) } {
            ERROR_NOT_READY => Ok(false),
            status => self.check("cuEventQuery", status).map(|()| true),
        }
    }

    fn wait(&self, event: Event) -> Result {
        call!(self, cuEventSynchronize(event.0))
    }

    fn drain(&self, stream: Stream, _spare: Event) -> Result {
        call!(self, cuStreamSynchronize(stream.0))
    }
}

/// Memory of our own in the thread's context, for tools.
pub struct Owned {
    cuda: &'static Cuda,
    address: usize,
    len: usize,
}

impl Owned {
    pub fn new(cuda: &'static Cuda, content: &[u8]) -> Result<Self> {
        let mut address = 0;
        call!(cuda, cuMemAlloc_v2(&mut address, content.len().max(1)))?;
        let owned = Self { cuda, address, len: content.len() };
        owned.copy(address, content.as_ptr().expose_provenance()).map(|()| owned)
    }

    pub fn range(&self) -> Range<usize> {
        self.address..self.address + self.len
    }

    pub fn content(&self) -> Result<Vec<u8>> {
        let mut content = vec![0u8; self.len];
        self.copy(content.as_mut_ptr().expose_provenance(), self.address).map(|()| content)
    }

    fn copy(&self, to: usize, from: usize) -> Result {
        if self.len > 0 {
            call!(self.cuda, cuMemcpy(to, from, self.len))?;
        }
        call!(self.cuda, cuStreamSynchronize(0))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        _ = call!(self.cuda, cuMemFree_v2(self.address));
    }
}
