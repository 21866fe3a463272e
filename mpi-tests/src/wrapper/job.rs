//! Calls about the job and its communicators.

use std::{
    ffi::{CStr, c_char, c_void},
    ptr,
};

use mpi::{
    ffi,
    raw::FromRaw,
    topology::{InterCommunicator, SimpleCommunicator},
    traits::*,
};

use super::int;

/// The head of Open MPI's `mca_base_component_t`, which is the same in 4.1 and 5.
#[repr(C)]
struct Component {
    mca_version: [i32; 3],
    project: [c_char; 16],
    project_version: [i32; 3],
    framework: [c_char; 32],
    framework_version: [i32; 3],
    name: [c_char; 64],
}

/// The PML that Open MPI chose and, under cm, the MTL: `ob1` or `cm/rustmx`, for instance.
pub fn layer() -> String {
    // SAFETY: MPI is initialised, so the first symbol is a component, and under cm the second points to one.
    unsafe {
        let symbol = |name: &CStr| {
            ptr::NonNull::new(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())).expect("this is not Open MPI").as_ptr()
        };
        let name = |component: *const Component| CStr::from_ptr((*component).name.as_ptr()).to_string_lossy();
        match name(symbol(c"mca_pml_base_selected_component").cast()) {
            pml if pml == "cm" => format!("cm/{}", name(*symbol(c"ompi_mtl_base_selected_component").cast())),
            pml => pml.into_owned(),
        }
    }
}

pub fn fortran_handle(comm: &SimpleCommunicator) -> i32 {
    // SAFETY: a live communicator.
    unsafe { ffi::RSMPI_Comm_c2f(comm.as_raw()) }
}

/// Makes errors return, also on the communicators derived later.
pub fn return_errors() {
    // SAFETY: predefined handles.
    unsafe {
        must!(ffi::MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, ffi::RSMPI_ERRORS_RETURN));
        must!(ffi::MPI_Comm_set_errhandler(ffi::RSMPI_COMM_SELF, ffi::RSMPI_ERRORS_RETURN));
    }
}

pub fn tag_upper_bound() -> i32 {
    let (mut value, mut found) = (ptr::null::<i32>(), 0);
    // SAFETY: the attribute is a pointer to an `int` that lives as long as MPI.
    unsafe {
        let out = (&raw mut value).cast();
        must!(ffi::MPI_Comm_get_attr(ffi::RSMPI_COMM_WORLD, ffi::MPI_TAG_UB as i32, out, &mut found));
        assert!(found != 0, "MPI_TAG_UB is not set");
        *value
    }
}

/// Joins `local`, led by its rank 0, to the group that world rank `remote_leader` leads.
pub fn intercommunicator(local: &SimpleCommunicator, remote_leader: i32) -> InterCommunicator {
    let mut raw = ffi::MPI_Comm(ptr::null_mut());
    // SAFETY: `local` is live, and nothing else owns the new handle.
    unsafe {
        must!(ffi::MPI_Intercomm_create(local.as_raw(), 0, ffi::RSMPI_COMM_WORLD, remote_leader, 0, &mut raw));
        InterCommunicator::from_raw(raw)
    }
}

/// Runs `body` with room for buffered sends of `bytes` in all, spread over `messages`.
pub fn with_attached_buffer(messages: usize, bytes: usize, body: impl FnOnce()) {
    let mut room = vec![0_u8; bytes + messages * ffi::MPI_BSEND_OVERHEAD as usize];
    // SAFETY: `room` outlives the detach below, since a panic ends the process without unwinding.
    must!(unsafe { ffi::MPI_Buffer_attach(room.as_mut_ptr().cast(), int(room.len())) });
    body();
    step!("MPI_Buffer_detach");
    let mut address = ptr::null_mut::<c_void>();
    // SAFETY: the first argument receives a pointer.
    must!(unsafe { ffi::MPI_Buffer_detach((&raw mut address).cast(), &mut 0) });
    // A detach that returned too early now delivers zeros.
    room.fill(0);
    std::hint::black_box(room);
}

/// A communicator on its way to another thread.
pub struct Movable(SimpleCommunicator);

// SAFETY: `new` has checked that any thread may call MPI.
unsafe impl Send for Movable {}

impl Movable {
    pub fn new(comm: SimpleCommunicator) -> Self {
        assert_eq!(mpi::environment::threading_support(), mpi::Threading::Multiple);
        Self(comm)
    }

    pub fn take(self) -> SimpleCommunicator {
        self.0
    }
}
