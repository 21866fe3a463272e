//! What the card says of itself. The limits are a ConnectX-5's.

use rustix::io::Errno;

use super::commands::{Command, Reply, Response};
use super::device::{GID_TABLE_LEN, PCI_DEVICE, PORT};
use super::{Card, events, paging, tags};
use crate::abi::*;
use crate::host::uar;

pub const MAX_QUEUE_LEN: u32 = 1 << 15;
pub const MAX_CQ_LEN: u32 = 1 << 22;
pub const MAX_READS: u8 = 16;
const MAX_QPS: u32 = 1 << 18;
const MAX_OBJECTS: u32 = 1 << 24;
const MAX_SEND_WQE: u16 = 1024;
const MAX_RECEIVE_WQE: u16 = 512;
const MAX_SEGMENTS: u32 = 30;
/// Mellanox's IEEE number.
const VENDOR_ID: u32 = 0x02c9;
/// 16.35.1012.
const FIRMWARE: u64 = 16 << 32 | 35 << 16 | 1012;
/// InfiniBand's physical states.
const LINK_POLLING: u8 = 2;
const LINK_UP: u8 = 5;

impl Card {
    pub(super) fn get_context(&mut self, command: &Command) -> Reply {
        let request = command.driver::<ib_uverbs_get_context, mlx5_ib_alloc_ucontext_req_v2>();
        // libmlx5 then asks again without DEVX.
        let devx = request.flags & MLX5_IB_ALLOC_UCTX_DEVX != 0;
        if (devx && !self.spec_of(command.context).devx) || request.max_cqe_version == 0 {
            return Err(Errno::OPNOTSUPP.into());
        }
        let (queue, file) = events::Queue::new()?;
        let register_size = self.devices[self.contexts[&command.context].device].register_size();
        let context = self.context_mut(command.context);
        (context.events, context.devx) = (Some(queue), devx);
        context.static_registers = request.total_num_bfregs.clamp(uar::REGISTERS_PER_PAGE, uar::DYNAMIC_REGISTERS);
        context.dedicated_registers = request.num_low_latency_bfregs.min(context.static_registers - 2);
        let driver = mlx5_ib_alloc_ucontext_resp {
            qp_tab_size: MAX_QPS,
            bf_reg_size: register_size as u32,
            tot_bfregs: context.static_registers,
            cache_line_size: 64,
            max_sq_desc_sz: MAX_SEND_WQE,
            max_rq_desc_sz: MAX_RECEIVE_WQE,
            max_send_wqebb: MAX_QUEUE_LEN,
            max_recv_wr: MAX_QUEUE_LEN,
            max_srq_recv_wr: MAX_QUEUE_LEN,
            num_ports: 1,
            response_length: size_of::<mlx5_ib_alloc_ucontext_resp>() as u32,
            cqe_version: 1,
            cmds_supp_uhw: (MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH) as u8,
            log_uar_size: rustix::param::page_size().ilog2(),
            num_uars_per_page: 1,
            num_dyn_bfregs: uar::DYNAMIC_REGISTERS,
            ..Default::default()
        };
        let core = ib_uverbs_get_context_resp { num_comp_vectors: 1, ..Default::default() };
        Ok(Response::new(&core).and(&driver).with_file(file))
    }

