/* Each case breaks one rule, and then checks what a card would answer, for the run in which the rule is allowed. */
#include "rig.h"

static void create_only(enum kind kind)
{
    open_ends();
    create_queues(&a, kind);
    create_queues(&b, kind);
}

static void submit(struct wqe *wqe, enum ibv_wc_status status)
{
    publish(wqe);
    ring(wqe, 0);
    expect(&a, status);
}

static void write_to(void *address, uint32_t rkey)
{
    struct wqe wqe = begin(MLX5_OPCODE_RDMA_WRITE);
    add_remote(&wqe, address, rkey);
    add_pointer(&wqe, span(&a, 0, 8));
    submit(&wqe, IBV_WC_REM_ACCESS_ERR);
    expect_event(&b, IBV_EVENT_QP_ACCESS_ERR);
    CHECK(b.buffer[0] == 0);
}

static void send_fails(struct ibv_sge sge, enum ibv_wc_status status)
{
    send_by_hand(sge);
    expect(&a, status);
}

static void datagram_vanishes(void)
{
    post_receive(&b, 0, span(&b, 0, 8192));
    send_fails(span(&a, 0, 1000), IBV_WC_SUCCESS);
    expect_nothing(&b);
}

static struct mlx5dv_srq open_srq(void)
{
    struct mlx5dv_srq srq = {0};
    start(DC);
    CHECK(mlx5dv_init_obj(&(struct mlx5dv_obj){.srq = {b.srq, &srq}}, MLX5DV_OBJ_SRQ) == 0);
    return srq;
}

static void link_first_slot_to(uint16_t next)
{
    struct mlx5dv_srq srq = open_srq();
    post_receive(&b, 0, span(&b, 0, 64));
    post_receive(&b, 1, span(&b, 64, 64));
    ((struct mlx5_wqe_srq_next_seg *)srq.buf)->next_wqe_index = htobe16(next);
    step();
}

CASE(skipped_state) { create_only(RC); CHECK(move(&a, IBV_QPS_RTR, 0) == EINVAL); }
CASE(dct_to_error) { start(DC); CHECK(move(&b, IBV_QPS_ERR, 0) == EINVAL); }
CASE(missing_attribute) { create_only(UD); CHECK(move(&a, IBV_QPS_INIT, IBV_QP_QKEY) == EINVAL); }
CASE(access_flags_on_dci) { create_only(DC); CHECK(move(&a, IBV_QPS_INIT, IBV_QP_ACCESS_FLAGS) == EINVAL); }
CASE(cq_before_qp) { start(RC); CHECK(ibv_destroy_cq(a.cq) == EBUSY); }
CASE(srq_before_dct) { start(DC); CHECK(ibv_destroy_srq(b.srq) == EBUSY); }
CASE(domain_before_region) { open_ends(); CHECK(ibv_dealloc_pd(a.pd) == EBUSY); }
CASE(close_with_objects) { start(RC); CHECK(ibv_close_device(a.context) == 0 && counter("qps") == 1); }
CASE(unknown_rkey) { start(RC); write_to(b.buffer, b.mr->rkey ^ 1); }
CASE(write_past_region) { start(RC); write_to(b.buffer + BUFFER - 7, b.mr->rkey); }
CASE(write_to_read_only) { start(RC); write_to(b.buffer, ibv_reg_mr(b.pd, b.buffer, 8, IBV_ACCESS_REMOTE_READ)->rkey); }
CASE(remote_write_alone) { open_ends(); CHECK(!ibv_reg_mr(a.pd, a.buffer, 8, IBV_ACCESS_REMOTE_WRITE)); }
CASE(rkey_of_other_domain) { start(RC); write_to(b.buffer, ibv_reg_mr(ibv_alloc_pd(b.context), b.buffer, 8, ALL_RIGHTS)->rkey); }
CASE(send_past_region) { start(RC); send_fails(span(&a, BUFFER - 7, 8), IBV_WC_LOC_PROT_ERR); }
CASE(empty_pointer) { start(RC); send_fails(span(&a, 0, 0), IBV_WC_LOC_QP_OP_ERR); }
CASE(message_above_limit) { start(RC); send_fails(span(&a, 0, a.port.max_msg_sz + 1), IBV_WC_LOC_LEN_ERR); }
CASE(datagram_above_peer_mtu) { start(UD); datagram_vanishes(); }
CASE(wrong_qkey) { start(UD); a.av.key.qkey.qkey = QKEY & ~0x80; datagram_vanishes(); }
CASE(swapped_lid) { start(UD); a.av.rlid = b.port.lid; datagram_vanishes(); }
CASE(truncated_qpn) { start(UD); a.av.dqp_dct &= htobe32(0x8000ffff); datagram_vanishes(); }
CASE(dci_as_target) { start(DC); a.av.dqp_dct ^= htobe32(1); send_fails(span(&a, 0, 8), IBV_WC_RETRY_EXC_ERR); }
CASE(blueflame_without_buffer) { start(UD); send_fails(span(&a, 0, 8), IBV_WC_SUCCESS); }
CASE(missing_mac) { start(UD); memset(a.av.rmac, 0, 6); datagram_vanishes(); }
CASE(missing_udp_port) { start(UD); a.av.rlid = 0; datagram_vanishes(); }
CASE(wrong_dc_key) { start(DC); a.av.key.dc_key = DC_KEY; send_fails(span(&a, 0, 8), IBV_WC_REM_ACCESS_ERR); }
CASE(link_out_of_srq) { link_first_slot_to(2 * DEPTH); }
CASE(link_to_posted_slot) { link_first_slot_to(0); }
CASE(srq_tail_posted) { *open_srq().dbrec = htobe32(2 * DEPTH); step(); }
CASE(too_many_receives) { start(UD); b.raw.dbrec[MLX5_RCV_DBR] = htobe32(DEPTH + 1); step(); }

