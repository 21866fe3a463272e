//! Devices, and an open device with its protection domain.

use crate::Library;
use crate::abi::*;
use crate::handle::{Handle, check};
use std::collections::VecDeque;
use std::ffi::{CStr, OsStr, c_char};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

struct DeviceList {
    library: &'static Library,
    devices: Handle<*mut ibv_device>,
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: every `Device` of the list is gone.
        unsafe { (self.library.verbs.ibv_free_device_list)(self.devices.as_ptr()) }
    }
}

/// A device that libibverbs found.
#[derive(Clone)]
pub struct Device {
    list: Arc<DeviceList>,
    index: usize,
}

impl Device {
    pub fn all(library: &'static Library) -> io::Result<Vec<Self>> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let devices = Handle::new(unsafe { (library.verbs.ibv_get_device_list)(&mut count) })?;
        let list = Arc::new(DeviceList { library, devices });
        Ok((0..count as usize).map(|index| Self { list: list.clone(), index }).collect())
    }

    pub fn library(&self) -> &'static Library {
        self.list.library
    }

    pub fn name(&self) -> String {
        text(&self.fields().name).to_string_lossy().into_owned()
    }

    /// The device's folder in sysfs.
    pub fn folder(&self) -> &Path {
        Path::new(text(&self.fields().ibdev_path))
    }

    /// True for InfiniBand and RoCE, false for iWARP, EFA and others.
    pub fn speaks_infiniband(&self) -> bool {
        self.fields().transport_type == IBV_TRANSPORT_IB
    }

    /// Whether libmlx5 is loaded and drives this device.
    pub fn is_mlx5(&self) -> bool {
        // SAFETY: the list keeps the device alive.
        self.library().mlx5.as_ref().is_ok_and(|mlx5| unsafe { (mlx5.mlx5dv_is_supported)(self.as_ptr()) })
    }

    fn as_ptr(&self) -> *mut ibv_device {
        // SAFETY: `index` is below the list's length.
        unsafe { *self.list.devices.as_ptr().add(self.index) }
    }

    fn fields(&self) -> &ibv_device {
        // SAFETY: the list keeps the device alive, and its public fields never change.
        unsafe { &*self.as_ptr() }
    }
}

fn text(field: &[c_char]) -> &OsStr {
    // SAFETY: libibverbs ends these fields with a zero.
    OsStr::from_bytes(unsafe { CStr::from_ptr(field.as_ptr()) }.to_bytes())
}

/// The asynchronous events that rustmx acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The queue pair of this number will take no more from its shared receive queue.
    LastReceive(u32),
    /// The device, a completion queue or a shared receive queue has stopped working.
    Fatal,
    Other,
}

/// An open device, which is closed with the last of its contexts.
struct Opened {
    library: &'static Library,
    raw: Handle<ibv_context>,
    opener: u32,
    /// For each context, the events that another has taken from the kernel's one queue.
    events: Mutex<Vec<VecDeque<Event>>>,
}

impl Opened {
    fn events(&self) -> MutexGuard<'_, Vec<VecDeque<Event>>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if self.opener == std::process::id() {
            // SAFETY: every context is gone, and so is all that was made from them.
            unsafe { (self.library.verbs.ibv_close_device)(self.raw.as_ptr()) };
        }
    }
}

/// One protection domain (PD) on an open device. Every queue, memory region and AH keeps its own alive.
pub struct Context {
    pub(crate) library: &'static Library,
    pub(crate) raw: Handle<ibv_context>,
    pub(crate) domain: Handle<ibv_pd>,
    opened: Arc<Opened>,
    /// Among the contexts of `opened`.
    index: usize,
}

impl Context {
    pub fn open(device: &Device) -> io::Result<Arc<Self>> {
        let library = device.library();
        // SAFETY: the device is alive.
        let raw = Handle::new(unsafe { (library.verbs.ibv_open_device)(device.as_ptr()) })?;
        Self::on(Arc::new(Opened { library, raw, opener: std::process::id(), events: Mutex::default() }))
    }

    /// Another on the same open device. They share its doorbell pages, of which a card has few.
    pub fn sibling(&self) -> io::Result<Arc<Self>> {
        Self::on(self.opened.clone())
    }

    fn on(opened: Arc<Opened>) -> io::Result<Arc<Self>> {
        let (library, raw) = (opened.library, Handle(opened.raw.0));
        // SAFETY: the device is open.
        let domain = Handle::new(unsafe { (library.verbs.ibv_alloc_pd)(raw.as_ptr()) })?;
        let index = {
            let mut events = opened.events();
            events.push(VecDeque::new());
            events.len() - 1
        };
        Ok(Arc::new(Self { library, raw, domain, opened, index }))
    }

