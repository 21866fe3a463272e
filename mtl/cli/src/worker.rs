//! One end of `check` or `perf`. It obeys the orders on its standard input, and ends when that closes.

mod exchange;
mod measure;

use std::io;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context, Result};
use rustmx::{Endpoint, Request};
use tracing::Level;

use crate::protocol::{self, ORDER_MARK, Order, REPLY_MARK, Reply};
use crate::survey::Node;

/// Between polls while no order is in hand: the other end may still need an answer to finish its own.
const NAP: Duration = Duration::from_millis(1);

const GREETING: u32 = 0;
const SIGNAL: u32 = 1;
const DATA: u32 = 2;

struct End {
    endpoint: Endpoint,
    rank: u32,
    peer: u32,
}

pub fn run() -> Result<()> {
    rustmx_settings::log::listen(|level, text| {
        reply(&if level == Level::WARN { Reply::Warning(text.into()) } else { Reply::Remark(text.into()) });
    });
    reply(&Reply::Hello(crate::VERSION.into()));
    let orders = orders();
    let mut end: Option<End> = None;
    loop {
        match (orders.recv_timeout(NAP), &mut end) {
            (Ok(order), _) => {
                reply(&obey(&order, &mut end).unwrap_or_else(|error| Reply::Failed(format!("{error:#}"))))
            }
            (Err(_), Some(end)) => while end.endpoint.progress() {},
            (Err(_), None) => {}
        }
    }
}

fn orders() -> Receiver<String> {
    let (sender, orders) = mpsc::channel();
    std::thread::spawn(move || {
        let mut marked = protocol::lines(io::stdin()).filter_map(|line| Some(line.split_once(ORDER_MARK)?.1.into()));
        let _ = marked.try_for_each(|order| sender.send(order));
        // From this thread, since the other may be stuck, on a node where nobody else can end it.
        std::process::exit(0)
    });
    orders
}

fn reply(reply: &Reply) {
    if protocol::write(io::stdout().lock(), REPLY_MARK, reply).is_err() {
        std::process::exit(1);
    }
}

fn obey(order: &str, end: &mut Option<End>) -> Result<Reply> {
    let closed = "no endpoint is open";
    Ok(match serde_json::from_str(order).context("cannot read an order")? {
        Order::Survey(choices) => Reply::Node(Node::survey(&choices)?.into()),
        Order::Open { choices, rank } => {
            let settings = choices.settings()?;
            choices.set_verbosity()?;
            let end = end.insert(End { endpoint: Endpoint::open(&settings, rank, 2)?, rank, peer: rank });
            Reply::Address(end.endpoint.address().into())
        }
        Order::Connect(address) => Reply::Connected(end.as_mut().context(closed)?.connect(&address)?),
        Order::Exchange(batch) => end.as_mut().context(closed)?.exchange(&batch).map(|()| Reply::Done)?,
        Order::Measure(workload) => Reply::Elapsed(end.as_mut().context(closed)?.measure(workload)?),
        Order::Close => {
            *end = None;
            Reply::Done
        }
    })
}

impl End {
    /// A first send makes the endpoint choose a transport. Nobody waits for it, since the peer may have found none.
    fn connect(&mut self, address: &[u8]) -> Result<Result<String, String>> {
        self.peer = self.endpoint.add_peer(address)?;
        let greeting = self.endpoint.send(self.peer, GREETING, Vec::new());
        Ok(match self.endpoint.transport(self.peer) {
            Some(transport) => Ok(transport.into()),
            None => Err(self.endpoint.wait(greeting).err().context("a send went by no transport")?.to_string()),
        })
    }

    fn send(&mut self, tag: u32, buffer: Vec<u8>) -> Request {
        self.endpoint.send(self.peer, tag, buffer)
    }

    fn receive(&mut self, tag: u32, buffer: Vec<u8>) -> Request {
        self.endpoint.receive(Some(self.peer), Some(tag), buffer)
    }

    fn finish(&mut self, request: Request) -> Result<Vec<u8>> {
        Ok(self.endpoint.wait(request)?.buffer)
    }

    /// Returns once the peer has come here too, and the envelopes of all that it sent before have arrived.
    fn meet(&mut self) -> Result<()> {
        let (theirs, ours) = (self.receive(SIGNAL, Vec::new()), self.send(SIGNAL, Vec::new()));
        self.finish(ours)?;
        self.finish(theirs).map(drop)
    }
}
