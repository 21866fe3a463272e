//! The C half's calls that configure, start and stop the engine.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustmx_engine::Engine;
use rustmx_fabric::{Directory, MOST_INTRODUCED, Place, Transports};
use rustmx_memory::Hooks;
use rustmx_settings::{Error, SETTINGS, Settings};
use rustmx_transport::{PeerName, Transport};

use crate::host::{HOST, Host};
use crate::plans::Plans;
use crate::state::{self, Shim};
use crate::{counters, courier, log};

/// For acknowledgements, which only spare a peer that is ending too from sending again.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

#[repr(C)]
pub struct Setting {
    pub name: *const c_char,
    pub fallback: *const c_char,
    pub help: *const c_char,
}

#[repr(C)]
pub struct Job {
    pub name: u64,
    pub node: *const c_char,
    /// Shared by the job's ranks on this node, and removed with the job. May be null.
    pub folder: *const c_char,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
    pub spans_nodes: bool,
    /// Every rank starts now, so that all their addresses can be looked up.
    pub starts_together: bool,
    pub crowded: bool,
    pub threaded: bool,
    pub watch_memory: extern "C" fn() -> bool,
    pub readers_admitted: extern "C" fn() -> bool,
    /// The text of each setting, in `rustmx_setting`'s order. Null is the default.
    pub settings: *const *const c_char,
}

/// Why rustmx cannot go on, or empty.
#[repr(C)]
pub struct Trouble {
    pub text: [c_char; 2048],
}

impl Trouble {
    fn note<T>(&mut self, result: Result<T, impl ToString>) -> Option<T> {
        self.write(&result.as_ref().err().map(ToString::to_string).unwrap_or_default());
        result.ok()
    }

    fn write(&mut self, text: &str) {
        self.text.fill(0);
        let room = self.text.len() - 1;
        self.text[..room].iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn rustmx_setting_count() -> usize {
    SETTINGS.len()
}

#[unsafe(no_mangle)]
pub extern "C" fn rustmx_setting(index: usize) -> Setting {
    static TEXTS: LazyLock<Vec<[CString; 3]>> = LazyLock::new(|| {
        let text = |text| CString::new(text).expect("no NUL in a setting");
        SETTINGS.iter().map(|setting| [setting.name, setting.default, setting.help].map(text)).collect()
    });
    let [name, fallback, help] = TEXTS[index].each_ref().map(|text| text.as_ptr());
    Setting { name, fallback, help }
}

/// # Safety
/// `texts` is as `Job::settings` says.
pub unsafe fn settings(texts: *const *const c_char, wanted: impl Fn(&str) -> bool) -> Result<Settings, Error> {
    let mut settings = Settings::default();
    // SAFETY: the caller's promise.
    for (setting, &text) in SETTINGS.iter().zip(unsafe { std::slice::from_raw_parts(texts, SETTINGS.len()) }) {
        if !text.is_null() && wanted(setting.name) {
            // SAFETY: the caller's promise.
            settings.set(setting.name, &unsafe { CStr::from_ptr(text) }.to_string_lossy())?;
        }
    }
    Ok(settings)
}

/// Reads no other setting: their faults must not stop a job that does not use rustmx.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_priority(texts: *const *const c_char, trouble: &mut Trouble) -> u16 {
    // SAFETY: the caller's promise.
    trouble.note(unsafe { settings(texts, |name| name == "priority") }).as_ref().map_or(0, |settings| settings.priority)
}

/// # Safety
/// `name` is a C string.
unsafe fn misspelling(name: *const c_char) -> Option<Error> {
    // SAFETY: the caller's promise.
    Settings::default().set(&unsafe { CStr::from_ptr(name) }.to_string_lossy(), "").err()
}

/// Warns if `name`, which follows `mtl_rustmx_` in a parameter that the user gave, is no setting.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_check_name(name: *const c_char) {
    // SAFETY: the caller's string.
    if let Some(error) = unsafe { misspelling(name) } {
        tracing::warn!("{error}");
    }
}

/// Unlike the nearest setting, which every name has, this needs a real likeness: the job may not want rustmx at all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_resembles_priority(name: *const c_char, trouble: &mut Trouble) -> bool {
    // SAFETY: the caller's string.
    let Some(error) = (unsafe { misspelling(name) }) else { return false };
    trouble.write(&error.to_string());
    matches!(error, Error::Unknown { name, nearest: "priority" } if name.to_lowercase().starts_with("pr"))
}

#[unsafe(no_mangle)]
pub extern "C" fn rustmx_held_warnings(warnings: &mut Trouble) {
    warnings.write(&log::held());
}

/// `said` is another rank's `rustmx_held_warnings`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_release_warnings(said: *const c_char) {
    // SAFETY: the caller's string.
    log::release(&unsafe { CStr::from_ptr(said) }.to_string_lossy());
}

