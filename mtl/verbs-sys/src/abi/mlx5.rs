//! `infiniband/mlx5dv.h`. The card's own structures, named `mlx5_`, are big-endian.

use super::{ibv_ah, ibv_cq, ibv_qp, ibv_srq};

c_structs! {
    struct mlx5dv_qp_init_attr {
        comp_mask: u64,
        create_flags: u32,
        _padding: u32,
        dc_type as "dc_init_attr.dc_type": u32,
        dct_access_key as "dc_init_attr.dct_access_key": u64,
        send_ops_flags: u64,
    }

    struct mlx5dv_cq_init_attr {
        comp_mask: u64,
        cqe_comp_res_format: u8,
        flags: u32,
        cqe_size: u16,
    }

    struct mlx5dv_qp {
        dbrec: *mut u32,
        sq_buf as "sq.buf": *mut u8,
        sq_wqe_cnt as "sq.wqe_cnt": u32,
        sq_stride as "sq.stride": u32,
        rq_buf as "rq.buf": *mut u8,
        rq_wqe_cnt as "rq.wqe_cnt": u32,
        rq_stride as "rq.stride": u32,
        bf_reg as "bf.reg": *mut u8,
        bf_size as "bf.size": u32,
        comp_mask: u64,
        _on_request: [u64; 4],
    }

    struct mlx5dv_cq {
        buf: *mut u8,
        dbrec: *mut u32,
        cqe_cnt: u32,
        cqe_size: u32,
        cq_uar: *mut u8,
        cqn: u32,
        comp_mask: u64,
    }

    struct mlx5dv_srq {
        buf: *mut u8,
        dbrec: *mut u32,
        stride: u32,
        head: u32,
        tail: u32,
        comp_mask: u64,
        srqn: u32,
    }

    struct mlx5dv_ah {
        av: *mut mlx5_wqe_av,
        comp_mask: u64,
    }

    struct mlx5dv_obj {
        qp_in as "qp.in": *mut ibv_qp,
        qp_out as "qp.out": *mut mlx5dv_qp,
        cq_in as "cq.in": *mut ibv_cq,
        cq_out as "cq.out": *mut mlx5dv_cq,
        srq_in as "srq.in": *mut ibv_srq,
        srq_out as "srq.out": *mut mlx5dv_srq,
        _work_queue_and_device_memory: [usize; 4],
        ah_in as "ah.in": *mut ibv_ah,
        ah_out as "ah.out": *mut mlx5dv_ah,
        ..more
    }

    struct mlx5_wqe_ctrl_seg {
        opmod_idx_opcode: u32,
        qpn_ds: u32,
        _signature_and_stream: [u8; 3],
        fm_ce_se: u8,
        imm: u32,
    }

    struct mlx5_wqe_av {
        key: u64,
        dqp_dct: u32,
        stat_rate_sl: u8,
        fl_mlid: u8,
        rlid: u16,
        _global: [u8; 32],
    }

    struct mlx5_wqe_raddr_seg {
        raddr: u64,
        rkey: u32,
        reserved: u32,
    }

    struct mlx5_wqe_data_seg {
        byte_count: u32,
        lkey: u32,
        addr: u64,
    }

    struct mlx5_wqe_inl_data_seg {
        byte_count: u32,
    }

    struct mlx5_wqe_tm_seg {
        opcode: u8,
        flags: u8,
        index: u16,
        _before_count: [u8; 2],
        sw_cnt: u16,
        _before_tag: [u8; 8],
        append_tag: u64,
        append_mask: u64,
    }

    struct mlx5_wqe_srq_next_seg {
        _before: [u8; 2],
        next_wqe_index: u16,
        _after: [u8; 12],
    }

    struct mlx5_cqe64 {
        _source_or_scattered_data: [u64; 4],
        _user_index_and_immediate: [u8; 8],
        app: u8,
        app_op: u8,
        app_info: u16,
        byte_cnt: u32,
        _timestamp: u64,
        sop_drop_qpn: u32,
        wqe_counter: u16,
        signature: u8,
        op_own: u8,
    }

    struct mlx5_err_cqe {
        _before: [u8; 54],
        vendor_err_synd: u8,
        syndrome: u8,
        s_wqe_opcode_qpn: u32,
        wqe_counter: u16,
        signature: u8,
        op_own: u8,
    }
}

c_constants! {
    u8 {
        MLX5_OPCODE_NOP = 0,
        MLX5_OPCODE_RDMA_WRITE = 0x08,
        MLX5_OPCODE_SEND = 0x0a,
        MLX5_OPCODE_RDMA_READ = 0x10,
        MLX5_OPCODE_ATOMIC_CS = 0x11,
        MLX5_OPCODE_ATOMIC_FA = 0x12,
        MLX5_OPCODE_ATOMIC_MASKED_CS = 0x14,
        MLX5_OPCODE_ATOMIC_MASKED_FA = 0x15,
        MLX5_OPCODE_TAG_MATCHING = 0x28,
        MLX5_WQE_CTRL_CQ_UPDATE = 8,
        MLX5_WQE_CTRL_FENCE = 0x80,
        MLX5_CQE_OWNER_MASK = 1,
        MLX5_INLINE_SCATTER_32 = 4,
        MLX5_INLINE_SCATTER_64 = 8,
        MLX5_CQE_REQ = 0,
        MLX5_CQE_RESP_SEND = 2,
        MLX5_CQE_NO_PACKET = 6,
        MLX5_CQE_REQ_ERR = 13,
        MLX5_CQE_RESP_ERR = 14,
        MLX5_CQE_INVALID = 15,
        MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR = 1,
        MLX5_CQE_SYNDROME_LOCAL_PROT_ERR = 4,
        MLX5_CQE_SYNDROME_WR_FLUSH_ERR = 5,
        MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR = 0x12,
        MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR = 0x13,
        MLX5_CQE_SYNDROME_REMOTE_OP_ERR = 0x14,
        MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR = 0x15,
        MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR = 0x22,
    }
    u32 {
        MLX5_INLINE_SEG = 1 << 31,
        MLX5_EXTENDED_UD_AV = 1 << 31,
        MLX5DV_DCTYPE_DCT = 1,
        MLX5DV_DCTYPE_DCI = 2,
    }
    u64 {
        MLX5DV_QP_INIT_ATTR_MASK_DC = 2,
        MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE = 4,
        MLX5DV_OBJ_QP = 1,
        MLX5DV_OBJ_CQ = 2,
        MLX5DV_OBJ_SRQ = 4,
        MLX5DV_OBJ_AH = 32,
    }
    usize {
        MLX5_SEND_WQE_BB = 64,
        MLX5_RCV_DBR = 0,
        MLX5_SND_DBR = 1,
    }
}
