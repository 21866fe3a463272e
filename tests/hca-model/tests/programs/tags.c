/* Tag matching, through libmlx5's own list and CQE code. */
#include "rig.h"

#include <infiniband/tm_types.h>

#define ORDINARY 40
#define TAGGED (1 << 16)

static struct ibv_cq_ex *cq;

/* b receives on a QP with no send queue, as the card's rendezvous needs. */
static void start_matching(void)
{
    open_ends();
    create_queues(&a, RC);
    struct ibv_cq_init_attr_ex cq_attr = {.cqe = 255, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_TM_INFO};
    struct mlx5dv_cq_init_attr wide = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = 128};
    CHECK((cq = mlx5dv_create_cq(b.context, &cq_attr, &wide)));
    b.cq = ibv_cq_ex_to_cq(cq);
    struct ibv_srq_init_attr_ex srq = {.attr = {63, 1, 0}, .srq_type = IBV_SRQT_TM, .pd = b.pd, .cq = b.cq, .tm_cap = {3, 16}};
    srq.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM;
    CHECK((b.srq = ibv_create_srq_ex(b.context, &srq)));
    CHECK((b.qp = ibv_create_qp(b.pd, &(struct ibv_qp_init_attr){.send_cq = b.cq, .recv_cq = b.cq, .srq = b.srq, .qp_type = IBV_QPT_RC})));
    a.attr.dest_qp_num = b.qp->qp_num;
    b.attr.dest_qp_num = a.qp->qp_num;
    bring_up(&a);
    bring_up(&b);
    for (int slot = 0; slot < ORDINARY; slot++)
        post_receive(&b, 100 + slot, span(&b, 1024 * slot, 1024));
}

struct seen {
    uint64_t id, tag;
    uint32_t len, flags;
};

static struct seen expect_tagged(enum ibv_wc_status status, enum ibv_wc_opcode opcode)
{
    for (int steps = 0; ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) != 0; steps++) {
        CHECK(steps < 100);
        step();
    }
    struct ibv_wc_tm_info info;
    ibv_wc_read_tm_info(cq, &info);
    struct seen seen = {cq->wr_id, info.tag, ibv_wc_read_byte_len(cq), ibv_wc_read_wc_flags(cq)};
    /* libmlx5 calls a match whose data is still to come a plain receive. */
    int pending = (seen.flags & IBV_WC_TM_MATCH) && !(seen.flags & IBV_WC_TM_DATA_VALID);
    CHECK(cq->status == status && (pending || ibv_wc_read_opcode(cq) == opcode));
    ibv_end_poll(cq);
    return seen;
}

static uint32_t change(enum ibv_ops_wr_opcode opcode, uint32_t count, uint32_t tag_or_handle, uint32_t len)
{
    struct ibv_sge buffer = span(&b, TAGGED, len);
    struct ibv_ops_wr request = {.opcode = opcode, .flags = IBV_OPS_SIGNALED | IBV_OPS_TM_SYNC}, *bad;
    request.tm.unexpected_cnt = count;
    request.tm.handle = tag_or_handle;
    request.tm.add.recv_wr_id = request.tm.add.tag = tag_or_handle;
    request.tm.add.mask = 0xff;
    request.tm.add.sg_list = &buffer;
    request.tm.add.num_sge = 1;
    CHECK(ibv_post_srq_ops(b.srq, &request, &bad) == 0);
    return request.tm.handle;
}

static uint32_t append(uint32_t count, uint32_t tag, uint32_t len, int dormant)
{
    uint32_t handle = change(IBV_WR_TAG_ADD, count, tag, len);
    CHECK(!(expect_tagged(IBV_WC_SUCCESS, IBV_WC_TM_ADD).flags & IBV_WC_TM_SYNC_REQ) == !dormant);
    return handle;
}

/* The payload is at 16, or for a rendezvous at 32. */
static void send_tagged(enum ibv_tmh_op opcode, uint64_t tag, uint32_t len)
{
    *(struct ibv_tmh *)a.buffer = (struct ibv_tmh){.opcode = opcode, .app_ctx = htobe32(77), .tag = htobe64(tag)};
    if (opcode == IBV_TMH_RNDV)
        *(struct ibv_rvh *)(a.buffer + 16) = (struct ibv_rvh){htobe64((uintptr_t)a.buffer + 32), htobe32(a.mr->rkey), htobe32(len)};
    post(IBV_WR_SEND, span(&a, 0, 16 + (opcode == IBV_TMH_RNDV ? 16 : len)), 0);
}

