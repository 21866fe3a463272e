//! Says where a rank was when it failed or hung, and ends it.

use std::{
    fmt::{Arguments, Display},
    panic,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use crate::{settings, wrapper::system};

/// Names what the rank does next, and gives it a fresh time limit.
macro_rules! step {
    ($($text:tt)*) => { $crate::watchdog::enter_step(format_args!($($text)*)) };
}

struct Place {
    case: &'static str,
    step: String,
    since: Option<Instant>,
}

static PLACE: Mutex<Place> = Mutex::new(Place { case: "start-up", step: String::new(), since: None });

pub fn enter_case(name: &'static str) {
    PLACE.lock().unwrap().case = name;
    step!("start");
}

pub fn enter_step(text: Arguments) {
    let text = text.to_string();
    let mut place = PLACE.lock().unwrap();
    (place.step, place.since) = (text, Some(Instant::now()));
}

pub fn arm() {
    // Unwinding would run `MPI_Finalize` and wait for ranks that wait for this one.
    panic::set_hook(Box::new(|panic| fail(panic)));
    let limit = settings::step_limit();
    thread::spawn(move || {
        while PLACE.lock().unwrap().since.is_none_or(|since| since.elapsed() < limit) {
            thread::sleep(Duration::from_millis(500));
        }
        report(format_args!("stuck for {limit:?}"));
        // The first exit ends the job, so let the other ranks say where they are stuck too.
        thread::sleep(Duration::from_secs(1));
        system::exit_now(1);
    });
}

fn report(why: impl Display) {
    let rank = settings::text("PMIX_RANK").unwrap_or_else(|| "0".into());
    let place = PLACE.lock().unwrap();
    println!("FAIL {} on rank {rank}, in step \"{}\": {why}", place.case, place.step);
}

fn fail(why: impl Display) -> ! {
    report(why);
    system::exit_now(1)
}
