#include "rig.h"

#include <poll.h>

struct end a, b;

static struct {
    const char *name;
    void (*run)(void);
} cases[256];
static int case_count;
static enum kind kind_in_use;

void offer(const char *name, void (*run)(void))
{
    CHECK(case_count < 256);
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void failed(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
    exit(1);
}

int main(int argc, char **argv)
{
    for (int at = 0; argc == 2 && at < case_count; at++) {
        if (strcmp(cases[at].name, argv[1]) == 0) {
            cases[at].run();
            return 0;
        }
    }
    failed(__FILE__, __LINE__, "the argument names a case");
}

void step(void) { ((void (*)(void))dlsym(RTLD_DEFAULT, "hca_model_step"))(); }
void control(const char *line) { CHECK(((int (*)(const char *))dlsym(RTLD_DEFAULT, "hca_model_control"))(line) == 0); }
int64_t counter(const char *name) { return ((int64_t(*)(const char *))dlsym(RTLD_DEFAULT, "hca_model_counter"))(name); }

static void open_end(struct end *end, struct ibv_device *device)
{
    CHECK((end->context = ibv_open_device(device)) && (end->pd = ibv_alloc_pd(end->context)));
    CHECK(ibv_query_port(end->context, 1, &end->port) == 0);
    end->buffer = mmap(NULL, BUFFER, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK((end->mr = ibv_reg_mr(end->pd, end->buffer, BUFFER, ALL_RIGHTS)));
    end->cqe_size = 64;
    end->cq_len = 255;
    end->attr = (struct ibv_qp_attr){.port_num = 1, .qkey = QKEY, .qp_access_flags = ALL_RIGHTS, .timeout = 8,
                                     .path_mtu = end->port.active_mtu, .retry_cnt = 7, .rnr_retry = 7,
                                     .min_rnr_timer = 12, .max_rd_atomic = 4, .max_dest_rd_atomic = 4};
}

static void aim(struct end *from, struct end *to)
{
    int roce = from->port.link_layer == IBV_LINK_LAYER_ETHERNET;
    struct ibv_ah_attr *path = &from->attr.ah_attr;
    *path = (struct ibv_ah_attr){.port_num = 1, .dlid = to->port.lid, .grh.sgid_index = roce ? 3 : 0};
    path->is_global = from->port.flags & IBV_QPF_GRH_REQUIRED;
    CHECK(ibv_query_gid(to->context, 1, path->grh.sgid_index, &path->grh.dgid) == 0);
}

void open_ends(void)
{
    int count;
    struct ibv_device **devices = ibv_get_device_list(&count);
    CHECK(devices && count > 0);
    open_end(&a, devices[0]);
    open_end(&b, devices[count - 1]);
    aim(&a, &b);
    aim(&b, &a);
    for (size_t at = 0; at < BUFFER; at++)
        a.buffer[at] = 1 + at % 251;
}

void create_queues(struct end *end, enum kind kind)
{
    kind_in_use = kind;
    int is_dct = kind == DC && end == &b;
    struct ibv_cq_init_attr_ex cq = {.cqe = end->cq_len, .channel = end->channel};
    struct mlx5dv_cq_init_attr cq_dv = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = end->cqe_size};
    if (!end->cq)
        CHECK((end->cq = ibv_cq_ex_to_cq(mlx5dv_create_cq(end->context, &cq, &cq_dv))));
    struct ibv_srq_init_attr srq = {.attr = {.max_wr = DEPTH - 1, .max_sge = 1}};
    if ((end->shares || is_dct) && !end->srq)
        CHECK((end->srq = ibv_create_srq(end->pd, &srq)));

    struct ibv_qp_init_attr_ex qp = {.send_cq = end->cq, .recv_cq = end->cq, .srq = end->srq, .pd = end->pd,
                                     .comp_mask = IBV_QP_INIT_ATTR_PD, .sq_sig_all = end->signals_all};
    qp.qp_type = kind == RC ? IBV_QPT_RC : kind == UD ? IBV_QPT_UD : IBV_QPT_DRIVER;
    if (!is_dct)
        qp.cap = (struct ibv_qp_cap){.max_send_wr = DEPTH, .max_send_sge = 2, .max_inline_data = 64};
    if (!end->srq && kind != DC)
        qp.cap.max_recv_wr = DEPTH, qp.cap.max_recv_sge = 2;
    if (end->own_register) {
        struct ibv_parent_domain_init_attr parent = {.pd = end->pd};
        CHECK((parent.td = ibv_alloc_td(end->context, &(struct ibv_td_init_attr){0})));
        CHECK((qp.pd = ibv_alloc_parent_domain(end->context, &parent)));
    }
    struct mlx5dv_qp_init_attr dv = {.comp_mask = kind == DC ? MLX5DV_QP_INIT_ATTR_MASK_DC : 0};
    dv.dc_init_attr.dc_type = is_dct ? MLX5DV_DCTYPE_DCT : MLX5DV_DCTYPE_DCI;
    dv.dc_init_attr.dct_access_key = DC_KEY;
    end->qp = mlx5dv_create_qp(end->context, &qp, &dv);
    if (end->qp && !is_dct)
        CHECK(mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {end->qp, &end->raw}}, MLX5DV_OBJ_QP) == 0);
}

