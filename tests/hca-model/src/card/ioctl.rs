//! The methods of uverbs that have no `write` form. The others are refused, and libibverbs then writes them.

use std::fs::File;
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags};

use super::counters::Counter;
use super::faults::Fault;
use super::memory::{Pages, Place, Region, Span};
use super::rules::{Refusal, require};
use super::{Card, ContextId};
use crate::abi::*;
use crate::host::dma::Memory;

/// One call's attributes, which lie at `address` in the process.
struct Call {
    context: ContextId,
    memory: Memory,
    address: u64,
    attributes: Vec<ib_uverbs_attr>,
}

impl Call {
    /// The attribute's length, its own eight bytes, and where those lie.
    fn find(&self, id: u32) -> Result<(usize, u64, u64), Errno> {
        let index = self.attributes.iter().position(|one| u32::from(one.attr_id) == id).ok_or(Errno::INVAL)?;
        let (attribute, offset) = (&self.attributes[index], index * size_of::<ib_uverbs_attr>());
        let address = self.address + (offset + offset_of!(ib_uverbs_attr, __bindgen_anon_1)) as u64;
        Ok((attribute.len.into(), u64::from_prefix(attribute.__bindgen_anon_1.bytes()), address))
    }

    /// A handle, or a number that travels in its attribute.
    fn number(&self, id: u32) -> Result<u64, Errno> {
        let (len, data, _) = self.find(id)?;
        Ok(if len == size_of::<u32>() { u32::from_prefix(&data.to_ne_bytes()).into() } else { data })
    }

    fn input(&self, id: u32) -> Result<Vec<u8>, Errno> {
        let (len, data, _) = self.find(id)?;
        let mut bytes = data.to_ne_bytes().to_vec();
        bytes.resize(len, 0);
        if len > size_of_val(&data) {
            self.memory.read(data, &mut bytes).map_err(|_| Errno::FAULT)?;
        }
        Ok(bytes)
    }

    fn output(&self, id: u32, bytes: &[u8]) -> Result<(), Errno> {
        let ((len, address, _), mut bytes) = (self.find(id)?, bytes.to_vec());
        bytes.resize(len, 0);
        self.memory.write(address, &bytes).map_err(|_| Errno::FAULT)
    }

    fn output_handle(&self, id: u32, handle: u32) -> Result<(), Errno> {
        self.memory.write(self.find(id)?.2, &u64::from(handle).to_ne_bytes()).map_err(|_| Errno::FAULT)
    }
}

/// Any descriptor that the call has made, and the address for its number.
type Outcome = Result<Option<(u64, OwnedFd)>, Refusal>;
type Method = fn(&mut Card, &Call) -> Outcome;

fn method(object: u32, number: u32, devx: bool) -> Option<(&'static str, Method)> {
    Some(match (object, number) {
        (UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR) => ("ibv_advise_mr", Card::advise_mr),
        (UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR) => ("ibv_reg_dmabuf_mr", Card::reg_dmabuf_mr),
        // The kernel lets any context ask for the card's capabilities.
        (MLX5_IB_OBJECT_DEVX, MLX5_IB_METHOD_DEVX_OTHER) => ("mlx5dv_devx_general_cmd", Card::general_command),
        _ if !devx => return None,
        (MLX5_IB_OBJECT_DEVX_OBJ, MLX5_IB_METHOD_DEVX_OBJ_MODIFY) => ("mlx5dv_devx_qp_modify", Card::modify_object),
        (MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_REG) => ("mlx5dv_devx_umem_reg", Card::reg_umem),
        (MLX5_IB_OBJECT_DEVX_UMEM, MLX5_IB_METHOD_DEVX_UMEM_DEREG) => ("mlx5dv_devx_umem_dereg", |_, _| Ok(None)),
        (MLX5_IB_OBJECT_DEVX_ASYNC_EVENT_FD, MLX5_IB_METHOD_DEVX_ASYNC_EVENT_FD_ALLOC) => {
            ("mlx5dv_devx_create_event_channel", Card::create_event_channel)
        }
        _ => return None,
    })
}

impl Card {
    /// Returns the same as `command`.
    pub fn ioctl(&mut self, context: ContextId, body: &[u8]) -> Result<(i64, Option<OwnedFd>), Errno> {
        const HEADER: usize = size_of::<ib_uverbs_ioctl_hdr>();
        let (address, rest) = body.split_at_checked(size_of::<u64>()).ok_or(Errno::INVAL)?;
        let (header, attributes) = rest.split_at_checked(HEADER).ok_or(Errno::INVAL)?;
        let ib_uverbs_ioctl_hdr { object_id, method_id, .. } = Plain::from_prefix(header);
        let (memory, devx) = (self.contexts[&context].memory, self.contexts[&context].devx);
        let (name, method) = method(object_id.into(), method_id.into(), devx).ok_or(Errno::PROTONOSUPPORT)?;
        let attributes = attributes.chunks(size_of::<ib_uverbs_attr>()).map(Plain::from_prefix).collect();
        self.read_clock();
        self.hear_context(context);
        let call = Call { context, memory, address: u64::from_prefix(address) + HEADER as u64, attributes };
        let made = method(self, &call).map_err(|why| self.refuse_command(context, name, why))?;
        Ok(made.map_or((0, None), |(address, file)| (address as i64, Some(file))))
    }

