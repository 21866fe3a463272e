/* What the card does for a program that breaks no rule. */
#include "rig.h"

#include <poll.h>

/* Sends every length that fits a request, in line and by pointer, which wraps each ring many times. */
static void every_length(enum kind kind)
{
    size_t lead = kind == UD ? 40 : 0;
    for (uint32_t len = 1; len <= 180; len++) {
        for (int in_line = 0; in_line < 2; in_line++) {
            memset(b.buffer, 0, 256);
            post_receive(&b, len, span(&b, 0, lead + len));
            struct wqe wqe = begin(MLX5_OPCODE_SEND);
            in_line ? add_inline(&wqe, a.buffer + len, len) : add_pointer(&wqe, span(&a, len, len));
            publish(&wqe);
            if (in_line && (len + 4) % 16 != 0)
                ((char *)&wqe)[wqe.len - 1] ^= 1; /* Padding need not match. */
            ring(&wqe, len % 3);
            expect(&a, IBV_WC_SUCCESS);
            struct ibv_wc got = expect(&b, IBV_WC_SUCCESS);
            CHECK(got.wr_id == len && got.byte_len == lead + len && got.qp_num == b.qp->qp_num);
            CHECK(memcmp(b.buffer + lead, a.buffer + len, len) == 0 && b.buffer[lead + len] == 0);
            CHECK(kind != UD || (got.src_qp == a.qp->qp_num && got.slid == a.port.lid));
            CHECK(kind != UD || !(got.wc_flags & IBV_WC_GRH) == !a.attr.ah_attr.is_global);
        }
    }
    CHECK(counter("wr_send") == 360 && counter("doorbells") == 360 && counter("blueflame_checked") > 200);
    CHECK(counter("mlx5_0.tx_bytes") == 180 * 181 && counter("mlx5_1.rx_bytes") == 180 * 181);
    CHECK(counter("mlx5_0.rx_bytes") == 0 && counter("self.inline_bytes") == 90 * 181);
}

static void sends(enum kind kind, int cqe_size, int scattered_lengths)
{
    open_ends();
    b.cqe_size = cqe_size;
    connect_ends(kind);
    every_length(kind);
    CHECK(counter("scattered_to_cqe") == 2 * scattered_lengths);
    CHECK(counter("qps") == 2 && counter("registered_bytes") == 2 * BUFFER);
    close_end(&a);
    close_end(&b);
    CHECK(counter("qps") == 0 && counter("registered_bytes") == 0 && counter("peak_registered_bytes") == 2 * BUFFER);
}

CASE(rc_64) { sends(RC, 64, 32); }
CASE(rc_128) { sends(RC, 128, 64); }
CASE(dc_64) { sends(DC, 64, 0); }
CASE(dc_128) { sends(DC, 128, 64); }
CASE(ud_128) { sends(UD, 128, 0); }
CASE(thread_domain) { open_ends(); a.own_register = b.shares = 1; connect_ends(RC); every_length(RC); }
CASE(compact_vector) { start(DC); a.av.dqp_dct = htobe32(b.qp->qp_num); every_length(DC); }

CASE(write_and_read)
{
    open_ends();
    a.signals_all = 1;
    connect_ends(RC);
    post_receive(&b, 9, span(&b, BUFFER - 1, 1));
    post(IBV_WR_RDMA_WRITE_WITH_IMM, span(&a, 1, 600000), 0);
    expect(&a, IBV_WC_SUCCESS);
    struct ibv_wc got = expect(&b, IBV_WC_SUCCESS);
    CHECK(got.opcode == IBV_WC_RECV_RDMA_WITH_IMM && got.byte_len == 600000 && be32toh(got.imm_data) == 0x01020304);
    CHECK(memcmp(b.buffer, a.buffer + 1, 600000) == 0 && b.buffer[600000] == 0);

    for (uint32_t len = 32; len <= 33; len++) {
        memset(a.buffer, 0, 64);
        post(IBV_WR_RDMA_READ, span(&a, 0, len), 0);
        step();
        CHECK((a.buffer[0] == 0) == (len == 32)); /* The shorter waits in the CQE. */
        CHECK(expect(&a, IBV_WC_SUCCESS).byte_len == len && memcmp(a.buffer, b.buffer, len) == 0);
    }
    CHECK(counter("wr_write_imm") == 1 && counter("wr_read") == 2 && counter("mlx5_1.tx_bytes") == 65);
}