/* Toggles the bits of extra_mask in the mask that the transition needs. */
int move(struct end *end, enum ibv_qp_state state, int extra_mask)
{
    const int place = IBV_QP_PKEY_INDEX | IBV_QP_PORT, path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
    const int peer = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
    const int sending = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    const int masks[][IBV_QPS_ERR + 1] = {
        {0, place | IBV_QP_ACCESS_FLAGS, path | peer, sending},
        {0, place | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN},
        {0, place, IBV_QP_PATH_MTU, sending},
        {0, place | IBV_QP_ACCESS_FLAGS, path, 0},
    };
    int mask = IBV_QP_STATE | masks[kind_in_use + (kind_in_use == DC && end == &b)][state];
    end->attr.qp_state = state;
    return ibv_modify_qp(end->qp, &end->attr, mask ^ extra_mask);
}

void bring_up(struct end *end)
{
    CHECK(move(end, IBV_QPS_INIT, 0) == 0 && move(end, IBV_QPS_RTR, 0) == 0);
    CHECK((kind_in_use == DC && end == &b) || move(end, IBV_QPS_RTS, 0) == 0);
    end->produced = 0;
}

void connect_ends(enum kind kind)
{
    create_queues(&a, kind);
    create_queues(&b, kind);
    CHECK(a.qp && b.qp);
    a.attr.dest_qp_num = b.qp->qp_num;
    b.attr.dest_qp_num = a.qp->qp_num;
    bring_up(&a);
    bring_up(&b);
    if (kind == RC)
        return;
    struct mlx5dv_ah ah;
    CHECK((a.ah = ibv_create_ah(a.pd, &a.attr.ah_attr)));
    CHECK(mlx5dv_init_obj(&(struct mlx5dv_obj){.ah = {a.ah, &ah}}, MLX5DV_OBJ_AH) == 0);
    a.av = *ah.av;
    a.av.dqp_dct = htobe32(b.qp->qp_num | MLX5_EXTENDED_UD_AV);
    a.av.key.dc_key = htobe64(kind == DC ? DC_KEY : (uint64_t)QKEY << 32);
}

void start(enum kind kind)
{
    open_ends();
    connect_ends(kind);
}

void close_end(struct end *end)
{
    CHECK(ibv_destroy_qp(end->qp) == 0 && (!end->srq || ibv_destroy_srq(end->srq) == 0));
    CHECK(ibv_destroy_cq(end->cq) == 0 && (!end->ah || ibv_destroy_ah(end->ah) == 0));
    CHECK(ibv_dereg_mr(end->mr) == 0 && ibv_dealloc_pd(end->pd) == 0 && ibv_close_device(end->context) == 0);
}

struct ibv_sge span(struct end *end, size_t offset, uint32_t len)
{
    return (struct ibv_sge){(uintptr_t)end->buffer + offset, len, end->mr->lkey};
}

void post_receive(struct end *end, uint64_t id, struct ibv_sge sge)
{
    struct ibv_recv_wr request = {.wr_id = id, .sg_list = &sge, .num_sge = 1}, *bad;
    CHECK((end->srq ? ibv_post_srq_recv(end->srq, &request, &bad) : ibv_post_recv(end->qp, &request, &bad)) == 0);
}

