//! Finds out by echo which of our ports reach which of a peer's, since addresses cannot show it.
//!
//! Each port has a small UD QP that answers for as long as its rank runs. What is learnt is true of the two
//! ports, whichever ranks use them, so it is kept by port.

use crate::adapter::Adapter;
use crate::address::Address;
use crate::control::{ControlQp, SLOTS};
use crate::driver::verbs::Verbs;
use crate::driver::{Driver, SendQueue, Signal};
use crate::{Error, Kind, Listing, Port, Settings, Verdict, datagram, lock};
use hashbrown::HashMap;
use rustmx_transport::{Helper, PeerName};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

const REQUEST: u8 = 0;
const REPLY: u8 = 1;
/// Tells the replier too that both ways work, so that it need not ask.
const CONFIRMATION: u8 = 2;

/// A UD QP on each port and a thread that answers on them all. An echo is a request, a reply and a confirmation.
pub struct Scout {
    // Dropped first, which stops the thread.
    _ticker: Helper,
    state: Arc<Mutex<State>>,
}

struct State {
    ports: Vec<ScoutPort>,
    /// By a remote port's GID and LID.
    known: HashMap<([u8; 16], u16), Knowledge>,
    /// Who has replied since we last looked.
    replies: Vec<PeerName>,
}

/// A bit for each of our ports.
#[derive(Clone, Copy, Default)]
struct Knowledge {
    reached: u8,
    missed: u8,
}

struct ScoutPort {
    // Dropped before the address handles that it uses. If it fails it falls silent, which is what peers should hear.
    qp: ControlQp<Verbs>,
    /// Of the sends that have yet to complete.
    avs: VecDeque<<Verbs as Driver>::Av>,
    adapter: Adapter,
}

impl Scout {
    /// Takes at most eight ports, which the other methods name by their index.
    pub fn open(ports: &[Port], name: PeerName, settings: &Settings) -> Result<Self, Error> {
        assert!(ports.len() <= u8::BITS as usize);
        let open = |port: &Port| ScoutPort::open(port, name, settings).map_err(|error| error.on(port.name()));
        let ports = ports.iter().map(open).collect::<Result<_, _>>()?;
        let state = Arc::new(Mutex::new(State { ports, known: HashMap::new(), replies: Vec::new() }));
        let shared = state.clone();
        Ok(Self { _ticker: crate::ticker::start(move || lock(&shared).answer())?, state })
    }

    /// Tells peers where to ask about a transport on `port`.
    pub fn enter(&self, port: usize, listing: &mut Listing) {
        listing.set_scout(&lock(&self.state).ports[port].adapter.address);
    }

    /// Returns whether the request has left. An error means that the kernel has no route.
    pub fn ask(&self, port: usize, to: &Listing) -> Result<bool, Error> {
        let port = &mut lock(&self.state).ports[port];
        port.send(&to.scout(), REQUEST).map_err(|error| error.on(&port.adapter.name))
    }

    /// Answers what has come, and returns the peers that have replied since the last call.
    pub fn poll(&self) -> Vec<PeerName> {
        // If the thread has the lock, it is doing the same.
        let Ok(mut state) = self.state.try_lock() else { return Vec::new() };
        state.answer();
        std::mem::take(&mut state.replies)
    }

    /// Whether our port reaches that transport's, if it is known.
    pub fn reaches(&self, port: usize, to: &Listing) -> Option<bool> {
        let known = lock(&self.state).known.get(&key(&to.address)).copied().unwrap_or_default();
        ((known.reached | known.missed) >> port & 1 != 0).then_some(known.reached >> port & 1 != 0)
    }

    /// Notes that it does not. An echo that gets through overrules that.
    pub fn rule_out(&self, port: usize, to: &Listing) {
        lock(&self.state).known.entry(key(&to.address)).or_default().missed |= 1 << port;
    }

    /// Counts one more tick in which a peer has replied on no port.
    pub fn bear(&self, silence: &mut u32) -> Verdict {
        let ports = &lock(&self.state).ports;
        ports[0].adapter.timeout.tick(silence, || ports.iter().all(|port| port.adapter.is_down()))
    }
}

fn key(address: &Address) -> ([u8; 16], u16) {
    (address.gid.0, address.lid.get())
}

impl State {
    fn answer(&mut self) {
        for (index, port) in self.ports.iter_mut().enumerate() {
            for _ in 0..SLOTS {
                let Some((from, step)) = port.qp.receive::<u8>(&port.adapter.address) else { break };
                if step != REQUEST {
                    self.known.entry(key(&from)).or_default().reached |= 1 << index;
                }
                if step == REPLY {
                    self.replies.push(from.name());
                }
                if step < CONFIRMATION {
                    // With no route back, the asker rightly hears nothing.
                    _ = port.send(&from, step + 1);
                }
            }
            port.avs.drain(..port.avs.len() - usize::from(port.qp.sq.cursors().outstanding()));
        }
    }
}

impl ScoutPort {
    fn open(port: &Port, name: PeerName, settings: &Settings) -> Result<Self, Error> {
        let mut adapter = Adapter::open(Kind::UdVerbs, port, name, settings)?;
        Ok(Self { qp: ControlQp::open::<u8>(&mut adapter)?, avs: VecDeque::new(), adapter })
    }

    fn send(&mut self, to: &Address, step: u8) -> Result<bool, Error> {
        if !self.qp.sq.has_room() {
            return Ok(false);
        }
        let av = datagram::av::<Verbs>(&self.adapter, to)?;
        let sent = self.qp.send(self.adapter.address, &av, to.token, step, Signal::Always);
        self.avs.extend(sent.then_some(av));
        Ok(sent)
    }
}
