/* Programs that sleep, fork, die, or race the running card. */
#include "rig.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static void write_while_asleep(void)
{
    b.buffer[0] = 0;
    post(IBV_WR_RDMA_WRITE, span(&a, 0, 8), 0);
    while (*(volatile unsigned char *)b.buffer == 0)
        usleep(1000);
}

CASE(sandboxed_sleeper)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){5, filter}) == 0);
    start(RC);
    write_while_asleep();
}

CASE(forks)
{
    int status;
    start(RC);
    if (fork() == 0) {
        CHECK(!ibv_alloc_pd(a.context) && close(a.context->cmd_fd) == 0);
        a = b = (struct end){0};
        start(RC);
        write_while_asleep();
        CHECK(counter("qps") == 4 && counter("self.qps") == 2);
        _exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0 && system("true") == 0);
    write_while_asleep();
    CHECK(counter("qps") == 2);
}

CASE(paused)
{
    start(RC);
    control("pause");
    post(IBV_WR_RDMA_WRITE, span(&a, 0, 8), 0);
    usleep(20000);
    CHECK(b.buffer[0] == 0);
    control("resume");
    write_while_asleep();
}

CASE(no_blueflame)
{
    open_ends();
    a.own_register = 1;
    connect_ends(RC);
    CHECK(a.raw.bf.size == 0 && b.raw.bf.size == 0);
    write_while_asleep();
    write_while_asleep();
}

CASE(killed_peer)
{
    struct { uint32_t qpn, rkey; } *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t peer = fork();
    start(DC);
    if (peer == 0) {
        *shared = (typeof(*shared)){b.qp->qp_num, b.mr->rkey};
        raise(SIGSTOP);
    }
    CHECK(waitpid(peer, NULL, WUNTRACED) == peer);
    a.av.dqp_dct = htobe32(shared->qpn | MLX5_EXTENDED_UD_AV);
    for (int dead = 0; dead < 2; dead++) {
        struct wqe wqe = begin(MLX5_OPCODE_RDMA_WRITE);
        add_remote(&wqe, NULL, shared->rkey);
        publish(&wqe);
        ring(&wqe, 0);
        expect(&a, dead ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS);
        CHECK(dead || (kill(peer, SIGKILL) == 0 && wait(NULL) == peer));
    }
}

static void *stream(void *argument)
{
    struct end *end = argument;
    for (uint64_t sent = 0, done = 0; done < 20000;) {
        struct ibv_sge sge = {(uintptr_t)&sent, sizeof sent, 0};
        struct ibv_send_wr request = {.wr_id = sent, .opcode = IBV_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1}, *bad;
        request.send_flags = SIGNALED | IBV_SEND_INLINE;
        request.wr.rdma.remote_addr = (uintptr_t)end->buffer;
        request.wr.rdma.rkey = b.mr->rkey;
        struct ibv_wc got;
        /* The window changes, so that requests come now alone and now in crowds. */
        if (sent < 20000 && sent - done <= sent / 100 % 8 * 2) {
            CHECK(ibv_post_send(end->qp, &request, &bad) == 0);
            sent++;
        } else if (ibv_poll_cq(end->cq, 1, &got) == 1) {
            CHECK(got.status == IBV_WC_SUCCESS && got.wr_id == done++);
        } else {
            usleep(1);
        }
    }
    return NULL;
}

/* Threads race the running card, and one another for a register. No rule may fire. */
CASE(racing_threads)
{
    struct end ends[3];
    pthread_t threads[3];
    setenv("MLX5_TOTAL_UUARS", "2", 1);
    setenv("MLX5_NUM_LOW_LAT_UUARS", "0", 1);
    open_ends();
    for (int at = 0; at < 3; at++) {
        a.cq = NULL;
        connect_ends(RC);
        ends[at] = a;
        ends[at].buffer = b.buffer + 8 * at;
        CHECK(ends[at].raw.bf.reg == ends[0].raw.bf.reg);
    }
    for (int at = 0; at < 3; at++)
        CHECK(pthread_create(&threads[at], NULL, stream, &ends[at]) == 0);
    for (int at = 0; at < 3; at++) {
        CHECK(pthread_join(threads[at], NULL) == 0 && *(uint64_t *)ends[at].buffer == 19999);
        CHECK(ibv_destroy_qp(ends[at].qp) == 0);
    }
}
