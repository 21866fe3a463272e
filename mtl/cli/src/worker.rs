//! One end of `check` or `perf`. It obeys the orders on its standard input, and ends when that closes.

mod exchange;
mod gpu_buffer;
mod measure;
mod messenger;
mod on_gpu;

use std::io;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context, Result};
use rustmx::Endpoint;
use tracing::Level;

use self::messenger::Messenger;
use self::on_gpu::OnGpu;
use crate::protocol::{self, ORDER_MARK, Order, REPLY_MARK, Reply};
use crate::settings::Choices;
use crate::survey::Node;

/// Between polls while no order is in hand: the other end may still need an answer to finish its own.
const NAP: Duration = Duration::from_millis(1);

const GREETING: u32 = 0;
const SIGNAL: u32 = 1;
const DATA: u32 = 2;

struct End<M> {
    endpoint: M,
    rank: u32,
    peer: u32,
}

/// An open end, whatever its buffers are.
trait Open {
    fn obey(&mut self, order: Order) -> Result<Reply>;
    fn progress(&mut self) -> bool;
}

pub fn run() -> Result<()> {
    rustmx_settings::log::listen(|level, text| {
        reply(&if level == Level::WARN { Reply::Warning(text.into()) } else { Reply::Remark(text.into()) });
    });
    reply(&Reply::Hello(crate::VERSION.into()));
    let orders = orders();
    let mut end: Option<Box<dyn Open>> = None;
    loop {
        match (orders.recv_timeout(NAP), &mut end) {
            (Ok(order), _) => {
                reply(&obey(&order, &mut end).unwrap_or_else(|error| Reply::Failed(format!("{error:#}"))))
            }
            (Err(_), Some(end)) => while end.progress() {},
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

fn obey(order: &str, end: &mut Option<Box<dyn Open>>) -> Result<Reply> {
    match serde_json::from_str(order).context("cannot read an order")? {
        Order::Survey(choices) => Ok(Reply::Node(Node::survey(&choices)?.into())),
        Order::Open { choices, rank, gpu: false } => open::<Endpoint>(&choices, rank, end),
        Order::Open { choices, rank, gpu: true } => open::<OnGpu>(&choices, rank, end),
        Order::Close => {
            *end = None;
            Ok(Reply::Done)
        }
        order => end.as_mut().context("no endpoint is open")?.obey(order),
    }
}

fn open<M: Messenger + 'static>(choices: &Choices, rank: u32, end: &mut Option<Box<dyn Open>>) -> Result<Reply> {
    choices.set_verbosity()?;
    let endpoint = M::open(choices, rank)?;
    let address = endpoint.address();
    *end = Some(Box::new(End { endpoint, rank, peer: rank }));
    Ok(Reply::Address(address))
}

impl<M: Messenger> Open for End<M> {
    fn obey(&mut self, order: Order) -> Result<Reply> {
        match order {
            Order::Connect(address) => self.connect(&address).map(Reply::Connected),
            Order::Exchange(batch) => self.exchange(&batch).map(|()| Reply::Done),
            Order::Measure(workload) => self.measure(workload).map(Reply::Elapsed),
            Order::ExpectCount(name) => {
                let counted = self.endpoint.counters().iter().any(|counter| counter.0 == name && counter.1 > 0);
                counted.then_some(Reply::Done).with_context(|| format!("it was never used: {name} is 0"))
            }
            Order::Survey(_) | Order::Open { .. } | Order::Close => unreachable!("these need no open end"),
        }
    }

    fn progress(&mut self) -> bool {
        self.endpoint.progress()
    }
}

impl<M: Messenger> End<M> {
    /// A first send makes the endpoint choose a transport. Nobody waits for it, since the peer may have found none.
    fn connect(&mut self, address: &[u8]) -> Result<Result<String, String>> {
        self.peer = self.endpoint.add_peer(address)?;
        let greeting = self.send(GREETING, M::Buffer::default());
        Ok(match self.endpoint.transport(self.peer) {
            Some(transport) => Ok(transport.into()),
            None => Err(self.endpoint.wait(greeting).err().context("a send went by no transport")?.to_string()),
        })
    }

    fn send(&mut self, tag: u32, buffer: M::Buffer) -> M::Request {
        self.endpoint.send(self.peer, tag, false, buffer)
    }

    fn receive(&mut self, tag: u32, buffer: M::Buffer) -> M::Request {
        self.endpoint.receive(self.peer, tag, buffer)
    }

    fn finish(&mut self, request: M::Request) -> Result<M::Buffer> {
        Ok(self.endpoint.wait(request)?.0)
    }

    /// Returns once the peer has come here too, and the envelopes of all that it sent before have arrived.
    fn meet(&mut self) -> Result<()> {
        let (theirs, ours) = (self.receive(SIGNAL, M::Buffer::default()), self.send(SIGNAL, M::Buffer::default()));
        self.finish(ours)?;
        self.finish(theirs).map(drop)
    }
}