void post(enum ibv_wr_opcode opcode, struct ibv_sge sge, int flags)
{
    struct ibv_send_wr request = {.opcode = opcode, .sg_list = &sge, .num_sge = 1, .send_flags = flags}, *bad;
    request.imm_data = htobe32(0x01020304);
    if (kind_in_use == UD) {
        request.wr.ud.ah = a.ah;
        request.wr.ud.remote_qpn = b.qp->qp_num;
        request.wr.ud.remote_qkey = QKEY;
    } else {
        request.wr.rdma.remote_addr = (uintptr_t)b.buffer;
        request.wr.rdma.rkey = b.mr->rkey;
    }
    CHECK(ibv_post_send(a.qp, &request, &bad) == 0);
}

void add(struct wqe *wqe, const void *bytes, unsigned len, unsigned alignment)
{
    memcpy((char *)wqe + wqe->len, bytes, len);
    wqe->len = (wqe->len + len + alignment - 1) / alignment * alignment;
    wqe->ctrl.qpn_ds = htobe32(a.qp->qp_num << 8 | wqe->len / 16);
}

struct wqe begin(int opcode)
{
    struct wqe wqe = {.len = sizeof wqe.ctrl};
    mlx5dv_set_ctrl_seg(&wqe.ctrl, a.produced, opcode, 0, a.qp->qp_num, MLX5_WQE_CTRL_CQ_UPDATE, 1, 0, 0);
    if (kind_in_use != RC)
        add(&wqe, &a.av, be32toh(a.av.dqp_dct) & MLX5_EXTENDED_UD_AV ? sizeof a.av : 16, 16);
    return wqe;
}

void add_pointer(struct wqe *wqe, struct ibv_sge sge)
{
    add(wqe, &(struct mlx5_wqe_data_seg){htobe32(sge.length), htobe32(sge.lkey), htobe64(sge.addr)}, 16, 16);
}

void add_remote(struct wqe *wqe, void *address, uint32_t rkey)
{
    add(wqe, &(struct mlx5_wqe_raddr_seg){htobe64((uintptr_t)address), htobe32(rkey), 0}, 16, 16);
}

void add_inline(struct wqe *wqe, const void *data, uint32_t len)
{
    add(wqe, &(uint32_t){htobe32(len | MLX5_INLINE_SEG)}, 4, 1);
    add(wqe, data, len, 16);
}

void publish(struct wqe *wqe)
{
    for (unsigned at = 0; at < wqe->len; at += 64)
        memcpy((char *)a.raw.sq.buf + a.produced++ % a.raw.sq.wqe_cnt * 64, (char *)wqe + at, 64);
    __atomic_store_n(&a.raw.dbrec[MLX5_SND_DBR], htobe32(a.produced), __ATOMIC_SEQ_CST);
}

void ring(struct wqe *wqe, int blueflame)
{
    volatile uint64_t *to = (uint64_t *)((char *)a.raw.bf.reg + a.half);
    for (unsigned at = 0; at < (blueflame ? (wqe->len + 63) / 64 * 8 : 1); at++) {
        uint64_t word;
        memcpy(&word, (char *)wqe + 8 * at, 8);
        to[at] = word;
    }
    a.half ^= a.raw.bf.size;
}

void send_by_hand(struct ibv_sge sge)
{
    struct wqe wqe = begin(MLX5_OPCODE_SEND);
    add_pointer(&wqe, sge);
    publish(&wqe);
    ring(&wqe, 1);
}

struct ibv_wc expect(struct end *end, enum ibv_wc_status status)
{
    struct ibv_wc completion;
    for (int steps = 0; ibv_poll_cq(end->cq, 1, &completion) != 1; steps++) {
        CHECK(steps < 1000);
        step();
    }
    if (completion.status != status)
        fprintf(stderr, "got '%s', not '%s'\n", ibv_wc_status_str(completion.status), ibv_wc_status_str(status));
    CHECK(completion.status == status);
    return completion;
}

void expect_nothing(struct end *end)
{
    step();
    step();
    CHECK(ibv_poll_cq(end->cq, 1, &(struct ibv_wc){0}) == 0);
}

void expect_event(struct end *end, enum ibv_event_type type)
{
    struct ibv_async_event event;
    step();
    CHECK(poll(&(struct pollfd){end->context->async_fd, POLLIN, 0}, 1, 0) == 1);
    CHECK(ibv_get_async_event(end->context, &event) == 0 && event.event_type == type);
    ibv_ack_async_event(&event);
}