    pub fn library(&self) -> &'static Library {
        self.library
    }

    /// True in a forked child. It shares the parent's kernel objects, so it must not change or destroy them.
    pub fn is_inherited(&self) -> bool {
        self.opened.opener != std::process::id()
    }

    /// Destroys an object, unless it is inherited.
    ///
    /// # Safety
    /// `destroy` must be the destructor of `object`, which nothing uses any more.
    pub(crate) unsafe fn destroy<T>(&self, destroy: unsafe extern "C" fn(*mut T) -> i32, object: &Handle<T>) {
        if !self.is_inherited() {
            // SAFETY: the caller's promise.
            unsafe { destroy(object.as_ptr()) };
        }
    }

    #[inline]
    pub(crate) fn operations(&self) -> &ibv_context {
        // SAFETY: the context is open, and these fields never change.
        unsafe { self.raw.0.as_ref() }
    }

    /// Fails if this libibverbs is older than the verb.
    pub(crate) fn extended<F: Copy>(&self, verb: ExtendedVerb<F>) -> io::Result<F> {
        const { assert!(size_of::<Option<F>>() == size_of::<usize>()) };
        let (end, needed) =
            (self.raw.as_ptr().cast::<usize>(), (verb.distance + 1) * size_of::<usize>() + ABI_COMPAT_OFFSET);
        // SAFETY: this mark shows that the context ends a `verbs_context`, whose size comes just before it. A verb
        // within that size is a function of the declared type, or null.
        let function = unsafe {
            let is_there = end.byte_add(ABI_COMPAT_OFFSET).read() == usize::MAX && end.sub(1).read() >= needed;
            is_there.then(|| end.sub(verb.distance).cast::<Option<F>>().read())
        };
        function.flatten().ok_or(io::ErrorKind::Unsupported.into())
    }

    pub fn attributes(&self) -> io::Result<ibv_device_attr> {
        let mut attributes = ibv_device_attr::default();
        // SAFETY: the context is open and the result writable.
        check(unsafe { (self.library.verbs.ibv_query_device)(self.raw.as_ptr(), &mut attributes) })?;
        Ok(attributes)
    }

    pub fn port(&self, port: u8) -> io::Result<ibv_port_attr> {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: as above. This symbol fills the structure as far as `flags`, in every version.
        check(unsafe { (self.library.verbs.ibv_query_port)(self.raw.as_ptr(), port, &mut attributes) })?;
        Ok(attributes)
    }

    /// `None` for an empty entry.
    pub fn gid(&self, port: u8, index: u8) -> Option<[u8; 16]> {
        let mut gid = [0; 2];
        // SAFETY: the context is open and the result writable.
        check(unsafe { (self.library.verbs.ibv_query_gid)(self.raw.as_ptr(), port, index.into(), &mut gid) }).ok()?;
        gid.map(u64::to_ne_bytes).as_flattened().try_into().ok().filter(|_| gid[1] != 0)
    }

    pub fn partition_key(&self, port: u8, index: u16) -> io::Result<u16> {
        let mut key = 0;
        // SAFETY: the context is open and the result writable.
        check(unsafe { (self.library.verbs.ibv_query_pkey)(self.raw.as_ptr(), port, index.into(), &mut key) })?;
        Ok(u16::from_be(key))
    }

    /// The device's next event, waiting at most `milliseconds`. Siblings each get all but [`Event::Other`].
    pub fn next_event(&self, milliseconds: i32) -> Option<Event> {
        let kept = self.opened.events()[self.index].pop_front();
        if kept.is_some() || !self.has_event(milliseconds) {
            return kept;
        }
        // A sibling may have taken it since, and to ask for another would block.
        let mut events = self.opened.events();
        let Some(event) = self.has_event(0).then(|| self.take_event()).flatten() else {
            return events[self.index].pop_front();
        };
        if event != Event::Other {
            events.iter_mut().for_each(|queue| queue.push_back(event));
        }
        events[self.index].pop_front().or(Some(event))
    }

    fn has_event(&self, milliseconds: i32) -> bool {
        let mut wanted = libc::pollfd { fd: self.operations().async_fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: the argument is writable.
        unsafe { libc::poll(&mut wanted, 1, milliseconds) == 1 }
    }

    fn take_event(&self) -> Option<Event> {
        let mut event = ibv_async_event::default();
        // SAFETY: the argument is writable, and libibverbs keeps an event's queue pair until it is acknowledged.
        unsafe {
            check((self.library.verbs.ibv_get_async_event)(self.raw.as_ptr(), &mut event)).ok()?;
            let meaning = match event.event_type {
                IBV_EVENT_QP_LAST_WQE_REACHED => Event::LastReceive((*(event.element as *const ibv_qp)).qp_num),
                IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => Event::Fatal,
                _ => Event::Other,
            };
            (self.library.verbs.ibv_ack_async_event)(&mut event);
            Some(meaning)
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every object made from this context held a reference to it.
        unsafe { self.destroy(self.library.verbs.ibv_dealloc_pd, &self.domain) }
    }
}
