//! The parts of NVIDIA's driver API that we use, found at run time.

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Zero is success.
pub type Status = c_uint;

pub const LIBRARY: &str = "libcuda.so.1";

pub const ERROR_NOT_READY: Status = 600;

pub const MEMORY_HOST: c_uint = 1;
pub const MEMORY_DEVICE: c_uint = 2;
pub const MEMORY_UNIFIED: c_uint = 4;

pub const POINTER_CONTEXT: c_uint = 1;
pub const POINTER_MEMORY_TYPE: c_uint = 2;
pub const POINTER_SYNC_MEMOPS: c_uint = 6;
pub const POINTER_BUFFER_ID: c_uint = 7;
pub const POINTER_DEVICE_ORDINAL: c_uint = 9;
pub const POINTER_IS_LEGACY_IPC_CAPABLE: c_uint = 10;
pub const POINTER_RANGE_START: c_uint = 11;
pub const POINTER_RANGE_SIZE: c_uint = 12;

pub const DEVICE_DMA_BUF_SUPPORTED: c_uint = 124;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const IPC_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
pub const RANGE_HANDLE_DMA_BUF: c_uint = 1;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// Half of a `CUDA_MEMCPY2D`.
#[derive(Default)]
#[repr(C)]
pub struct Side2d {
    pub origin: [usize; 2],
    pub memory_type: c_uint,
    pub host: usize,
    pub device: usize,
    pub array: usize,
    pub pitch: usize,
}

/// Half of a `CUDA_MEMCPY3D`.
#[derive(Default)]
#[repr(C)]
pub struct Side3d {
    pub origin_and_level: [usize; 4],
    pub memory_type: c_uint,
    pub host: usize,
    pub device: usize,
    pub array: usize,
    pub reserved: usize,
    pub pitch: usize,
    pub height: usize,
}

#[repr(C)]
pub struct Strided<Side, const DIMENSIONS: usize> {
    pub from: Side,
    pub to: Side,
    pub extent: [usize; DIMENSIONS],
}

macro_rules! functions {
    ($table:ident { $($name:ident($($argument:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub struct $table { $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)* }

        impl $table {
            /// # Safety
            /// The library is NVIDIA's driver, and is never unloaded.
            pub unsafe fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are those of cuda.h, with handles and device addresses as words.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}

functions!(Core {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(Status, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_uint, c_int);
    cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int);
    cuDevicePrimaryCtxRetain(*mut usize, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxGetCurrent(*mut usize);
    cuCtxSetCurrent(usize);
    cuCtxPushCurrent_v2(usize);
    cuCtxPopCurrent_v2(*mut usize);
    cuPointerGetAttributes(c_uint, *const c_uint, *const *mut c_void, usize);
    cuPointerSetAttribute(*const c_uint, c_uint, usize);
    cuMemAlloc_v2(*mut usize, usize);
    cuMemFree_v2(usize);
    cuMemHostRegister_v2(usize, usize, c_uint);
    cuMemcpy(usize, usize, usize);
    cuMemcpyAsync(usize, usize, usize, usize);
    cuMemcpy2DAsync_v2(*const Strided<Side2d, 2>, usize);
    cuMemcpy3DAsync_v2(*const Strided<Side3d, 3>, usize);
    cuStreamCreate(*mut usize, c_uint);
    cuStreamSynchronize(usize);
    cuEventCreate(*mut usize, c_uint);
    cuEventRecord(usize, usize);
    cuEventQuery(usize);
    cuEventSynchronize(usize);
    cuIpcGetMemHandle(*mut IpcHandle, usize);
    cuIpcOpenMemHandle_v2(*mut usize, IpcHandle, c_uint);
    cuIpcCloseMemHandle(usize);
});

// From CUDA 11.7.
functions!(Dmabuf {
    cuMemGetHandleForAddressRange(*mut c_int, usize, usize, c_uint, u64);
});

// From CUDA 12.0.
functions!(ContextIds {
    cuCtxGetId(usize, *mut u64);
});
