//! The C half's calls that configure, start and stop the engine.

use std::ffi::{CStr, CString, c_char};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustmx::internal::{self, Place, Router, SETTINGS};
use rustmx::{Error, Settings};
use rustmx_engine::Engine;
use rustmx_transport::{Directory, PeerName, Transport};

use crate::host::Host;
use crate::log;
use crate::plans::Plans;
use crate::state::{self, Shim};

/// Open MPI's closing fence has seen every rank arrive, so only last acknowledgements can be outstanding.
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
    pub size: usize,
    pub local_rank: usize,
    pub spans_nodes: bool,
    pub threaded: bool,
    pub watch_memory: extern "C" fn() -> bool,
    /// The text of each setting, in `rustmx_setting`'s order. Null is the default.
    pub settings: *const *const c_char,
}

/// Why rustmx cannot go on, or empty.
#[repr(C)]
pub struct Trouble {
    pub text: [c_char; 2048],
}

impl Trouble {
    fn note<T>(&mut self, result: Result<T, Error>) -> Option<T> {
        let text = result.as_ref().err().map(Error::to_string).unwrap_or_default();
        self.text.fill(0);
        let room = self.text.len() - 1;
        self.text[..room].iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
        result.ok()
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
unsafe fn settings(texts: *const *const c_char, wanted: impl Fn(&str) -> bool) -> Result<Settings, Error> {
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
    trouble.note(unsafe { settings(texts, |name| name == "priority") }).as_ref().map_or(0, internal::priority)
}

/// A wrong setting counts as a network, so that `rustmx_start` goes on to report it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rustmx_has_network(texts: *const *const c_char) -> bool {
    // SAFETY: the caller's promise.
    unsafe { settings(texts, |_| true) }.map_or(true, |settings| internal::has_network(&settings))
}

#[unsafe(no_mangle)]
pub extern "C" fn rustmx_memory_released(address: usize, len: usize) {
    internal::memory_released(address, len);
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
    let Some(settings) = trouble.note(settings) else { return false };
    let place = Place {
        name: PeerName(job.name),
        node: node.to_string_lossy().into(),
        job_size: job.size,
        local_rank: job.local_rank,
        spans_nodes: job.spans_nodes,
        watch_memory: Some(job.watch_memory),
    };
    log::start(Directory::describe(&mut host, place.name), internal::verbose(&settings));

    let Some(router) = trouble.note(Router::open(&settings, &place)) else { return false };
    let address = router.address();
    // SAFETY: it copies the bytes.
    if !unsafe { publish(address.as_ptr(), address.len()) } {
        trouble.note::<()>(Err(Error::Unavailable("the launcher's PMIx server refused our address".into())));
        return false;
    }
    let engine = Engine::new(router, Box::new(host), internal::engine_options(&settings));
    state::start(Shim { engine, plans: Plans::default() }, host, job.threaded);
    true
}

#[unsafe(no_mangle)]
pub extern "C" fn rustmx_stop() {
    // Open MPI has freed its requests by now, so what finishes here completes nothing.
    let Some(mut shim) = state::stop() else { return };
    let start = Instant::now();
    while !shim.engine.flush() && start.elapsed() < FLUSH_LIMIT {
        std::thread::yield_now();
    }
}