CASE(split_lists)
{
    start(RC);
    struct ibv_sge parts[] = {span(&b, 500000, 300001), span(&b, 0, 300000)};
    struct ibv_recv_wr request = {.sg_list = parts, .num_sge = 2}, *bad;
    CHECK(ibv_post_recv(b.qp, &request, &bad) == 0);
    struct wqe wqe = begin(MLX5_OPCODE_SEND);
    add_inline(&wqe, a.buffer, 5);
    add_pointer(&wqe, span(&a, 5, 270000));
    add_pointer(&wqe, span(&a, 270005, 300000));
    publish(&wqe);
    ring(&wqe, 0);
    CHECK(expect(&b, IBV_WC_SUCCESS).byte_len == 570005);
    CHECK(memcmp(b.buffer + 500000, a.buffer, 300001) == 0 && memcmp(b.buffer, a.buffer + 300001, 270004) == 0);
}

/* Maps the same few pages over and over, so that gibibytes cost no memory. */
static unsigned char *mirror(size_t len, size_t period)
{
    int file = memfd_create("mirror", 0);
    unsigned char *start = mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(ftruncate(file, period) == 0 && start != MAP_FAILED);
    for (size_t at = 0; at < len; at += period)
        CHECK(mmap(start + at, period, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED);
    return start;
}

CASE(huge_read)
{
    start(DC);
    const size_t period = 17 << 20, len = 256 * period, most = a.port.max_msg_sz;
    unsigned char *from = mirror(len, period), *to = mirror(len, period);
    for (size_t at = 0; at < period; at++)
        from[at] = 1 + at % 251;
    struct ibv_mr *source = ibv_reg_mr(b.pd, from, len, IBV_ACCESS_REMOTE_READ);
    struct ibv_mr *target = ibv_reg_mr(a.pd, to, len, IBV_ACCESS_LOCAL_WRITE);
    CHECK(source && target && most == 1 << 30);
    for (size_t at = 0; at < len; at += most) {
        struct wqe wqe = begin(MLX5_OPCODE_RDMA_READ);
        add_remote(&wqe, from + at, source->rkey);
        add_pointer(&wqe, (struct ibv_sge){(uintptr_t)to + at, len - at < most ? len - at : most, target->lkey});
        memset(to, 0, period);
        publish(&wqe);
        ring(&wqe, 0);
        expect(&a, IBV_WC_SUCCESS);
        CHECK(memcmp(from, to, period) == 0);
    }
    CHECK(counter("rx_bytes") == 17ll << 28);
}

CASE(reads_buffer_late)
{
    start(RC);
    post(IBV_WR_RDMA_WRITE, span(&a, 0, 8), SIGNALED);
    a.buffer[0] = 77;
    expect(&a, IBV_WC_SUCCESS);
    CHECK(b.buffer[0] == 77);
}

/* Four DCIs send to one DCT. Prints the order of arrival. */
CASE(overtaking)
{
    struct end dcis[4];
    start(DC);
    for (int at = 0; at < 4; at++) {
        create_queues(&a, DC);
        bring_up(&a);
        a.half = 0;
        dcis[at] = a;
    }
    int next[4] = {0}, overtaken = 0, slots_out_of_order = 0;
    for (int round = 0; round < 20; round++) {
        for (int sent = 0; sent < 12; sent++) {
            a = dcis[sent / 3];
            memcpy(a.buffer + 2 * sent, (unsigned char[]){sent / 3, 3 * round + sent % 3}, 2);
            post_receive(&b, sent, span(&b, 2 * sent, 2));
            send_by_hand(span(&a, 2 * sent, 2));
            dcis[sent / 3] = a;
        }
        for (unsigned got = 0; got < 12; got++) {
            uint64_t slot = expect(&b, IBV_WC_SUCCESS).wr_id;
            unsigned char *message = b.buffer + 2 * slot;
            CHECK(message[1] == next[message[0]]++);
            overtaken += message[0] != got / 3;
            slots_out_of_order += slot != got;
            printf("%d", message[0]);
            expect(&a, IBV_WC_SUCCESS);
        }
    }
    CHECK(overtaken > 0 && slots_out_of_order > 0);
}

CASE(last_wqe_event)
{
    open_ends();
    a.shares = b.shares = 1;
    connect_ends(RC);
    post_receive(&b, 0, span(&b, 0, 64));
    CHECK(move(&b, IBV_QPS_ERR, 0) == 0);
    expect_event(&b, IBV_EVENT_QP_LAST_WQE_REACHED);
    expect_nothing(&b);
    close_end(&b);
    /* An event that nobody read goes with its QP, and one for another object stays. */
    CHECK(move(&a, IBV_QPS_ERR, 0) == 0);
    control("port-down mlx5_0");
    CHECK(ibv_destroy_qp(a.qp) == 0);
    expect_event(&a, IBV_EVENT_PORT_ERR);
}

CASE(srq_limit_event)
{
    start(DC);
    for (int slot = 0; slot < 3; slot++)
        post_receive(&b, slot, span(&b, 0, 64));
    CHECK(ibv_modify_srq(b.srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT) == 0);
    for (int sent = 0; sent < 2; sent++) {
        CHECK(counter("async_events") == 0);
        send_by_hand(span(&a, 0, 8));
        step();
    }
    expect_event(&b, IBV_EVENT_SRQ_LIMIT_REACHED);
}

CASE(flush_on_error)
{
    start(RC);
    post_receive(&a, 1, span(&a, 0, 64));
    post(IBV_WR_SEND, span(&a, 0, 8), 0);
    CHECK(move(&a, IBV_QPS_ERR, 0) == 0);
    post_receive(&a, 2, span(&a, 0, 64));
    post(IBV_WR_SEND, span(&a, 0, 8), 0);
    for (int flushed = 0; flushed < 4; flushed++)
        expect(&a, IBV_WC_WR_FLUSH_ERR);
    expect_nothing(&a);
}

CASE(solicited_event)
{
    open_ends();
    CHECK((b.channel = ibv_create_comp_channel(b.context)));
    connect_ends(RC);
    CHECK(ibv_req_notify_cq(b.cq, 1) == 0);
    for (int solicited = 0; solicited < 2; solicited++) {
        post_receive(&b, 0, span(&b, 0, 64));
        post(IBV_WR_SEND, span(&a, 0, 8), solicited ? IBV_SEND_SOLICITED : 0);
        expect(&b, IBV_WC_SUCCESS);
        CHECK(poll(&(struct pollfd){b.channel->fd, POLLIN, 0}, 1, 0) == solicited);
    }
}

CASE(uncached_doorbells)
{
    setenv("MLX5_SHUT_UP_BF", "1", 1);
    solicited_event();
}

CASE(waits_for_receive)
{
    start(RC);
    post(IBV_WR_SEND, span(&a, 0, 8), SIGNALED);
    expect_nothing(&a);
    CHECK(counter("rnr_naks") == 4); /* At 0.64 ms apart, in two steps. */
    post_receive(&b, 0, span(&b, 0, 64));
    expect(&a, IBV_WC_SUCCESS);
}

CASE(rnr_fault)
{
    open_ends();
    a.attr.rnr_retry = 2;
    connect_ends(RC);
    post_receive(&b, 0, span(&b, 0, 64));
    post(IBV_WR_SEND, span(&a, 0, 8), 0);
    expect(&a, IBV_WC_RNR_RETRY_EXC_ERR);
    CHECK(counter("rnr_naks") == 3);
}

/* The second request meets a fault. The DCI then recovers through RESET. */
static void second_fails(const char *remedy)
{
    start(DC);
    for (int slot = 0; slot < 4; slot++)
        post_receive(&b, slot, span(&b, 0, 64));
    for (int sent = 0; sent < 3; sent++)
        send_by_hand(span(&a, 0, 8));
    expect(&a, IBV_WC_SUCCESS);
    expect(&a, IBV_WC_RETRY_EXC_ERR);
    expect(&a, IBV_WC_WR_FLUSH_ERR);
    expect(&b, IBV_WC_SUCCESS);
    expect_nothing(&b);
    control(remedy);
    CHECK(move(&a, IBV_QPS_RESET, 0) == 0);
    bring_up(&a);
    send_by_hand(span(&a, 0, 8));
    expect(&b, IBV_WC_SUCCESS);
    CHECK(counter("faults") == 1 && counter("qp_resets") == 1);
}

CASE(retry_fault) { second_fails("fault retry-exceeded=0"); }
CASE(dead_peer_fault) { second_fails("rejoin self"); }
CASE(port_fault) { second_fails("port-up mlx5_0"); expect_event(&a, IBV_EVENT_PORT_ERR); }

CASE(short_outage)
{
    start(RC);
    control("port-down mlx5_1");
    CHECK(ibv_query_port(b.context, 1, &b.port) == 0 && b.port.state == IBV_PORT_DOWN);
    expect_event(&b, IBV_EVENT_PORT_ERR);
    post(IBV_WR_RDMA_WRITE, span(&a, 0, 8), SIGNALED);
    expect_nothing(&a);
    control("port-up mlx5_1");
    expect_event(&b, IBV_EVENT_PORT_ACTIVE);
    expect(&a, IBV_WC_SUCCESS);
}

CASE(unreachable)
{
    open_ends();
    a.attr.timeout = 31;
    connect_ends(RC);
    post(IBV_WR_RDMA_WRITE, span(&a, 0, 8), 0);
    expect(&a, IBV_WC_RETRY_EXC_ERR);
}

CASE(no_next_hop)
{
    open_ends();
    CHECK(!ibv_create_ah(a.pd, &a.attr.ah_attr) && errno == ETIMEDOUT);
}

CASE(link_local_is_not_routed)
{
    int count;
    struct ibv_device **devices = ibv_get_device_list(&count);
    struct ibv_context *near = ibv_open_device(devices[0]), *far = ibv_open_device(devices[1]);
    struct ibv_gid_entry table[8];
    CHECK(ibv_query_gid_table(far, table, 8, 0) == 2);
    struct ibv_ah_attr path = {.port_num = 1, .is_global = 1, .grh = {.sgid_index = 1, .dgid = table[1].gid}};
    CHECK(!ibv_create_ah(ibv_alloc_pd(near), &path) && errno == ETIMEDOUT);
}

/* It reaches the port of its own fabric that has the same LID, and breaks no rule. */
CASE(stray_datagram)
{
    start(UD);
    post_receive(&b, 5, span(&b, 0, 64));
    send_by_hand(span(&a, 0, 8));
    expect_nothing(&b);
    CHECK(counter("ud_drops") == 1);
}

CASE(wrong_class)
{
    start(UD);
    send_by_hand(span(&a, 0, 8));
    expect_nothing(&b);
    a.av.tclass = 96;
    send_by_hand(span(&a, 0, 8));
    expect_nothing(&b);
    CHECK(counter("ud_requests") == 2 && counter("wrong_class_requests") == 1);
}

CASE(aborted_receive)
{
    start(DC);
    post_receive(&b, 5, span(&b, 0, 64));
    send_by_hand(span(&a, 0, 8));
    step();
    control("advance 1h");
    step();
    CHECK(ibv_destroy_qp(a.qp) == 0 && expect(&b, IBV_WC_REM_ABORT_ERR).wr_id == 5);
}

/* Prints the numbers of the datagrams that arrive. */
CASE(numbered_datagrams)
{
    start(UD);
    for (int slot = 0; slot < DEPTH; slot++)
        post_receive(&b, slot, span(&b, 64 * slot, 64));
    for (int sent = 0; sent < 6; sent++)
        post(IBV_WR_SEND, span(&a, sent, 1), 0);
    step();
    for (struct ibv_wc got; ibv_poll_cq(b.cq, 1, &got) == 1;)
        printf("%d", b.buffer[64 * got.wr_id + 40]);
}

CASE(third_registration_fails)
{
    open_ends();
    CHECK(!ibv_reg_mr(a.pd, a.buffer, 65537, 0) && errno == ENOMEM);
    CHECK(ibv_reg_mr(a.pd, a.buffer, 65536, 0));
}

CASE(queues_and_regions_share_the_limit)
{
    open_ends();
    struct ibv_cq *cq = ibv_create_cq(a.context, 1, NULL, NULL, 0);
    struct ibv_qp_init_attr pair = {.send_cq = cq, .recv_cq = cq, .cap.max_send_wr = 64, .qp_type = IBV_QPT_RC};
    struct ibv_srq_init_attr shared = {.attr = {.max_wr = 64, .max_sge = 1}};
    struct ibv_mr *last = NULL;
    for (struct ibv_mr *region; (region = ibv_reg_mr(a.pd, a.buffer, 1, 0));)
        last = region;
    CHECK(errno == ENOMEM && last && counter("registered_bytes") < 3 << 20);
    CHECK(!ibv_create_qp(a.pd, &pair) && errno == ENOMEM);
    CHECK(!ibv_create_srq(a.pd, &shared) && errno == ENOMEM);
    CHECK(!ibv_create_cq(a.context, 1, NULL, NULL, 0) && errno == ENOMEM);
    CHECK(ibv_dereg_mr(last) == 0);
    struct ibv_cq *small = ibv_create_cq(a.context, 1, NULL, NULL, 0);
    CHECK(small && !ibv_reg_mr(a.pd, a.buffer, 1, 0));
    CHECK(ibv_destroy_cq(small) == 0 && ibv_reg_mr(a.pd, a.buffer, 1, 0));
}

CASE(registration_needs_pages)
{
    open_ends();
    void *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!ibv_reg_mr(a.pd, page, 8, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
    CHECK(ibv_dereg_mr(ibv_reg_mr(a.pd, page, 8, 0)) == 0 && munmap(page, 4096) == 0);
    CHECK(!ibv_reg_mr(a.pd, page, 8, 0) && errno == EFAULT);
}

CASE(no_dc)
{
    open_ends();
    create_queues(&a, DC);
    CHECK(!a.qp && errno == EOPNOTSUPP);
}

CASE(gid_table)
{
    struct ibv_gid_entry table[8];
    open_ends();
    CHECK(ibv_query_gid_table(a.context, table, 8, 0) == 4 && table[3].ndev_ifindex == 1);
    CHECK(table[2].gid_type == IBV_GID_TYPE_ROCE_V1 && table[3].gid_type == IBV_GID_TYPE_ROCE_V2);
    CHECK(table[1].gid.raw[0] == 0xfe && table[3].gid.raw[11] == 0xff);
    CHECK(ibv_query_gid_ex(a.context, 1, 4, table, 0) == ENODATA);
}