    pub(super) fn query_device(&mut self, command: &Command) -> Reply {
        let guid = u64::from_ne_bytes(self.devices[self.contexts[&command.context].device].guid());
        let spec = self.spec_of(command.context);
        let base = ib_uverbs_query_device_resp {
            fw_ver: FIRMWARE,
            node_guid: guid,
            sys_image_guid: guid,
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id: VENDOR_ID,
            vendor_part_id: PCI_DEVICE,
            max_qp: MAX_QPS,
            max_qp_wr: MAX_QUEUE_LEN,
            device_cap_flags: IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN,
            max_sge: MAX_SEGMENTS,
            max_sge_rd: MAX_SEGMENTS,
            max_cq: MAX_OBJECTS,
            max_cqe: MAX_CQ_LEN - 1,
            max_mr: MAX_OBJECTS,
            max_pd: MAX_OBJECTS,
            max_qp_rd_atom: MAX_READS.into(),
            max_res_rd_atom: u32::from(MAX_READS) * MAX_QPS,
            max_qp_init_rd_atom: MAX_READS.into(),
            atomic_cap: if spec.atomics { IBV_ATOMIC_HCA } else { IBV_ATOMIC_NONE },
            max_ah: i32::MAX as u32,
            max_srq: MAX_OBJECTS / 2,
            max_srq_wr: MAX_QUEUE_LEN - 1,
            max_srq_sge: MAX_SEGMENTS + 1,
            max_pkeys: 1,
            local_ca_ack_delay: 16,
            phys_port_cnt: 1,
            ..Default::default()
        };
        if !command.extended {
            return Ok(Response::new(&base));
        }
        let core = ib_uverbs_ex_query_device_resp {
            device_cap_flags_ex: base.device_cap_flags.into(),
            base,
            odp_caps: if spec.paging { paging::capabilities() } else { Default::default() },
            tm_caps: if spec.tag_matching { tags::capabilities() } else { Default::default() },
            response_length: size_of::<ib_uverbs_ex_query_device_resp>() as u32,
            ..Default::default()
        };
        Ok(Response::new(&core).and(&mlx5_ib_query_device_resp {
            response_length: size_of::<mlx5_ib_query_device_resp>() as u32,
            flags: MLX5_IB_QUERY_DEV_RESP_FLAGS_SCAT2CQE_DCT,
            ..Default::default()
        }))
    }

    pub(super) fn query_port(&mut self, command: &Command) -> Reply {
        if command.core::<ib_uverbs_query_port>().port_num != PORT {
            return Err(Errno::INVAL.into());
        }
        let device = &self.devices[self.contexts[&command.context].device];
        let mtu_code = |bytes: u64| (bytes / super::qp::mtu_bytes(0)).ilog2() as u8;
        Ok(Response::new(&ib_uverbs_query_port_resp {
            max_msg_sz: device.spec.max_message as u32,
            gid_tbl_len: GID_TABLE_LEN.into(),
            pkey_tbl_len: 1,
            lid: device.lid(),
            sm_lid: if device.spec.roce { 0 } else { device.spec.sm_lid },
            state: if device.up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN } as u8,
            max_mtu: mtu_code(4096),
            active_mtu: mtu_code(device.spec.mtu),
            max_vl_num: 1,
            active_width: device.spec.link.0,
            active_speed: device.spec.link.1,
            phys_state: if device.up { LINK_UP } else { LINK_POLLING },
            link_layer: if device.spec.roce { IBV_LINK_LAYER_ETHERNET } else { IBV_LINK_LAYER_INFINIBAND } as u8,
            flags: if device.spec.grh_required { IB_UVERBS_QPF_GRH_REQUIRED as u8 } else { 0 },
            ..Default::default()
        }))
    }

    pub(super) fn query_qp(&mut self, command: &Command) -> Reply {
        let qp = &self.qps[&self.own_qp(command.context, command.core::<ib_uverbs_query_qp>().qp_handle)?];
        let (set, init) = (&qp.attributes, &qp.init);
        Ok(Response::new(&ib_uverbs_query_qp_resp {
            dest: set.dest,
            max_send_wr: init.max_send_wr,
            max_recv_wr: init.max_recv_wr,
            max_send_sge: init.max_send_sge,
            max_recv_sge: init.max_recv_sge,
            max_inline_data: init.max_inline_data,
            sq_sig_all: init.sq_sig_all,
            qkey: set.qkey,
            rq_psn: set.rq_psn,
            sq_psn: set.sq_psn,
            dest_qp_num: set.dest_qp_num,
            qp_access_flags: set.qp_access_flags,
            qp_state: qp.state as u8,
            cur_qp_state: qp.state as u8,
            path_mtu: set.path_mtu,
            max_rd_atomic: set.max_rd_atomic,
            max_dest_rd_atomic: set.max_dest_rd_atomic,
            min_rnr_timer: set.min_rnr_timer,
            port_num: set.port_num,
            timeout: set.timeout,
            retry_cnt: set.retry_cnt,
            rnr_retry: set.rnr_retry,
            ..Default::default()
        }))
    }
}
