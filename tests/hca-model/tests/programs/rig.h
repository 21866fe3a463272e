/* Two ends in one process, for cases that drive the card through libmlx5 or by hand. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : failed(__FILE__, __LINE__, #condition))
#define ALL_RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define SIGNALED IBV_SEND_SIGNALED
#define BUFFER (1 << 20)
#define DEPTH 16
#define QKEY 0x1234abcd
#define DC_KEY 0x1122334455667788

/* Defines a case, which runs if the program's argument names it. */
#define CASE(name)                                                                                                     \
    static void name(void);                                                                                            \
    __attribute__((constructor)) static void offer_##name(void) { offer(#name, name); }                                \
    static void name(void)

enum kind { RC, UD, DC };

struct end {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    unsigned char *buffer;
    struct ibv_port_attr port;

    /* A case may change these between open_ends and connect_ends. */
    struct ibv_qp_attr attr;
    int cqe_size, cq_len, shares, signals_all, own_register;
    struct ibv_comp_channel *channel;

    /* For requests that are written by hand. */
    struct mlx5dv_qp raw;
    struct mlx5_wqe_av av;
    struct ibv_ah *ah;
    uint16_t produced;
    unsigned half;
};

/* A request that is being written by hand. */
struct wqe {
    struct mlx5_wqe_ctrl_seg ctrl;
    unsigned char rest[240];
    unsigned len;
};

/* a is on the first device and sends; b is on the last and receives. On DC, a has the DCI and b the DCT. */
extern struct end a, b;

_Noreturn void failed(const char *file, int line, const char *condition);
void offer(const char *name, void (*run)(void));

void step(void);
void control(const char *line);
int64_t counter(const char *name);

void open_ends(void);
void create_queues(struct end *end, enum kind kind);
int move(struct end *end, enum ibv_qp_state state, int extra_mask);
void bring_up(struct end *end);
void connect_ends(enum kind kind);
void start(enum kind kind);
void close_end(struct end *end);

struct ibv_sge span(struct end *end, size_t offset, uint32_t len);
void post_receive(struct end *end, uint64_t id, struct ibv_sge sge);
/* Through libmlx5. A read or a write goes to the start of b's buffer. */
void post(enum ibv_wr_opcode opcode, struct ibv_sge sge, int flags);

/* By hand: begin adds any address vector, publish fills the ring and the doorbell record, and ring does the rest. */
struct wqe begin(int opcode);
void add(struct wqe *wqe, const void *bytes, unsigned len, unsigned alignment);
void add_pointer(struct wqe *wqe, struct ibv_sge sge);
void add_remote(struct wqe *wqe, void *address, uint32_t rkey);
void add_inline(struct wqe *wqe, const void *data, uint32_t len);
void publish(struct wqe *wqe);
void ring(struct wqe *wqe, int blueflame);
void send_by_hand(struct ibv_sge sge);

/* These step the card while they wait. */
struct ibv_wc expect(struct end *end, enum ibv_wc_status status);
void expect_nothing(struct end *end);
void expect_event(struct end *end, enum ibv_event_type type);
