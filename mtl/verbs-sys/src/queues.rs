//! Completion queues, shared receive queues, queue pairs and address handles.

use crate::Context;
use crate::abi::*;
use crate::handle::{Handle, check};
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

pub struct CompletionQueue {
    pub(crate) raw: Handle<ibv_cq>,
    pub(crate) context: Arc<Context>,
}

impl CompletionQueue {
    pub fn new(context: &Arc<Context>, entries: u32) -> io::Result<Arc<Self>> {
        let create = context.library.verbs.ibv_create_cq;
        // SAFETY: the context is open, and the channel is optional.
        let raw = Handle::of_queue(|| unsafe { create(context.raw.as_ptr(), entries, null_mut(), null_mut(), 0) })?;
        Ok(Arc::new(Self { raw, context: context.clone() }))
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Returns how many of `into` were filled, or `None` if the provider finds the queue broken.
    #[inline]
    pub fn poll(&self, into: &mut [ibv_wc]) -> Option<usize> {
        let poll = self.context.operations().poll_cq?;
        // SAFETY: the queue is alive, and `into` has that many entries.
        unsafe { poll(self.raw.as_ptr(), into.len() as i32, into.as_mut_ptr()) }.try_into().ok()
    }
}

pub struct SharedReceiveQueue {
    pub(crate) raw: Handle<ibv_srq>,
    /// That of its tag list.
    pub(crate) _completions: Option<Arc<CompletionQueue>>,
    pub(crate) context: Arc<Context>,
}

impl SharedReceiveQueue {
    pub fn new(context: &Arc<Context>, slots: u32) -> io::Result<Arc<Self>> {
        let mut attributes = ibv_srq_init_attr { max_wr: slots, max_sge: 1, ..Default::default() };
        // SAFETY: the domain is alive and the attributes writable.
        let create = || unsafe { (context.library.verbs.ibv_create_srq)(context.domain.as_ptr(), &mut attributes) };
        Ok(Arc::new(Self { raw: Handle::of_queue(create)?, context: context.clone(), _completions: None }))
    }

    /// # Safety
    /// The list must be well formed, and its buffers left to the card until they complete.
    pub unsafe fn post(&self, list: *mut ibv_recv_wr) -> io::Result<()> {
        let post = self.context.operations().post_srq_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the caller's promise.
        check(unsafe { post(self.raw.as_ptr(), list, &mut null_mut()) })
    }
}

/// What a queue pair is made of.
#[derive(Clone, Copy)]
pub struct QueuePairSpec<'a> {
    /// Takes the completions of both directions.
    pub completions: &'a Arc<CompletionQueue>,
    pub shared: Option<&'a Arc<SharedReceiveQueue>>,
    pub sends: u32,
    pub receives: u32,
    pub inline: u32,
}

pub struct QueuePair {
    pub(crate) raw: Handle<ibv_qp>,
    completions: Arc<CompletionQueue>,
    _shared: Option<Arc<SharedReceiveQueue>>,
    /// What the provider granted, which is at least what was asked for.
    pub capacity: ibv_qp_cap,
    is_ud: bool,
}

impl QueuePair {
    /// `service` is `IBV_QPT_RC` or `IBV_QPT_UD`.
    pub fn new(service: u32, spec: QueuePairSpec) -> io::Result<Arc<Self>> {
        let create = spec.completions.context.library.verbs.ibv_create_qp;
        // SAFETY: the attributes name live objects.
        Self::create(service, spec, |attributes| unsafe { create(attributes.pd, attributes) })
    }

    pub(crate) fn create(
        qp_type: u32,
        spec: QueuePairSpec,
        mut create: impl FnMut(&mut ibv_qp_init_attr_ex) -> *mut ibv_qp,
    ) -> io::Result<Arc<Self>> {
        let mut attributes = ibv_qp_init_attr_ex {
            send_cq: spec.completions.raw.as_ptr(),
            recv_cq: spec.completions.raw.as_ptr(),
            srq: spec.shared.map_or(null_mut(), |shared| shared.raw.as_ptr()),
            cap: ibv_qp_cap {
                max_send_wr: spec.sends,
                max_recv_wr: spec.receives,
                max_send_sge: spec.sends.min(1),
                max_recv_sge: spec.receives.min(1),
                max_inline_data: spec.inline,
            },
            qp_type,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd: spec.completions.context.domain.as_ptr(),
            ..Default::default()
        };
        let raw = Handle::of_queue(|| create(&mut attributes))?;
        let (completions, is_ud) = (spec.completions.clone(), qp_type == IBV_QPT_UD);
        Ok(Arc::new(Self { raw, completions, _shared: spec.shared.cloned(), capacity: attributes.cap, is_ud }))
    }

    #[inline]
    pub fn context(&self) -> &Arc<Context> {
        &self.completions.context
    }

    pub fn completions(&self) -> &Arc<CompletionQueue> {
        &self.completions
    }

    /// Each send must then name an address handle.
    pub fn is_ud(&self) -> bool {
        self.is_ud
    }

    /// A DC target has its number only once it is ready to receive.
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    /// Moves to `state`, setting the attributes that `mask` names.
    pub fn move_to(&self, state: u32, mask: u32, mut attributes: ibv_qp_attr) -> io::Result<()> {
        attributes.qp_state = state;
        let modify = self.context().library.verbs.ibv_modify_qp;
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        check(unsafe { modify(self.raw.as_ptr(), &mut attributes, mask | IBV_QP_STATE) })
    }

    /// # Safety
    /// The request must be well formed, and the memory that it names left to the card until it completes.
    #[inline]
    pub unsafe fn post_send(&self, request: &mut ibv_send_wr) -> io::Result<()> {
        let post = self.context().operations().post_send.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the caller's promise.
        check(unsafe { post(self.raw.as_ptr(), request, &mut null_mut()) })
    }

    /// # Safety
    /// As for [`SharedReceiveQueue::post`].
    pub unsafe fn post_receive(&self, list: *mut ibv_recv_wr) -> io::Result<()> {
        let post = self.context().operations().post_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the caller's promise.
        check(unsafe { post(self.raw.as_ptr(), list, &mut null_mut()) })
    }
}

pub struct AddressHandle {
    pub(crate) raw: Handle<ibv_ah>,
    pub(crate) context: Arc<Context>,
}

impl AddressHandle {
    /// On RoCE this resolves the neighbour, and fails if there is no route.
    pub fn new(context: &Arc<Context>, mut attributes: ibv_ah_attr) -> io::Result<Self> {
        // SAFETY: the domain is alive, and the attributes hold no pointer.
        let raw = unsafe { (context.library.verbs.ibv_create_ah)(context.domain.as_ptr(), &mut attributes) };
        Ok(Self { raw: Handle::new(raw)?, context: context.clone() })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut ibv_ah {
        self.raw.as_ptr()
    }
}

macro_rules! destructor {
    ($type:ident, $destroy:ident, $($context:ident).+) => {
        impl Drop for $type {
            fn drop(&mut self) {
                let context = &self.$($context).+;
                // SAFETY: whatever was built on this object held a reference to it.
                unsafe { context.destroy(context.library.verbs.$destroy, &self.raw) }
            }
        }
    };
}

destructor!(CompletionQueue, ibv_destroy_cq, context);
destructor!(SharedReceiveQueue, ibv_destroy_srq, context);
destructor!(QueuePair, ibv_destroy_qp, completions.context);
destructor!(AddressHandle, ibv_destroy_ah, context);
