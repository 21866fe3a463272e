//! Drives an mlx5 card directly: we write its WQEs, ring its doorbells and parse its CQEs.

mod atomic;
#[allow(unsafe_code)]
mod barrier;
#[allow(unsafe_code)]
mod cq;
#[allow(unsafe_code)]
mod cursor;
#[allow(unsafe_code)]
mod doorbell;
#[allow(unsafe_code)]
mod rq;
#[allow(unsafe_code)]
mod sq;
mod tags;

pub use {cq::Mlx5Cq, rq::NoRq, sq::Mlx5Sq};

use super::Driver;
use crate::address::Address;
use crate::{During, Error};
use rq::{Rq, Srq};
use rustmx_verbs_sys::abi::{MLX5_EXTENDED_UD_AV, mlx5_wqe_av};
use rustmx_verbs_sys::{AddressHandle, CompletionQueue, QueuePair, QueuePairSpec, SharedReceiveQueue};
use std::sync::Arc;

pub enum Mlx5<const TAGS: bool = false> {}

impl<const TAGS: bool> Driver for Mlx5<TAGS> {
    type Av = sq::Mlx5Av;
    /// An address vector's service level, path bits and global part. LID routing needs one for the whole fabric.
    type Ah = [u8; 34];
    type Sq = sq::Mlx5Sq;
    type SrqCq = Mlx5Cq<Srq, TAGS>;
    type RqCq = Mlx5Cq<Rq>;

    const MATCHES_TAGS: bool = TAGS;

    /// On RoCE v2, the LID's field holds the UDP source port, which so stays the peer's own.
    fn ah(handle: AddressHandle, _: &Address) -> Result<(Self::Ah, u16), Error> {
        let vector = handle.mlx5_vector().during("read an address vector")?;
        let mut ah = [0; _];
        (ah[0], ah[1]) = (vector.stat_rate_sl, vector.fl_mlid);
        ah[2..].copy_from_slice(&vector._global);
        Ok((ah, vector.rlid))
    }

    fn av(&[stat_rate_sl, fl_mlid, _global @ ..]: &Self::Ah, rlid: u16, qpn: u32, key: u64, compact: bool) -> Self::Av {
        let dqp_dct = (qpn | MLX5_EXTENDED_UD_AV).to_be();
        sq::Mlx5Av { full: mlx5_wqe_av { key: key.to_be(), dqp_dct, stat_rate_sl, fl_mlid, rlid, _global }, compact }
    }

    fn queue_pair(service: u32, spec: QueuePairSpec) -> Result<Arc<QueuePair>, Error> {
        // libmlx5 sizes the ring for the largest WQE of the service, of two to four WQEBBs. Ours mostly take one.
        QueuePair::new(service, QueuePairSpec { sends: spec.sends.div_ceil(2), ..spec }).during("create a queue pair")
    }

    fn cq_with_srq(
        cq: &Arc<CompletionQueue>,
        srq: &Arc<SharedReceiveQueue>,
        _: usize,
        len: usize,
    ) -> Result<Self::SrqCq, Error> {
        Mlx5Cq::new(cq, Srq::fill(srq, cq.context(), len)?)
    }

    fn cq_with_rq(qp: &Arc<QueuePair>, _: usize, len: usize) -> Result<Self::RqCq, Error> {
        Mlx5Cq::new(qp.completions(), Rq::fill(qp, len)?)
    }
}