CASE(eager_matches)
{
    start_matching();
    for (uint32_t len = 8; len < 50000; len *= 8) {
        append(0, 5, 50000, 0);
        send_tagged(IBV_TMH_EAGER, 0x105, len);
        struct seen seen = expect_tagged(IBV_WC_SUCCESS, IBV_WC_TM_RECV);
        CHECK(seen.id == 5 && seen.tag == 0x105 && (seen.flags & IBV_WC_TM_MATCH));
        CHECK(!(seen.flags & IBV_WC_TM_DATA_VALID) == (len >= 4096));
        seen = len >= 4096 ? expect_tagged(IBV_WC_SUCCESS, IBV_WC_TM_RECV) : seen;
        CHECK(seen.len == len && memcmp(b.buffer + TAGGED, a.buffer + 16, len) == 0 && b.buffer[TAGGED + len] == 0);
    }
    send_tagged(IBV_TMH_NO_TAG, 5, 100);
    CHECK(expect_tagged(IBV_WC_SUCCESS, IBV_WC_TM_NO_TAG).len == 116 && counter("tag_matches") == 5);
}

CASE(dormant_until_counted)
{
    start_matching();
    send_tagged(IBV_TMH_EAGER, 5, 100);
    CHECK(expect_tagged(IBV_WC_SUCCESS, IBV_WC_TM_RECV).id == 100);
    uint32_t handle = append(0, 5, 100, 1);
    send_tagged(IBV_TMH_EAGER, 5, 100);
    CHECK(expect_tagged(IBV_WC_SUCCESS, IBV_WC_TM_RECV).id == 101);
    change(IBV_WR_TAG_SYNC, 2, 0, 0);
    expect_tagged(IBV_WC_SUCCESS, IBV_WC_TM_SYNC);
    send_tagged(IBV_TMH_EAGER, 5, 100);
    step();
    change(IBV_WR_TAG_DEL, 2, handle, 0);
    CHECK(expect_tagged(IBV_WC_SUCCESS, IBV_WC_TM_RECV).id == 5);
    expect_tagged(IBV_WC_TM_ERR, IBV_WC_TM_DEL);
    change(IBV_WR_TAG_DEL, 2, append(2, 6, 100, 0), 0);
    expect_tagged(IBV_WC_SUCCESS, IBV_WC_TM_DEL);
    CHECK(counter("tag_unexpected") == 2 && counter("tag_removals") == 1);
}

CASE(rendezvous)
{
    start_matching();
    append(0, 5, 300000, 0);
    post_receive(&a, 1, span(&a, BUFFER - 64, 64));
    send_tagged(IBV_TMH_RNDV, 5, 300000);
    CHECK(expect(&a, IBV_WC_SUCCESS).byte_len == 32 && a.buffer[BUFFER - 64] == IBV_TMH_FIN);
    CHECK(memcmp(a.buffer + BUFFER - 63, a.buffer + 1, 31) == 0 && memcmp(b.buffer + TAGGED, a.buffer + 32, 300000) == 0);
    CHECK(!(expect_tagged(IBV_WC_SUCCESS, IBV_WC_TM_RECV).flags & IBV_WC_TM_DATA_VALID));
    CHECK(expect_tagged(IBV_WC_SUCCESS, IBV_WC_TM_RECV).len == 300000);

    append(0, 5, 1000, 0);
    send_tagged(IBV_TMH_RNDV, 5, 1001);
    expect_tagged(IBV_WC_TM_RNDV_INCOMPLETE, IBV_WC_TM_RECV);
    expect_nothing(&a);
    CHECK(memcmp(b.buffer + TAGGED, a.buffer, 32) == 0 && counter("tag_rendezvous") == 1);
}

/* The rest each break a rule. */

CASE(eager_past_its_entry)
{
    start_matching();
    append(0, 5, 100, 0);
    send_tagged(IBV_TMH_EAGER, 5, 101);
    expect(&a, IBV_WC_REM_INV_REQ_ERR);
}

CASE(no_tag_operation)
{
    start_matching();
    send_tagged(9, 5, 8);
    expect(&a, IBV_WC_LOC_QP_OP_ERR);
}

CASE(count_ahead_of_card)
{
    start_matching();
    change(IBV_WR_TAG_SYNC, 1, 0, 0);
    step();
}

CASE(list_operation_without_list)
{
    start(RC);
    struct wqe wqe = begin(MLX5_OPCODE_TAG_MATCHING);
    add(&wqe, &(struct mlx5_wqe_tm_seg){0}, sizeof(struct mlx5_wqe_tm_seg), 16);
    publish(&wqe);
    ring(&wqe, 0);
    expect(&a, IBV_WC_LOC_QP_OP_ERR);
}
