//! `infiniband/verbs.h`.

use std::ffi::{c_char, c_int, c_void};
use std::marker::PhantomData;

pub enum ibv_pd {}
pub enum ibv_cq {}
pub enum ibv_srq {}
pub enum ibv_ah {}

type Post<Queue, Request> = Option<unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int>;

/// Where an `ibv_context` has its last field, `abi_compat`. The mutex before it changes, and so is not declared.
pub const ABI_COMPAT_OFFSET: usize = size_of::<ibv_context>() + size_of::<libc::pthread_mutex_t>();

/// A verb that is neither a symbol nor in `ibv_context`, but in the `verbs_context` that ends with it.
pub struct ExtendedVerb<F> {
    pub name: &'static str,
    /// How far before the `ibv_context` it lies, in pointers.
    pub distance: usize,
    function: PhantomData<F>,
}

const fn extended<F>(name: &'static str, distance: usize) -> ExtendedVerb<F> {
    ExtendedVerb { name, distance, function: PhantomData }
}

type QueryDevice = unsafe extern "C" fn(*mut ibv_context, *const c_void, *mut ibv_device_attr_ex, usize) -> c_int;
type CreateSrq = unsafe extern "C" fn(*mut ibv_context, *mut ibv_srq_init_attr_ex) -> *mut ibv_srq;
type Advise = unsafe extern "C" fn(*mut ibv_pd, u32, u32, *mut ibv_sge, u32) -> c_int;

pub const CREATE_SRQ_EX: ExtendedVerb<CreateSrq> = extended("create_srq_ex", 5);
pub const QUERY_DEVICE_EX: ExtendedVerb<QueryDevice> = extended("query_device_ex", 13);
pub const ADVISE_MR: ExtendedVerb<Advise> = extended("advise_mr", 39);

c_structs! {
    struct ibv_device {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: u32,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    }

    /// The data path's verbs are not symbols, so they are called through this table.
    struct ibv_context {
        device: *mut ibv_device,
        _before_poll: [usize; 11],
        poll_cq as "ops.poll_cq": Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        _before_srq: [usize; 8],
        post_srq_recv as "ops.post_srq_recv": Post<ibv_srq, ibv_recv_wr>,
        _before_send: [usize; 4],
        post_send as "ops.post_send": Post<ibv_qp, ibv_send_wr>,
        post_recv as "ops.post_recv": Post<ibv_qp, ibv_recv_wr>,
        _last_ops: [usize; 5],
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        ..more
    }

    struct ibv_device_attr {
        _firmware_and_guids: [u64; 10],
        max_mr_size: u64,
        _pages_and_vendor: [u32; 5],
        max_qp: u32,
        max_qp_wr: u32,
        _flags_to_cq: [u32; 4],
        max_cqe: u32,
        _mr_and_pd: [u32; 2],
        max_qp_rd_atom: u32,
        _other_read_limits: [u32; 2],
        max_qp_init_rd_atom: u32,
        _end_to_end_reads: u32,
        atomic_cap: u32,
        _end_to_end_to_fmr: [u32; 11],
        max_srq: u32,
        max_srq_wr: u32,
        _srq_sge_to_ack_delay: [u8; 7],
        phys_port_cnt: u8,
    }

    struct ibv_device_attr_ex {
        orig_attr: ibv_device_attr,
        comp_mask: u32,
        odp_general_caps as "odp_caps.general_caps": u64,
        rc_odp_caps as "odp_caps.per_transport_caps.rc_odp_caps": u32,
        _other_odp_caps: [u32; 3],
        _clock_to_rss: [u64; 8],
        _work_queues_to_raw_packets: [u32; 5],
        max_rndv_hdr_size as "tm_caps.max_rndv_hdr_size": u32,
        max_num_tags as "tm_caps.max_num_tags": u32,
        tm_flags as "tm_caps.flags": u32,
        _list_limits: [u32; 2],
        ..more
    }

    struct ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: u32,
        port_cap_flags: u32,
        max_msg_sz: u32,
        _counters: [u32; 2],
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        _subnet_manager: [u8; 5],
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
        ..more
    }

    struct ibv_async_event {
        element: usize,
        event_type: u32,
    }

    struct ibv_mr {
        _context_and_pd: [usize; 2],
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    struct ibv_qp {
        _context_to_srq: [usize; 6],
        handle: u32,
        qp_num: u32,
        ..more
    }

    struct ibv_ah_attr {
        _alignment: [u64; 0],
        dgid as "grh.dgid": [u8; 16],
        flow_label as "grh.flow_label": u32,
        sgid_index as "grh.sgid_index": u8,
        hop_limit as "grh.hop_limit": u8,
        traffic_class as "grh.traffic_class": u8,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    struct ibv_cq_init_attr_ex {
        cqe: u32,
        _optional: [u64; 6],
    }

    struct ibv_srq_init_attr {
        srq_context: *mut c_void,
        max_wr as "attr.max_wr": u32,
        max_sge as "attr.max_sge": u32,
        srq_limit as "attr.srq_limit": u32,
        // libibverbs reads this padding, and Rust zeroes only fields.
        _padding: u32,
    }

    struct ibv_srq_init_attr_ex {
        srq_context: *mut c_void,
        max_wr as "attr.max_wr": u32,
        max_sge as "attr.max_sge": u32,
        srq_limit as "attr.srq_limit": u32,
        comp_mask: u32,
        srq_type: u32,
        pd: *mut ibv_pd,
        xrcd: *mut c_void,
        cq: *mut ibv_cq,
        max_num_tags as "tm_cap.max_num_tags": u32,
        max_ops as "tm_cap.max_ops": u32,
    }

    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    /// Starts as `ibv_qp_init_attr` does, so it serves `ibv_create_qp` too.
    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        _extensions: [u64; 8],
    }

    struct ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        _alternate_key_and_drain: [u8; 4],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alternate_path: [u8; 2],
        rate_limit: u32,
    }

    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    /// An atomic's `compare_add` lies where `rkey_or_remote_qpn` and `remote_qkey` do.
    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        remote_addr_or_ah as "wr.rdma.remote_addr": u64,
        rkey_or_remote_qpn as "wr.ud.remote_qpn": u32,
        remote_qkey as "wr.ud.remote_qkey": u32,
        swap as "wr.atomic.swap": u64,
        atomic_rkey as "wr.atomic.rkey": u32,
        _other_operations: [u32; 15],
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        _source: [u32; 4],
    }
}