/// A wrong setting counts as a network, so that `rustmx_start` goes on to report it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_has_network(texts: *const *const c_char) -> bool {
    // SAFETY: the caller's promise.
    unsafe { settings(texts, |_| true) }.map_or(true, |settings| rustmx_fabric::has_network(&settings.fabric))
}

#[unsafe(no_mangle)]
pub extern "C" fn rustmx_memory_released(address: usize, len: usize) {
    rustmx_memory::memory_released(address, len);
}

/// Starts the engine and hands its address to `publish`, or else says why not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_start(
    job: &Job,
    mut host: &'static Host,
    publish: unsafe extern "C" fn(address: *const u8, len: usize) -> bool,
    trouble: &mut Trouble,
) -> bool {
    // SAFETY: the caller's strings.
    let (settings, node) = unsafe { (settings(job.settings, |_| true), CStr::from_ptr(job.node)) };
    // SAFETY: likewise.
    let folder = (!job.folder.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(job.folder) }.to_bytes()));
    let verbose = settings.as_ref().is_ok_and(|settings| settings.verbose);
    log::start(Directory::describe(&mut host, PeerName(job.name)), verbose, folder.map(Into::into));

    let Some(settings) = trouble.note(settings) else { return false };
    let place = Place {
        name: PeerName(job.name),
        node: node.to_string_lossy().into(),
        job_size: job.size,
        local_rank: job.local_rank,
        local_size: job.local_size,
        spans_nodes: job.spans_nodes,
        introduces_peers: job.starts_together && job.size <= MOST_INTRODUCED,
        crowded: job.crowded,
        // SAFETY: that is what `shim_watch_memory` does.
        memory_hooks: Some(unsafe { Hooks::new(job.watch_memory) }),
        readers_admitted: Some(job.readers_admitted),
    };
    let Some(transports) = trouble.note(Transports::open(&settings.fabric, &place)) else { return false };
    let address = transports.address();
    // SAFETY: it copies the bytes.
    if !unsafe { publish(address.as_ptr(), address.len()) } {
        trouble.write("the launcher's PMIx server refused our address");
        return false;
    }
    HOST.get_or_init(|| host);
    let mut engine = Engine::new(transports, Box::new(host), settings.engine);
    engine.fabric().allow_inquiries(place.name, || (crate::host::host().is_finalizing)());
    let shim = Shim {
        engine,
        plans: Plans::default(),
        deferred: Default::default(),
        progress_thread: settings.progress_thread,
    };
    // SAFETY: Open MPI makes no other call while it starts us.
    unsafe { state::start(shim, job.threaded) };
    true
}

/// Readies the transports for the `count` processes from `first` on, whose addresses have been published.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_expect(first: u64, count: usize) {
    if count <= MOST_INTRODUCED {
        // SAFETY: the caller is inside an MPI call.
        unsafe { state::with(|shim| shim.engine.fabric().expect((first..).take(count).map(PeerName))) }
    }
}

/// Decides whether our table takes the place of cm's. `obstacle` is null, or says why it cannot.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_takes_shortcut(texts: *const *const c_char, obstacle: *const c_char) -> bool {
    // SAFETY: the caller's strings.
    let (allowed, obstacle) = unsafe {
        let allowed = settings(texts, |name| name == "shortcut").as_ref().is_ok_and(|settings| settings.shortcut);
        (allowed, (!obstacle.is_null()).then(|| CStr::from_ptr(obstacle).to_string_lossy()))
    };
    let obstacle = if allowed { obstacle } else { Some("mtl_rustmx_shortcut is off".into()) };
    if let Some(why) = &obstacle {
        tracing::info!("every call passes through cm, since {why}");
    }
    obstacle.is_none()
}

/// For a session that asks for more threads than the first did. No other thread may be inside MPI.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_allow_threads() {
    // SAFETY: the caller's promise.
    unsafe { state::share_with_threads() };
}

/// First takes leave of each peer that `outlives_us`. No other thread may be inside MPI.
///
/// Communicators are gone by now, so no request is ended. Requests and datatypes are not, so last frames are safe.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_stop(outlives_us: extern "C" fn(name: u64) -> bool) {
    courier::dismiss();
    // SAFETY: the caller's promise.
    let Some(mut shim) = (unsafe { state::stop() }) else { return };
    let mut parting = shim.engine.start_parting(|name| outlives_us(name.0));
    let start = Instant::now();
    while !shim.engine.part(&mut parting) {
        // A peer may compute for long before it takes what we owe it.
        std::thread::sleep((start.elapsed() / 100).min(Duration::from_millis(1)));
    }
    let start = Instant::now();
    while !shim.engine.flush() && start.elapsed() < FLUSH_LIMIT {
        std::thread::yield_now();
    }
    counters::keep(&shim);
    rustmx_memory::gpu::stop();
}
