/* Regions that are not pinned pages of the process: dmabufs, and those that are paged on demand. */
#include "rig.h"

CASE(dmabuf)
{
    start(RC);
    CHECK(!ibv_reg_dmabuf_mr(b.pd, 0, 4096, 0, -1, ALL_RIGHTS) && errno == EBADF);
    int file = memfd_create("device", 0);
    CHECK(ftruncate(file, 1 << 16) == 0);
    unsigned char *view = mmap(NULL, 1 << 16, PROT_READ, MAP_SHARED, file, 0);
    /* The address need not be one that the process can touch, and the region keeps the buffer. */
    b.buffer = (unsigned char *)0x7000000064;
    CHECK((b.mr = ibv_reg_dmabuf_mr(b.pd, 8192 + 0x64, 5000, (uintptr_t)b.buffer, file, ALL_RIGHTS)) && close(file) == 0);
    post(IBV_WR_RDMA_WRITE, span(&a, 0, 5000), 0);
    post(IBV_WR_RDMA_READ, span(&a, 8192, 5000), SIGNALED);
    expect(&a, IBV_WC_SUCCESS);
    CHECK(memcmp(view + 8192 + 0x64, a.buffer, 5000) == 0 && memcmp(a.buffer + 8192, a.buffer, 5000) == 0);
    CHECK(counter("dmabuf_registrations") == 1 && counter("registered_bytes") == 2 * BUFFER && ibv_dereg_mr(b.mr) == 0);
}

static void page_b_on_demand(size_t len)
{
    start(RC);
    b.buffer = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK((b.mr = ibv_reg_mr(b.pd, b.buffer, len, ALL_RIGHTS | IBV_ACCESS_ON_DEMAND)));
}

CASE(on_demand)
{
    page_b_on_demand(1 << 30);
    struct ibv_sge first = span(&b, 0, 1);
    CHECK(ibv_advise_mr(b.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH, &first, 1) == 0);
    for (size_t len = 1; len <= BUFFER; len *= BUFFER) {
        post(IBV_WR_RDMA_WRITE, span(&a, 0, len), SIGNALED);
        expect(&a, IBV_WC_SUCCESS);
        CHECK(memcmp(b.buffer, a.buffer, len) == 0 && counter("page_faults") == (len > 1));
        /* The region follows the address to its new pages. */
        CHECK(mmap(b.buffer, BUFFER, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == b.buffer);
    }
    CHECK(counter("prefetched_pages") == 1 && counter("whole_space_keys") == 0);
    CHECK(ibv_reg_mr(b.pd, NULL, SIZE_MAX, ALL_RIGHTS | IBV_ACCESS_ON_DEMAND) && counter("whole_space_keys") == 1);
}

CASE(no_paging_or_dmabuf)
{
    open_ends();
    CHECK(!ibv_reg_mr(b.pd, b.buffer, 8, IBV_ACCESS_ON_DEMAND) && errno == EOPNOTSUPP);
    CHECK(!ibv_reg_dmabuf_mr(b.pd, 0, 4096, 0, -1, 0) && errno == EOPNOTSUPP);
}

/* The rest each break a rule. */

CASE(unmapped_on_demand)
{
    page_b_on_demand(BUFFER);
    CHECK(munmap(b.buffer, BUFFER) == 0);
    post(IBV_WR_RDMA_WRITE, span(&a, 0, 8), SIGNALED);
    expect(&a, IBV_WC_REM_ACCESS_ERR);
}

CASE(dmabuf_offset_unlike_address)
{
    open_ends();
    CHECK(!ibv_reg_dmabuf_mr(b.pd, 8, 8, 0, memfd_create("device", 0), 0) && errno == EINVAL);
}
