//! What passes over a worker's standard streams: lines of JSON, each behind a mark that sets it apart from banners,
//! prompts and a terminal's echo.

use std::io::{self, BufRead, Read, Write};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::check::Batch;
use crate::settings::Choices;
use crate::survey::Node;

pub const ORDER_MARK: &str = "rustmx-order:";
/// With [`Reply::Hello`], it must never change: that is how releases tell each other apart.
pub const REPLY_MARK: &str = "rustmx-reply:";
/// Far longer than any reply, so that only a stream without line ends is cut.
const LONGEST_LINE: u64 = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    Survey(Choices),
    Open {
        choices: Choices,
        rank: u32,
        gpu: bool,
    },
    Connect(Vec<u8>),
    Exchange(Batch),
    Measure(Workload),
    /// Fails unless the counter of this name has counted something.
    ExpectCount(String),
    Close,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Workload {
    pub bytes: usize,
    pub rounds: u64,
    /// Messages sent one way before each answer. `None` is ping-pong.
    pub window: Option<usize>,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The worker's version, before any order.
    Hello(String),
    Node(Box<Node>),
    Address(Vec<u8>),
    /// The transport, or why there is none.
    Connected(Result<String, String>),
    Elapsed(Duration),
    Done,
    Failed(String),
    /// This and the next come at any time, and answer no order.
    Warning(String),
    Remark(String),
}

pub fn write(mut stream: impl Write, mark: &str, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(format!("{mark}{}\n", serde_json::to_string(message)?).as_bytes())?;
    stream.flush()
}

/// Ends with the stream. A banner need not be UTF-8.
pub fn lines(stream: impl Read) -> impl Iterator<Item = String> {
    let mut stream = io::BufReader::new(stream);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        stream.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).ok().filter(|&len| len > 0)?;
        Some(String::from_utf8_lossy(&line).trim().into())
    })
}
