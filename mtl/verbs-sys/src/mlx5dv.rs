//! What only libmlx5 offers: DC queue pairs, wide completions, and the card's own view of each object.
//!
//! A view's pointers are valid while its object lives.

use crate::abi::*;
use crate::handle::{Handle, check};
use crate::library::Mlx5;
use crate::{AddressHandle, CompletionQueue, Context, QueuePair, QueuePairSpec, SharedReceiveQueue};
use std::io;
use std::sync::Arc;

impl Context {
    pub(crate) fn mlx5(&self) -> io::Result<&'static Mlx5> {
        match &self.library.mlx5 {
            // SAFETY: an open context keeps its device alive.
            Ok(mlx5) if unsafe { (mlx5.mlx5dv_is_supported)(self.operations().device) } => Ok(mlx5),
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn view<V: Default>(&self, kind: u64, name: impl FnOnce(&mut mlx5dv_obj, *mut V)) -> io::Result<V> {
        let (mut request, mut view) = (mlx5dv_obj::default(), V::default());
        name(&mut request, &mut view);
        // SAFETY: each caller names a live object of this kind, and its view.
        check(unsafe { (self.mlx5()?.mlx5dv_init_obj)(&mut request, kind) })?;
        Ok(view)
    }
}

impl CompletionQueue {
    /// A queue of 128-byte entries, which can carry 64 bytes of a message.
    pub fn wide(context: &Arc<Context>, entries: u32) -> io::Result<Arc<Self>> {
        let mut attributes = ibv_cq_init_attr_ex { cqe: entries, ..Default::default() };
        let comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE;
        let mut size = mlx5dv_cq_init_attr { comp_mask, cqe_size: 128, ..Default::default() };
        let create = context.mlx5()?.mlx5dv_create_cq;
        // SAFETY: the context is libmlx5's. The `ibv_cq_ex` that it returns starts as an `ibv_cq` does.
        let raw = Handle::of_queue(|| unsafe { create(context.raw.as_ptr(), &mut attributes, &mut size) })?;
        Ok(Arc::new(Self { raw, context: context.clone() }))
    }

    /// From here on, libmlx5 leaves the queue's entries to the caller.
    pub fn mlx5_view(&self) -> io::Result<mlx5dv_cq> {
        self.context.view(MLX5DV_OBJ_CQ, |request, view| (request.cq_in, request.cq_out) = (self.raw.as_ptr(), view))
    }
}

impl SharedReceiveQueue {
    /// One that also has a list of `tags` entries. All its receives complete on `completions`, which must be wide.
    pub fn with_tags(completions: &Arc<CompletionQueue>, slots: u32, tags: u32) -> io::Result<Arc<Self>> {
        let context = &completions.context;
        let mut attributes = ibv_srq_init_attr_ex {
            max_wr: slots,
            max_sge: 1,
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM,
            srq_type: IBV_SRQT_TM,
            pd: context.domain.as_ptr(),
            cq: completions.raw.as_ptr(),
            max_num_tags: tags,
            // This sizes libmlx5's own QP for changes to the list, which we leave unused.
            max_ops: 1,
            ..Default::default()
        };
        let create = context.extended(CREATE_SRQ_EX)?;
        let raw = Handle::of_queue(|| {
            // libmlx5 enlarges this, even in an attempt that fails.
            attributes.max_wr = slots;
            // SAFETY: the context is open, and the attributes name live objects.
            unsafe { create(context.raw.as_ptr(), &mut attributes) }
        })?;
        Ok(Arc::new(Self { raw, context: context.clone(), _completions: Some(completions.clone()) }))
    }

    pub fn mlx5_view(&self) -> io::Result<mlx5dv_srq> {
        self.context.view(MLX5DV_OBJ_SRQ, |request, view| (request.srq_in, request.srq_out) = (self.raw.as_ptr(), view))
    }
}

impl QueuePair {
    pub fn dc_initiator(spec: QueuePairSpec) -> io::Result<Arc<Self>> {
        Self::dc(spec, MLX5DV_DCTYPE_DCI, 0)
    }

    /// The card refuses packets that lack `key`.
    pub fn dc_target(spec: QueuePairSpec, key: u64) -> io::Result<Arc<Self>> {
        Self::dc(spec, MLX5DV_DCTYPE_DCT, key)
    }

    fn dc(spec: QueuePairSpec, dc_type: u32, dct_access_key: u64) -> io::Result<Arc<Self>> {
        let context = &spec.completions.context;
        let create = context.mlx5()?.mlx5dv_create_qp;
        let comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC;
        let mut dc = mlx5dv_qp_init_attr { comp_mask, dc_type, dct_access_key, ..Default::default() };
        // SAFETY: the context is libmlx5's, and the attributes name live objects.
        Self::create(IBV_QPT_DRIVER, spec, |attributes| unsafe { create(context.raw.as_ptr(), attributes, &mut dc) })
    }

    /// Not for a DC target, which has no rings.
    pub fn mlx5_view(&self) -> io::Result<mlx5dv_qp> {
        if self.capacity.max_send_wr == 0 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.context().view(MLX5DV_OBJ_QP, |request, view| (request.qp_in, request.qp_out) = (self.raw.as_ptr(), view))
    }
}

impl AddressHandle {
    /// A copy, which stays good after the handle is gone: the card keeps no state for one.
    pub fn mlx5_vector(&self) -> io::Result<mlx5_wqe_av> {
        let name = |request: &mut mlx5dv_obj, view| (request.ah_in, request.ah_out) = (self.raw.as_ptr(), view);
        let view: mlx5dv_ah = self.context.view(MLX5DV_OBJ_AH, name)?;
        // SAFETY: the vector lies inside the live handle.
        Ok(unsafe { view.av.read_unaligned() })
    }
}
