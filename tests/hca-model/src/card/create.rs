//! Creating and destroying queues.

use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;

use super::commands::{Command, Reply, Response};
use super::counters::Counter;
use super::cq::Cq;
use super::qp::{Kind, Qp};
use super::query::{MAX_CQ_LEN, MAX_QUEUE_LEN};
use super::receive::{ReceiveRing, Srq};
use super::rules::{Refusal, breach, require};
use super::tags::{MAX_TAGS, TagList};
use super::{Card, ContextId, Handle, QpId};
use crate::abi::*;
use crate::host::uar;

/// QPNs have 24 bits.
const MAX_QPN: u32 = 0xff_ffff;

impl Card {
    pub(super) fn own_qp(&self, context: ContextId, handle: Handle) -> Result<QpId, Errno> {
        let id = (self.contexts[&context].device, handle);
        self.qps.get(&id).filter(|qp| qp.context == context).map(|_| id).ok_or(Errno::INVAL)
    }

    fn own_cq(&self, command: &Command, handle: Handle) -> Result<&Cq, Refusal> {
        let cq = self.cqs.get(&handle).filter(|cq| cq.context == command.context);
        Ok(cq.ok_or_else(|| breach!(AttributeValue, "a CQ is missing, or belongs to another context"))?)
    }

    fn own_srq(&mut self, command: &Command, handle: Handle) -> Result<&mut Srq, Refusal> {
        let srq = self.srqs.get_mut(&handle).filter(|srq| srq.context == command.context);
        Ok(srq.ok_or_else(|| breach!(AttributeValue, "the SRQ is missing, or belongs to another context"))?)
    }

    pub(super) fn create_cq(&mut self, command: &Command) -> Reply {
        let core = command.either_form::<ib_uverbs_create_cq, ib_uverbs_ex_create_cq>();
        let driver = command.driver::<ib_uverbs_create_cq, mlx5_ib_create_cq>();
        if core.cqe >= MAX_CQ_LEN || !matches!(driver.cqe_size, 64 | 128) {
            return Err(Errno::INVAL.into());
        }
        if driver.cqe_comp_en != 0 || core.flags & !IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN != 0 {
            return Err(Errno::OPNOTSUPP.into());
        }
        let memory = self.contexts[&command.context].memory;
        let mut channel = None;
        if core.comp_channel >= 0 {
            let file = std::fs::metadata(format!("/proc/{}/fd/{}", memory.pid, core.comp_channel));
            let inode = file.map_err(|_| Errno::BADF)?.ino();
            let found = self.channels.iter().find(|(_, (_, queue))| queue.inode() == Some(inode));
            channel = Some(*found.ok_or(Errno::BADF)?.0);
        }
        let (handle, cq) = (self.new_handle(), Cq::new(command.context, memory, &core, &driver, channel));
        self.check_locked(command.context, 0, Some(cq.footprint()))?;
        let base = ib_uverbs_create_cq_resp { cq_handle: handle, cqe: cq.len - 1, ..Default::default() };
        self.cqs.insert(handle, cq);
        let response_length = size_of::<ib_uverbs_ex_create_cq_resp>() as u32;
        let len = if command.extended { response_length as usize } else { size_of_val(&base) };
        let core = ib_uverbs_ex_create_cq_resp { base, comp_mask: 0, response_length };
        Ok(Response::new(&core).cut(len).and(&mlx5_ib_create_cq_resp { cqn: handle, reserved: 0 }))
    }

    pub(super) fn destroy_cq(&mut self, command: &Command) -> Reply {
        let handle = command.core::<ib_uverbs_destroy_cq>().cq_handle;
        let &Cq { name, channel, .. } = self.own_cq(command, handle)?;
        if let Some(qp) =
            self.qps.values().find(|qp| [qp.init.send_cq_handle, qp.init.recv_cq_handle].contains(&handle))
        {
            return Err(breach!(Teardown, "{qp} still uses CQ {handle}").into());
        }
        let mut lists = self.srqs.values().filter_map(|srq| srq.tags.as_ref());
        require!(lists.all(|list| list.cq != handle), Teardown, "an SRQ's tag list still uses CQ {handle}");
        self.cqs.remove(&handle);
        let channel = channel.and_then(|channel| self.channels.get_mut(&channel));
        Ok(Response::new(&ib_uverbs_destroy_cq_resp {
            comp_events_reported: channel.map_or(0, |(_, queue)| queue.retire(name)),
            async_events_reported: self.retire_events(command.context, name),
        }))
    }

    pub(super) fn create_srq(&mut self, command: &Command) -> Reply {
        let core = command.core::<ib_uverbs_create_srq>();
        self.add_srq(command, core, command.driver::<ib_uverbs_create_srq, _>(), None)
    }

