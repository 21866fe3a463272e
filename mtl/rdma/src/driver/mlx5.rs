//! Drives an mlx5 card directly: we write its work requests, ring its doorbells and parse its completions.

mod barrier;
mod cursor;
mod doorbell;
mod inbox;
mod ring;
mod send;

use super::Driver;
use super::slots::Slots;
use crate::address::Address;
use crate::{During, Error};
use inbox::Mlx5Inbox;
use ring::{Absent, Cyclic, Linked};
use rustmx_verbs_sys::abi::{MLX5_EXTENDED_UD_AV, mlx5_wqe_av};
use rustmx_verbs_sys::{AddressHandle, CompletionQueue, QueuePair, QueuePairSpec, SharedReceiveQueue};
use std::sync::Arc;

pub enum Mlx5 {}

/// Polls a completion queue on which only sends complete.
pub type SendInbox = Mlx5Inbox<Absent>;

impl SendInbox {
    pub fn for_sends(completions: &Arc<CompletionQueue>) -> Result<Self, Error> {
        Self::new(completions, Absent, Slots::new(completions.context(), 0, 0, 0)?)
    }
}

impl Driver for Mlx5 {
    type Path = mlx5_wqe_av;
    /// An address vector's service level, path bits and global part. LID routing needs one for the whole fabric.
    type Route = [u8; 34];
    type Queue = send::Mlx5Queue;
    type SharedInbox = Mlx5Inbox<Linked>;
    type OwnInbox = Mlx5Inbox<Cyclic>;

    /// On RoCE v2, the LID's field holds the UDP source port, which so stays the peer's own.
    fn route(handle: AddressHandle, _: &Address) -> Result<(Self::Route, u16), Error> {
        let vector = handle.mlx5_vector().during("read an address vector")?;
        let mut route = [0; _];
        (route[0], route[1]) = (vector.stat_rate_sl, vector.fl_mlid);
        route[2..].copy_from_slice(&vector._global);
        Ok((route, vector.rlid))
    }

    fn path(&[stat_rate_sl, fl_mlid, _global @ ..]: &Self::Route, rlid: u16, queue: u32, key: u64) -> Self::Path {
        let dqp_dct = (queue | MLX5_EXTENDED_UD_AV).to_be();
        mlx5_wqe_av { key: key.to_be(), dqp_dct, stat_rate_sl, fl_mlid, rlid, _global }
    }

    fn queue_pair(service: u32, spec: QueuePairSpec) -> Result<Arc<QueuePair>, Error> {
        // libmlx5 sizes the ring for the largest request of the service, of two to four blocks. Ours mostly take one.
        QueuePair::new(service, QueuePairSpec { sends: spec.sends.div_ceil(2), ..spec }).during("create a queue pair")
    }

    fn shared_inbox(
        completions: &Arc<CompletionQueue>,
        shared: &Arc<SharedReceiveQueue>,
        _slots: usize,
        slot_len: usize,
    ) -> Result<Self::SharedInbox, Error> {
        let (ring, buffers) = Linked::fill(shared, completions.context(), slot_len)?;
        Mlx5Inbox::new(completions, ring, buffers)
    }

    fn own_inbox(
        completions: &Arc<CompletionQueue>,
        pair: &Arc<QueuePair>,
        _slots: usize,
        slot_len: usize,
    ) -> Result<Self::OwnInbox, Error> {
        let (ring, buffers) = Cyclic::fill(pair, slot_len)?;
        Mlx5Inbox::new(completions, ring, buffers)
    }
}

fn unexpected_layout(of: &str) -> Error {
    Error(format!("libmlx5 laid out {of} in an unknown way; unset its MLX5_ variables, or use rc_verbs or ud_verbs"))
}
