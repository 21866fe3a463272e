//! Finds the two libraries and their functions.

use crate::abi::*;
use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

/// The loader's own words, which name the file.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(String);

impl From<libloading::Error> for LoadError {
    fn from(error: libloading::Error) -> Self {
        Self(error.to_string())
    }
}

macro_rules! functions {
    ($table:ident { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        pub(crate) struct $table { $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)* }

        impl $table {
            fn find(library: &libloading::Library) -> Result<Self, LoadError> {
                // SAFETY: the types are those of rdma-core's headers, and a table is kept only with its library.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* }) }
            }
        }
    };
}

functions!(Verbs {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_fork_init() -> c_int;
    ibv_dofork_range(*mut c_void, usize) -> c_int;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_gid(*mut ibv_context, u8, c_int, *mut [u64; 2]) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_cq(*mut ibv_context, u32, *mut c_void, *mut c_void, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
});

// Absent before rdma-core 35.
functions!(ForkStatus {
    ibv_is_fork_initialized() -> u32;
});

// Absent before rdma-core 34.
functions!(Dmabuf {
    ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, u32) -> *mut ibv_mr;
});

// Absent before rdma-core 20.
functions!(Devx {
    mlx5dv_devx_general_cmd(*mut ibv_context, *const u8, usize, *mut u8, usize) -> c_int;
});

functions!(Mlx5 {
    mlx5dv_is_supported(*mut ibv_device) -> bool;
    mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int;
    mlx5dv_create_cq(*mut ibv_context, *mut ibv_cq_init_attr_ex, *mut mlx5dv_cq_init_attr) -> *mut ibv_cq;
    mlx5dv_create_qp(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut mlx5dv_qp_init_attr) -> *mut ibv_qp;
});

/// libibverbs, and libmlx5 if it is there.
pub struct Library {
    folder: Option<PathBuf>,
    pub(crate) verbs: Verbs,
    pub(crate) mlx5: Result<Mlx5, LoadError>,
    pub(crate) dmabuf: Option<Dmabuf>,
    pub(crate) devx: Option<Devx>,
    copies_on_fork: bool,
    /// Dropping either would unload it. Even a libmlx5 that lacks a function has registered its provider.
    _files: (libloading::Library, Option<libloading::Library>),
}

impl Library {
    /// Loads from `folder`, or else from the usual search path. The libraries are never unloaded,
    /// since their providers register themselves for the life of the process.
    pub fn load(folder: Option<&Path>) -> Result<&'static Self, LoadError> {
        static LOADED: Mutex<Vec<&'static Library>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(library) = loaded.iter().find(|library| library.folder.as_deref() == folder) {
            return Ok(library);
        }
        let file = open(folder, "libibverbs.so.1")?;
        let verbs = Verbs::find(&file)?;
        // SAFETY: neither call has an argument or a precondition.
        let copies_on_fork = unsafe {
            let unneeded =
                ForkStatus::find(&file).is_ok_and(|fork| (fork.ibv_is_fork_initialized)() == IBV_FORK_UNNEEDED);
            if !unneeded {
                // This fails if another library has already registered memory, and nothing else can then be done.
                (verbs.ibv_fork_init)();
            }
            unneeded
        };
        let mlx5_file = open(folder, "libmlx5.so.1");
        let mlx5 = mlx5_file.as_ref().map_err(LoadError::clone).and_then(Mlx5::find);
        let folder = folder.map(Path::to_owned);
        let (dmabuf, devx) = (Dmabuf::find(&file).ok(), mlx5_file.as_ref().ok().and_then(|file| Devx::find(file).ok()));
        let _files = (file, mlx5_file.ok());
        let library = Box::leak(Box::new(Self { folder, verbs, mlx5, dmabuf, devx, copies_on_fork, _files }));
        loaded.push(library);
        Ok(library)
    }

    /// Whether the kernel gives a forked child its own copy of pinned pages. If not, libibverbs has
    /// been told to keep all that it registers out of children.
    pub fn copies_on_fork(&self) -> bool {
        self.copies_on_fork
    }

    /// Why libmlx5 could not be loaded.
    pub fn mlx5_error(&self) -> Option<&LoadError> {
        self.mlx5.as_ref().err()
    }
}

fn open(folder: Option<&Path>, name: &str) -> Result<libloading::Library, LoadError> {
    // SAFETY: the constructors of rdma-core's libraries only register providers.
    Ok(unsafe { libloading::Library::new(folder.unwrap_or(Path::new("")).join(name)) }?)
}