    pub(super) fn create_tag_srq(&mut self, command: &Command) -> Reply {
        let request = command.core::<ib_uverbs_create_xsrq>();
        let driver = command.driver::<ib_uverbs_create_xsrq, mlx5_ib_create_srq>();
        if request.srq_type != IBV_SRQT_TM || !self.spec_of(command.context).tag_matching {
            return Err(Errno::OPNOTSUPP.into());
        }
        self.own_cq(command, request.cq_handle)?;
        let tags = request.max_num_tags;
        require!((1..=MAX_TAGS).contains(&tags), AttributeValue, "{tags} tags are outside 1..={MAX_TAGS}");
        let ib_uverbs_create_xsrq { user_handle, pd_handle, max_wr, max_sge, .. } = request;
        let core = ib_uverbs_create_srq { user_handle, pd_handle, max_wr, max_sge, ..Default::default() };
        let list = TagList::new(request.cq_handle, driver.uidx, tags);
        self.add_srq(command, core, driver, Some(list))
    }

    fn add_srq(
        &mut self,
        command: &Command,
        core: ib_uverbs_create_srq,
        driver: mlx5_ib_create_srq,
        tags: Option<TagList>,
    ) -> Reply {
        let domain = self.own_domain(command.context, core.pd_handle)?;
        if core.max_wr >= MAX_QUEUE_LEN || driver.flags != 0 {
            return Err(Errno::INVAL.into());
        }
        let mut srq = Srq::new(command.context, self.contexts[&command.context].memory, domain, &core, &driver);
        srq.tags = tags;
        self.check_locked(command.context, 0, Some(srq.footprint()))?;
        let (handle, max_wr, max_sge) = (self.new_handle(), srq.len() - 1, core.max_sge);
        self.srqs.insert(handle, srq);
        let core = ib_uverbs_create_srq_resp { srq_handle: handle, max_wr, max_sge, ..Default::default() };
        Ok(Response::new(&core).and(&mlx5_ib_create_srq_resp { srqn: handle, reserved: 0 }))
    }

    pub(super) fn modify_srq(&mut self, command: &Command) -> Reply {
        let request = command.core::<ib_uverbs_modify_srq>();
        let srq = self.own_srq(command, request.srq_handle)?;
        require!(request.attr_mask & IBV_SRQ_MAX_WR == 0, AttributeMask, "an mlx5 SRQ cannot be resized");
        if request.attr_mask & IBV_SRQ_LIMIT != 0 {
            require!(request.srq_limit < srq.len(), AttributeValue, "the limit is larger than the SRQ");
            srq.limit = request.srq_limit;
        }
        Ok(Response::default())
    }

    pub(super) fn query_srq(&mut self, command: &Command) -> Reply {
        let srq = self.own_srq(command, command.core::<ib_uverbs_query_srq>().srq_handle)?;
        let (max_wr, max_sge, srq_limit) = (srq.len() - 1, srq.max_segments, srq.limit);
        Ok(Response::new(&ib_uverbs_query_srq_resp { max_wr, max_sge, srq_limit, reserved: 0 }))
    }

    pub(super) fn destroy_srq(&mut self, command: &Command) -> Reply {
        let handle = command.core::<ib_uverbs_destroy_srq>().srq_handle;
        let name = self.own_srq(command, handle)?.name;
        if let Some(qp) = self.qps.values().find(|qp| qp.srq == Some(handle)) {
            return Err(breach!(Teardown, "{qp} still uses SRQ {handle}").into());
        }
        self.srqs.remove(&handle);
        Ok(Response::new(&ib_uverbs_destroy_srq_resp { events_reported: self.retire_events(command.context, name) }))
    }

