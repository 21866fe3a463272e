/* Atomics, and the ways in which writes and atomics may be seen out of order. */
#include "rig.h"

static uint64_t *target(void) { return (uint64_t *)b.buffer; }

static void post_atomic(enum ibv_wr_opcode opcode, size_t offset, uint64_t compare_add, uint64_t swap, int flags)
{
    struct ibv_sge reply = span(&a, 0, 8);
    struct ibv_send_wr request = {.opcode = opcode, .sg_list = &reply, .num_sge = 1, .send_flags = flags}, *bad;
    request.wr.atomic.remote_addr = (uintptr_t)b.buffer + offset;
    request.wr.atomic.rkey = b.mr->rkey;
    request.wr.atomic.compare_add = compare_add;
    request.wr.atomic.swap = swap;
    CHECK(ibv_post_send(a.qp, &request, &bad) == 0);
}

static uint64_t fetched(void)
{
    expect(&a, IBV_WC_SUCCESS);
    return *(uint64_t *)a.buffer;
}

/* Sends big-endian operands of `width` bytes. */
static void post_masked(int opcode, int width, const uint64_t *operands, int count)
{
    struct wqe wqe = begin(opcode);
    wqe.ctrl.opmod_idx_opcode |= htobe32((width == 4 ? 8 : 9) << 24);
    add_remote(&wqe, b.buffer, b.mr->rkey);
    for (int at = 0; at < count; at++) {
        uint64_t operand = htobe64(operands[at]);
        add(&wqe, (char *)&operand + 8 - width, width, at + 1 == count ? 16 : 1);
    }
    add_pointer(&wqe, span(&a, 0, width));
    publish(&wqe);
    ring(&wqe, 1);
}

CASE(standard_atomics)
{
    start(RC);
    *target() = 0xffffffff;
    post_atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 1, 0, SIGNALED);
    CHECK(fetched() == 0xffffffff && *target() == 0x100000000);
    post_atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0, 0, 7, SIGNALED);
    CHECK(fetched() == 0x100000000 && *target() == 0x100000000);
    post_atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0, 0x100000000, 7, SIGNALED);
    CHECK(fetched() == 0x100000000 && *target() == 7 && counter("wr_atomic") == 3);
}

CASE(masked_atomics)
{
    start(DC);
    *target() = 0x11223344ffffffff;
    post_masked(MLX5_OPCODE_ATOMIC_MASKED_FA, 4, (uint64_t[]){2, 0}, 2);
    CHECK((uint32_t)fetched() == 0xffffffff && *target() == 0x1122334400000001);
    post_masked(MLX5_OPCODE_ATOMIC_MASKED_CS, 4, (uint64_t[]){0xabcd, 0xf001, 0xff00, 0xff}, 4);
    CHECK((uint32_t)fetched() == htobe32(1) && *target() == 0x112233440000ab01);
    post_masked(MLX5_OPCODE_ATOMIC_MASKED_FA, 8, (uint64_t[]){0x1ff, 0x80}, 2);
    CHECK(fetched() == 0x112233440000ab01 && *target() == 0x112233440000ac00);
    post_masked(MLX5_OPCODE_ATOMIC_MASKED_CS, 8, (uint64_t[]){0, 0, 0xffull << 56, 0}, 4);
    CHECK(fetched() == 0x112233440000ac00 && *target() == 0x002233440000ac00 && counter("wr_masked_atomic") == 4);
}

CASE(late_write)
{
    start(RC);
    post(IBV_WR_RDMA_WRITE, span(&a, 0, 8), SIGNALED);
    expect(&a, IBV_WC_SUCCESS);
    CHECK(b.buffer[0] == 0);
    post(IBV_WR_RDMA_READ, span(&a, 64, 1), SIGNALED);
    expect(&a, IBV_WC_SUCCESS);
    CHECK(b.buffer[0] == 1 && a.buffer[64] == 1);

    /* The processor's store is lost between the card's read and its write. */
    *target() = 10;
    post_atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 1, 0, SIGNALED);
    CHECK(fetched() == 10 && *target() == 10);
    *target() = 20;
    for (int steps = 0; steps < 10; steps++)
        step();
    CHECK(*target() == 11);
}

CASE(write_overtakes_read)
{
    start(RC);
    for (int fence = 0; fence < 2; fence++) {
        b.buffer[0] = 0;
        post(IBV_WR_RDMA_READ, span(&a, 64, 1), 0);
        post(IBV_WR_RDMA_WRITE, span(&a, 0, 1), SIGNALED | (fence ? IBV_SEND_FENCE : 0));
        expect(&a, IBV_WC_SUCCESS);
        CHECK(a.buffer[64] == !fence && b.buffer[0] == 1 && counter("fenced_requests") == fence);
    }
}

CASE(bus_atomics_overtake)
{
    start(RC);
    for (int fence = 0; fence < 2; fence++) {
        *target() = 0;
        post_atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0, 0, 10, 0);
        post_atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 1, 0, SIGNALED | (fence ? IBV_SEND_FENCE : 0));
        fetched();
        CHECK(*target() == (fence ? 11 : 1));
    }
}

/* The rest each break a rule. */

CASE(misaligned_atomic)
{
    start(RC);
    post_atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 4, 1, 0, SIGNALED);
    expect(&a, IBV_WC_REM_INV_REQ_ERR);
}

CASE(atomic_without_right)
{
    start(RC);
    CHECK((b.mr = ibv_reg_mr(b.pd, b.buffer, 8, ALL_RIGHTS & ~IBV_ACCESS_REMOTE_ATOMIC)));
    post_atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0, 1, 0, SIGNALED);
    expect(&a, IBV_WC_REM_ACCESS_ERR);
}

CASE(masked_on_plain_card)
{
    start(RC);
    post_masked(MLX5_OPCODE_ATOMIC_MASKED_FA, 4, (uint64_t[]){1, 0}, 2);
    expect(&a, IBV_WC_LOC_QP_OP_ERR);
}

CASE(compact_on_plain_card)
{
    start(DC);
    a.av.dqp_dct = htobe32(b.qp->qp_num);
    send_by_hand(span(&a, 0, 8));
    expect(&a, IBV_WC_LOC_QP_OP_ERR);
}
