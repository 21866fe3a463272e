//! Drives an mlx5 card directly: we write its work requests, ring its doorbells and parse its completions.

mod barrier;
mod cursor;
mod doorbell;
mod inbox;
mod ring;
mod send;

use super::Driver;
use crate::{During, Error};
use inbox::Mlx5Inbox;
use ring::{Cyclic, Linked};
use rustmx_verbs_sys::abi::{MLX5_EXTENDED_UD_AV, mlx5_wqe_av};
use rustmx_verbs_sys::{AddressHandle, CompletionQueue, QueuePair, QueuePairSpec, SharedReceiveQueue};
use std::sync::Arc;

pub enum Mlx5 {}

impl Mlx5 {
    /// The full address vector of a DC target or, with its key in the top half, of a UD queue pair.
    pub fn path(handle: &AddressHandle, queue: u32, key: u64) -> Result<mlx5_wqe_av, Error> {
        let vector = handle.mlx5_vector().during("read an address vector")?;
        Ok(mlx5_wqe_av { key: key.to_be(), dqp_dct: (queue | MLX5_EXTENDED_UD_AV).to_be(), ..vector })
    }
}

impl Driver for Mlx5 {
    type Path = mlx5_wqe_av;
    type Queue = send::Mlx5Queue;
    type SharedInbox = Mlx5Inbox<Linked>;
    type OwnInbox = Mlx5Inbox<Cyclic>;

    fn datagram_path(handle: AddressHandle, queue: u32, key: u32) -> Result<Self::Path, Error> {
        Self::path(&handle, queue, u64::from(key) << 32)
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