    pub(super) fn create_qp(&mut self, command: &Command) -> Reply {
        let init = command.either_form::<ib_uverbs_create_qp, ib_uverbs_ex_create_qp>();
        let driver = command.driver::<ib_uverbs_create_qp, mlx5_ib_create_qp>();
        let flag = |flag: u32| driver.flags & flag != 0;
        let device = self.contexts[&command.context].device;
        let has_dc = self.devices[device].spec.dc;
        let (kind, created) = match init.qp_type.into() {
            _ if init.create_flags != 0 || flag(MLX5_QP_FLAG_SIGNATURE) => return Err(Errno::OPNOTSUPP.into()),
            IBV_QPT_RC => (Kind::Rc, Counter::RcQpsCreated),
            IBV_QPT_UD => (Kind::Ud, Counter::UdQpsCreated),
            IBV_QPT_DRIVER if has_dc && flag(MLX5_QP_FLAG_TYPE_DCI) => (Kind::Dci, Counter::DcisCreated),
            IBV_QPT_DRIVER if has_dc && flag(MLX5_QP_FLAG_TYPE_DCT) => (Kind::Dct, Counter::DctsCreated),
            _ => return Err(Errno::OPNOTSUPP.into()),
        };
        let domain = self.own_domain(command.context, init.pd_handle)?;
        let srq = (init.is_srq != 0).then_some(init.srq_handle);
        if srq.is_some() || kind == Kind::Dct {
            let matches_tags = self.own_srq(command, srq.unwrap_or(0))?.tags.is_some();
            require!(!matches_tags || kind == Kind::Rc, AttributeValue, "only an RC QP may use an SRQ with tags");
        }
        // A CQE carries half its size. These conditions are the kernel's.
        let send_room = u64::from(self.own_cq(command, init.send_cq_handle)?.entry_size / 2);
        let receive_room = u64::from(self.own_cq(command, init.recv_cq_handle)?.entry_size / 2);
        let scatters = flag(MLX5_QP_FLAG_SCATTER_CQE);
        let scatters_receives = scatters && (kind == Kind::Rc || kind == Kind::Dct && receive_room == 64);
        let scatters_reads = scatters && (init.sq_sig_all != 0 || flag(MLX5_QP_FLAG_ALLOW_SCATTER_CQE));

        let number = self.devices[device].next_qpn;
        let dynamic = flag(MLX5_QP_FLAG_BFREG_INDEX);
        if number > MAX_QPN || dynamic && driver.bfreg_index >= uar::DYNAMIC_REGISTERS {
            return Err(Errno::NOMEM.into());
        }
        self.devices[device].next_qpn += 1;
        let register_size = self.devices[device].register_size();
        let context = self.context_mut(command.context);
        // The last registers serve one QP each, and go first. Register 0 has no BlueFlame buffer.
        let first_dedicated = context.static_registers - context.dedicated_registers;
        let is_free = |&index: &u32| {
            let register = context.registers.get(&context.uar.register_offset(false, index, register_size));
            register.is_none_or(|register| register.is_unused())
        };
        let dedicated =
            if dynamic { Some(driver.bfreg_index) } else { (first_dedicated..context.static_registers).find(is_free) };
        let index = dedicated.unwrap_or(1 + context.qps_created % (first_dedicated - 1));
        self.count(command.context, Counter::UdQpsOnSharedRegisters, (kind == Kind::Ud && dedicated.is_none()).into());
        let context = self.context_mut(command.context);
        context.qps_created += 1;
        let register = context.uar.register_offset(dynamic, index, register_size);
        let receive = ReceiveRing::new(driver.buf_addr, driver.rq_wqe_count, 1 << driver.rq_wqe_shift);
        let qp = Qp {
            kind,
            number,
            context: command.context,
            memory: context.memory,
            domain,
            init,
            user_index: driver.uidx,
            dc_key: u64::from_prefix(driver.__bindgen_anon_1.bytes()),
            srq,
            receive_scatter: if scatters_receives { receive_room } else { 0 },
            read_scatter: if scatters_reads { send_room } else { 0 },
            record: driver.db_addr,
            register,
            send_ring: receive.end(),
            send_blocks: driver.sq_wqe_count,
            state: IBV_QPS_RESET,
            attributes: Default::default(),
            route: None,
            send: Default::default(),
            receive,
            claims: Default::default(),
        };
        self.check_locked(command.context, 0, Some(qp.footprint()))?;
        if driver.sq_wqe_count > 0 {
            let registers = &mut self.context_mut(command.context).registers;
            registers.entry(register).or_default().add(driver.db_addr, (device, number));
        }
        self.qps.insert((device, number), qp);
        self.count(command.context, created, 1);
        self.count(command.context, Counter::Qps, 1);

        let base = ib_uverbs_create_qp_resp {
            qp_handle: number,
            // A DCT learns its number at RTR.
            qpn: if kind == Kind::Dct { 0 } else { number },
            max_send_wr: init.max_send_wr,
            max_recv_wr: init.max_recv_wr,
            max_send_sge: init.max_send_sge,
            max_recv_sge: init.max_recv_sge,
            max_inline_data: init.max_inline_data,
            ..Default::default()
        };
        let response_length = size_of::<ib_uverbs_ex_create_qp_resp>() as u32;
        let len = if command.extended { response_length as usize } else { size_of_val(&base) };
        // libmlx5 also counts each page's two fast-path registers.
        let bfreg_index = index / uar::REGISTERS_PER_PAGE * 4 + index % uar::REGISTERS_PER_PAGE;
        let core = ib_uverbs_ex_create_qp_resp { base, comp_mask: 0, response_length };
        Ok(Response::new(&core).cut(len).and(&mlx5_ib_create_qp_resp { bfreg_index, ..Default::default() }))
    }

    pub(super) fn destroy_qp(&mut self, command: &Command) -> Reply {
        let id = self.own_qp(command.context, command.core::<ib_uverbs_destroy_qp>().qp_handle)?;
        self.check_all_rung(id);
        let name = self.qps[&id].init.user_handle;
        self.remove_qp(id);
        Ok(Response::new(&ib_uverbs_destroy_qp_resp { events_reported: self.retire_events(command.context, name) }))
    }

    pub(super) fn remove_qp(&mut self, id: QpId) {
        self.reset(id);
        let Some(qp) = self.qps.remove(&id) else { return };
        self.count(qp.context, Counter::Qps, -1);
        if let Some(register) = self.context_mut(qp.context).registers.get_mut(&qp.register) {
            register.remove(id);
        }
    }
}