    fn advise_mr(&mut self, call: &Call) -> Outcome {
        if !self.spec_of(call.context).paging {
            return Err(Errno::OPNOTSUPP.into());
        }
        let domain = self.own_domain(call.context, call.number(UVERBS_ATTR_ADVISE_MR_PD_HANDLE)? as u32)?;
        let advice = call.number(UVERBS_ATTR_ADVISE_MR_ADVICE)? as u32;
        for sge in call.input(UVERBS_ATTR_ADVISE_MR_SGE_LIST)?.chunks(size_of::<ib_uverbs_sge>()) {
            let ib_uverbs_sge { addr, length, lkey } = Plain::from_prefix(sge);
            self.prefetch(call.context, domain, Span { key: lkey, address: addr, len: length.into() }, advice)?;
        }
        Ok(None)
    }

    fn reg_dmabuf_mr(&mut self, call: &Call) -> Outcome {
        if !self.spec_of(call.context).dmabuf {
            return Err(Errno::OPNOTSUPP.into());
        }
        let offset = call.number(UVERBS_ATTR_REG_DMABUF_MR_OFFSET)?;
        let len = call.number(UVERBS_ATTR_REG_DMABUF_MR_LENGTH)?;
        let address = call.number(UVERBS_ATTR_REG_DMABUF_MR_IOVA)?;
        let access = call.number(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS)? as u32;
        let page = rustix::param::page_size() as u64;
        require!(
            offset % page == address % page,
            Alignment,
            "offset {offset:#x} and iova {address:#x} differ in a page"
        );
        // Programs probe for the method with a descriptor of -1.
        let number = call.number(UVERBS_ATTR_REG_DMABUF_MR_FD)? as i32;
        if number < 0 {
            return Err(Errno::BADF.into());
        }
        let owner = process::pidfd_open(Pid::from_raw(call.memory.pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        let file = process::pidfd_getfd(owner, number, PidfdGetfdFlags::empty())?;
        // Only a memfd has seals, as only a dmabuf would do.
        rustix::fs::fcntl_get_seals(&file).map_err(|_| Errno::INVAL)?;
        let domain = call.number(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)? as u32;
        let (domain, range) = self.check_region(call.context, domain, address, len, access)?;
        let size = rustix::fs::fstat(&file)?.st_size as u64;
        require!(offset.saturating_add(len) <= size, Bounds, "{len} bytes at {offset:#x} leave a dmabuf of {size}");
        if self.strikes(Fault::RegFail, call.context) {
            return Err(Errno::NOMEM.into());
        }
        let start = Place::File(Rc::new(File::from(file)), offset);
        let key = self.add_region(call.context, Region { domain, range, start, access, pages: Pages::Foreign });
        self.count(call.context, Counter::DmabufRegistrations, 1);
        call.output_handle(UVERBS_ATTR_REG_DMABUF_MR_HANDLE, key)?;
        call.output(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, key.bytes())?;
        call.output(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, key.bytes())?;
        Ok(None)
    }

    fn general_command(&mut self, call: &Call) -> Outcome {
        let answer = self.query_capabilities(call.context, &call.input(MLX5_IB_ATTR_DEVX_OTHER_CMD_IN)?)?;
        call.output(MLX5_IB_ATTR_DEVX_OTHER_CMD_OUT, &answer)?;
        Ok(None)
    }

    fn modify_object(&mut self, call: &Call) -> Outcome {
        let id = self.own_qp(call.context, call.number(MLX5_IB_ATTR_DEVX_OBJ_MODIFY_HANDLE)? as u32)?;
        self.modify_by_firmware(id, &call.input(MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_IN)?)?;
        call.output(MLX5_IB_ATTR_DEVX_OBJ_MODIFY_CMD_OUT, &[])?;
        Ok(None)
    }

    /// No queue can be made from it, so it is only a number.
    fn reg_umem(&mut self, call: &Call) -> Outcome {
        let handle = self.new_handle();
        call.output_handle(MLX5_IB_ATTR_DEVX_UMEM_REG_HANDLE, handle)?;
        call.output(MLX5_IB_ATTR_DEVX_UMEM_REG_OUT_ID, handle.bytes())?;
        Ok(None)
    }

    /// Nothing can subscribe to it, so it never has an event.
    fn create_event_channel(&mut self, call: &Call) -> Outcome {
        let file = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?;
        Ok(Some((call.find(MLX5_IB_ATTR_DEVX_ASYNC_EVENT_FD_ALLOC_HANDLE)?.2, file)))
    }
}