c_constants! {
    u8 {
        IBV_LINK_LAYER_ETHERNET = 2,
        IBV_QPF_GRH_REQUIRED = 1,
    }
    u32 {
        IBV_TRANSPORT_IB = 0,
        IBV_FORK_UNNEEDED = 2,
        IBV_PORT_INIT = 2,
        IBV_PORT_ARMED = 3,
        IBV_PORT_ACTIVE = 4,
        IBV_EVENT_CQ_ERR = 0,
        IBV_EVENT_DEVICE_FATAL = 8,
        IBV_EVENT_SRQ_ERR = 14,
        IBV_EVENT_QP_LAST_WQE_REACHED = 16,
        IBV_ACCESS_LOCAL_WRITE = 1,
        IBV_ACCESS_REMOTE_WRITE = 2,
        IBV_ACCESS_REMOTE_READ = 4,
        IBV_ACCESS_REMOTE_ATOMIC = 8,
        IBV_ACCESS_ON_DEMAND = 64,
        IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
        IBV_ATOMIC_NONE = 0,
        IBV_ATOMIC_GLOB = 2,
        IBV_ODP_SUPPORT = 1,
        IBV_ODP_SUPPORT_WRITE = 4,
        IBV_ODP_SUPPORT_READ = 8,
        IBV_ODP_SUPPORT_ATOMIC = 16,
        IBV_ADVISE_MR_ADVICE_PREFETCH = 0,
        IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE = 1,
        IBV_ADVISE_MR_FLAG_FLUSH = 1,
        IBV_TM_CAP_RC = 1,
        IBV_TMH_RNDV = 1,
        IBV_TMH_FIN = 2,
        IBV_TMH_EAGER = 3,
        IBV_SRQT_TM = 2,
        IBV_SRQ_INIT_ATTR_TYPE = 1,
        IBV_SRQ_INIT_ATTR_PD = 2,
        IBV_SRQ_INIT_ATTR_CQ = 8,
        IBV_SRQ_INIT_ATTR_TM = 16,
        IBV_QPT_RC = 2,
        IBV_QPT_UD = 4,
        IBV_QPT_DRIVER = 0xff,
        IBV_QP_INIT_ATTR_PD = 1,
        IBV_QPS_RESET = 0,
        IBV_QPS_INIT = 1,
        IBV_QPS_RTR = 2,
        IBV_QPS_RTS = 3,
        IBV_QPS_ERR = 6,
        IBV_QP_STATE = 1,
        IBV_QP_ACCESS_FLAGS = 1 << 3,
        IBV_QP_PKEY_INDEX = 1 << 4,
        IBV_QP_PORT = 1 << 5,
        IBV_QP_QKEY = 1 << 6,
        IBV_QP_AV = 1 << 7,
        IBV_QP_PATH_MTU = 1 << 8,
        IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10,
        IBV_QP_RNR_RETRY = 1 << 11,
        IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
        IBV_QP_MIN_RNR_TIMER = 1 << 15,
        IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
        IBV_QP_DEST_QPN = 1 << 20,
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_SEND = 2,
        IBV_WR_RDMA_READ = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
        IBV_SEND_FENCE = 1,
        IBV_SEND_SIGNALED = 2,
        IBV_SEND_INLINE = 8,
        IBV_WC_SUCCESS = 0,
        IBV_WC_LOC_LEN_ERR = 1,
        IBV_WC_LOC_PROT_ERR = 4,
        IBV_WC_WR_FLUSH_ERR = 5,
        IBV_WC_REM_INV_REQ_ERR = 9,
        IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_REM_OP_ERR = 11,
        IBV_WC_RETRY_EXC_ERR = 12,
        IBV_WC_REM_ABORT_ERR = 16,
    }
}