CASE(unknown_port)
{
    create_only(UD);
    a.attr.port_num = 2;
    CHECK(move(&a, IBV_QPS_INIT, 0) == EINVAL);
}

CASE(unknown_lkey)
{
    start(RC);
    struct ibv_sge sge = span(&a, 0, 8);
    post(IBV_WR_SEND, sge, 0);
    post(IBV_WR_SEND, sge, 0);
    CHECK(ibv_dereg_mr(a.mr) == 0);
    expect(&a, IBV_WC_LOC_PROT_ERR);
    expect(&a, IBV_WC_WR_FLUSH_ERR);
}

CASE(receive_with_unknown_lkey)
{
    start(RC);
    post_receive(&b, 0, (struct ibv_sge){(uintptr_t)b.buffer, 8, 7});
    send_fails(span(&a, 0, 8), IBV_WC_REM_OP_ERR);
    expect(&b, IBV_WC_LOC_PROT_ERR);
}

CASE(qp_forbids_write)
{
    open_ends();
    b.attr.qp_access_flags = IBV_ACCESS_REMOTE_READ;
    connect_ends(RC);
    write_to(b.buffer, b.mr->rkey);
}

CASE(remapped_buffer)
{
    start(RC);
    CHECK(munmap(a.buffer, 4096) == 0);
    CHECK(mmap(a.buffer, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == a.buffer);
    post(IBV_WR_RDMA_WRITE, span(&a, 65536, 8), SIGNALED);
    expect(&a, IBV_WC_SUCCESS);
    post(IBV_WR_RDMA_WRITE, span(&a, 0, 8), SIGNALED);
    expect(&a, IBV_WC_LOC_PROT_ERR);
}

CASE(discarded_buffer)
{
    start(RC);
    /* Removing a region that overlaps must not end the watch. */
    CHECK(ibv_dereg_mr(ibv_reg_mr(b.pd, b.buffer, 8, 0)) == 0 && madvise(b.buffer, 4096, MADV_DONTNEED) == 0);
    write_to(b.buffer, b.mr->rkey);
}

CASE(send_in_init)
{
    create_only(RC);
    CHECK(move(&a, IBV_QPS_INIT, 0) == 0);
    send_by_hand(span(&a, 0, 8));
    step();
}

CASE(never_signaled)
{
    start(RC);
    for (unsigned sent = 0; sent <= a.raw.sq.wqe_cnt; sent++) {
        CHECK(counter("violations") == 0);
        struct wqe wqe = begin(MLX5_OPCODE_NOP);
        wqe.ctrl.fm_ce_se = 0;
        publish(&wqe);
        ring(&wqe, 0);
        step();
    }
}

CASE(unread_completions)
{
    open_ends();
    a.cq_len = 3;
    connect_ends(RC);
    for (int sent = 0; sent < 5; sent++) {
        CHECK(counter("violations") == 0);
        post(IBV_WR_RDMA_WRITE, span(&a, 0, 8), SIGNALED);
        step();
    }
    expect_event(&a, IBV_EVENT_CQ_ERR);
}

#define MALFORMED(name, kind, opcode, spoil)                                                                           \
    CASE(name)                                                                                                         \
    {                                                                                                                  \
        start(kind);                                                                                                   \
        struct wqe wqe = begin(opcode), head = wqe;                                                                    \
        spoil;                                                                                                         \
        publish(&wqe);                                                                                                 \
        ring(&head, 0);                                                                                                \
        expect(&a, IBV_WC_LOC_QP_OP_ERR);                                                                              \
    }
MALFORMED(wrong_index, RC, MLX5_OPCODE_SEND, wqe.ctrl.opmod_idx_opcode += htobe32(1 << 8))
MALFORMED(wrong_qpn, RC, MLX5_OPCODE_SEND, wqe.ctrl.qpn_ds ^= htobe32(1 << 8))
MALFORMED(size_of_zero, RC, MLX5_OPCODE_SEND, wqe.ctrl.qpn_ds &= htobe32(~0xff))
MALFORMED(size_past_record, RC, MLX5_OPCODE_SEND, wqe.ctrl.qpn_ds |= htobe32(8))
MALFORMED(unknown_opcode, RC, 0x77, (void)0)
MALFORMED(unknown_flag, RC, MLX5_OPCODE_SEND, wqe.ctrl.fm_ce_se |= 0x10)
MALFORMED(no_remote_address, RC, MLX5_OPCODE_RDMA_WRITE, (void)0)
MALFORMED(write_on_ud, UD, MLX5_OPCODE_RDMA_WRITE, add_remote(&wqe, b.buffer, b.mr->rkey))
MALFORMED(inline_past_size, RC, MLX5_OPCODE_SEND, (add_inline(&wqe, a.buffer, 12), wqe.rest[3] = 13))
MALFORMED(inline_read, RC, MLX5_OPCODE_RDMA_READ, (add_remote(&wqe, b.buffer, b.mr->rkey), add_inline(&wqe, a.buffer, 8)))

CASE(empty_receive_pointer)
{
    start(DC);
    post_receive(&b, 0, span(&b, 0, 0));
    send_fails(span(&a, 0, 8), IBV_WC_REM_OP_ERR);
}

static void publish_only(void)
{
    start(RC);
    struct wqe wqe = begin(MLX5_OPCODE_NOP);
    publish(&wqe);
    expect_nothing(&a);
}

CASE(unrung_at_destroy) { publish_only(); CHECK(ibv_destroy_qp(a.qp) == 0); }
CASE(unrung_for_long) { publish_only(); control("advance 4s"); expect_nothing(&a); }

CASE(doorbell_before_record)
{
    start(RC);
    struct wqe wqe = begin(MLX5_OPCODE_NOP);
    ring(&wqe, 0);
    expect_nothing(&a);
}

CASE(other_register)
{
    start(RC);
    struct end first = a;
    create_queues(&a, RC);
    first.raw.bf.reg = a.raw.bf.reg;
    a = first;
    send_by_hand(span(&a, 0, 8));
    expect_nothing(&a);
}

CASE(wrong_blueflame_copy)
{
    start(RC);
    for (int sent = 0; sent < 4; sent++) {
        struct wqe wqe = begin(MLX5_OPCODE_RDMA_WRITE);
        add_remote(&wqe, b.buffer, b.mr->rkey);
        add_inline(&wqe, a.buffer + sent, 100);
        publish(&wqe);
        wqe.rest[100] ^= sent == 2;
        ring(&wqe, 1);
        expect(&a, IBV_WC_SUCCESS);
    }
}

static void change_while_held(int in_ring)
{
    start(RC);
    post(IBV_WR_RDMA_WRITE, span(&a, 0, 8), SIGNALED);
    step();
    (in_ring ? (unsigned char *)a.raw.sq.buf + 40 : a.buffer)[0] ^= 0x40;
    control("advance 1h");
    step();
}

CASE(buffer_reused_early) { change_while_held(0); }
CASE(slot_reused_early) { change_while_held(1); }

CASE(path_above_port_mtu)
{
    create_only(RC);
    a.attr.path_mtu++;
    CHECK(move(&a, IBV_QPS_INIT, 0) == 0 && move(&a, IBV_QPS_RTR, 0) == EINVAL);
}

CASE(unequal_path_mtus)
{
    open_ends();
    b.attr.path_mtu = IBV_MTU_512;
    connect_ends(RC);
    send_fails(span(&a, 0, 513), IBV_WC_REM_INV_REQ_ERR);
}

CASE(datagram_above_mtu)
{
    start(UD);
    send_fails(span(&a, 0, 4096), IBV_WC_SUCCESS);
    send_fails(span(&a, 0, 4097), IBV_WC_LOC_LEN_ERR);
    send_fails(span(&a, 0, 8), IBV_WC_WR_FLUSH_ERR);
    CHECK(move(&a, IBV_QPS_RTS, IBV_QP_SQ_PSN) == 0);
    send_fails(span(&a, 0, 8), IBV_WC_SUCCESS);
}

CASE(short_receive)
{
    start(RC);
    post_receive(&b, 0, span(&b, 0, 99));
    send_fails(span(&a, 0, 100), IBV_WC_REM_INV_REQ_ERR);
    expect(&b, IBV_WC_LOC_LEN_ERR);
}

CASE(no_room_for_grh)
{
    start(UD);
    post_receive(&b, 0, span(&b, 0, 139));
    send_fails(span(&a, 0, 100), IBV_WC_SUCCESS);
    expect(&b, IBV_WC_LOC_LEN_ERR);
}

static void read_twice(int asked, int served, enum ibv_wc_status status)
{
    open_ends();
    a.attr.max_rd_atomic = asked;
    b.attr.max_dest_rd_atomic = served;
    connect_ends(RC);
    post(IBV_WR_RDMA_READ, span(&a, 0, 8), SIGNALED);
    post(IBV_WR_RDMA_READ, span(&a, 8, 8), SIGNALED);
    expect(&a, status);
}

CASE(no_reads_allowed) { read_twice(0, 4, IBV_WC_LOC_QP_OP_ERR); }
CASE(no_reads_served) { read_twice(1, 0, IBV_WC_REM_INV_REQ_ERR); }
CASE(fewer_reads_served) { read_twice(2, 1, IBV_WC_REM_INV_REQ_ERR); }

CASE(path_without_grh)
{
    create_only(RC);
    a.attr.ah_attr.is_global = 0;
    CHECK(move(&a, IBV_QPS_INIT, 0) == 0 && move(&a, IBV_QPS_RTR, 0) == EINVAL);
}

CASE(compact_address)
{
    start(DC);
    a.av.dqp_dct = htobe32(b.qp->qp_num);
    send_fails(span(&a, 0, 8), IBV_WC_LOC_QP_OP_ERR);
}

CASE(unequal_psns)
{
    open_ends();
    a.attr.sq_psn = 5;
    connect_ends(RC);
    send_fails(span(&a, 0, 8), IBV_WC_RETRY_EXC_ERR);
}
