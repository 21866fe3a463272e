/* pages WAY [THIEF [early]]
 * Two ranks exchange long messages, and between them give their buffer new pages in that WAY.
 * With THIEF, something takes over the C library's function for it: during a send, or before MPI_Init. */
#define _GNU_SOURCE
#include "check.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LEN = 1 << 20, DONTNEED_LOCKED = 24, UCM_EVENT_VM_UNMAPPED = 1 << 17 };

static const char *way;
static int rank, file;
static void *library;

static int is(const char *name) { return strcmp(way, name) == 0; }

static char *map(void *at, int flags)
{
    char *pages = mmap(at, LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    CHECK(pages != MAP_FAILED && (!at || pages == at));
    return pages;
}

static char *attach(void *at, int flags)
{
    int id = shmget(IPC_PRIVATE, 2 * LEN, 0600);
    char *pages = shmat(id, at, flags);
    CHECK(pages != (void *)-1 && shmctl(id, IPC_RMID, NULL) == 0);
    return pages;
}

static char *first_pages(void)
{
    /* The buffer is the segment's second half, which the advice makes a mapping of its own. */
    if (is("shmdt") || is("shmat")) {
        char *pages = attach(NULL, 0) + LEN;
        CHECK(madvise(pages, LEN, MADV_DONTDUMP) == 0);
        return pages;
    }
    if (is("ftruncate") || is("fallocate")) {
        CHECK(ftruncate(file = memfd_create("pages", 0), LEN) == 0);
        return mmap(NULL, LEN, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    if (is("brk")) {
        /* From here on malloc leaves the break alone. */
        CHECK(mallopt(M_MMAP_THRESHOLD, 0) && mallopt(M_TRIM_THRESHOLD, -1));
        sbrk(-(intptr_t)sbrk(0) & (getpagesize() - 1));
        return sbrk(LEN);
    }
    if (is("dlclose")) {
        CHECK((library = dlopen(getenv("LIBRARY"), RTLD_NOW)));
        return dlsym(library, "buffer");
    }
    return map(NULL, 0);
}

static void renew(char *pages)
{
    if (is("munmap")) CHECK(munmap(pages, LEN) == 0 && map(pages, MAP_FIXED_NOREPLACE));
    else if (is("syscall")) CHECK(syscall(SYS_munmap, pages, LEN) == 0 && map(pages, MAP_FIXED_NOREPLACE));
    else if (is("brk")) CHECK(sbrk(-LEN) == pages + LEN && sbrk(LEN) == pages);
    else if (is("mmap")) map(pages, MAP_FIXED);
    else if (is("mremap")) CHECK(mremap(map(NULL, 0), LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED, pages) == pages);
    else if (is("madvise")) CHECK(madvise(pages, LEN, MADV_DONTNEED) == 0);
    else if (is("newer_advice")) CHECK(!madvise(pages, LEN, DONTNEED_LOCKED) || !madvise(pages, LEN, MADV_DONTNEED));
    else if (is("shmdt")) CHECK(shmdt(pages - LEN) == 0 && attach(pages - LEN, 0));
    else if (is("shmat")) attach(pages - LEN, SHM_REMAP);
    else if (is("ftruncate")) CHECK(ftruncate(file, 0) == 0 && ftruncate(file, LEN) == 0);
    else if (is("fallocate")) CHECK(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, LEN) == 0);
    else if (is("dlclose")) CHECK(dlclose(library) == 0 && map(pages, MAP_FIXED_NOREPLACE));
    else CHECK(is("never"));
}

/* Writes a function that makes the system call, and tells nobody. */
static void write_bare_call(void *code, uint32_t number)
{
#ifdef __x86_64__
    unsigned char call[] = {0x49, 0x89, 0xca, 0xb8, number, number >> 8, 0, 0, 0x0f, 0x05, 0xc3};
#else
    uint32_t call[] = {0xd2800008 | number << 5, 0xd4000001, 0xd65f03c0};
#endif
    uintptr_t page = (uintptr_t)code & -getpagesize();
    CHECK(mprotect((void *)page, (uintptr_t)code + sizeof call - page, PROT_READ | PROT_WRITE | PROT_EXEC) == 0);
    memcpy(code, call, sizeof call);
    __builtin___clear_cache(code, (char *)code + sizeof call);
}

static int unmap_by_syscall(void *start, size_t len) { return syscall(SYS_munmap, start, len); }

static int ucx_has_heard;

static void hear(void) { ucx_has_heard = 1; }

static void steal(const char *thief)
{
    uint32_t number = is("munmap") ? SYS_munmap : is("mmap") ? SYS_mmap : is("mremap") ? SYS_mremap
                    : is("madvise") ? SYS_madvise : is("shmdt") ? SYS_shmdt : SYS_shmat;
    void *function = dlsym(RTLD_DEFAULT, way);
    if (strcmp(thief, "patch") == 0) {
        write_bare_call(function, number);
    } else if (strstr(thief, "got")) {
        extern void *_GLOBAL_OFFSET_TABLE_[];
        void **slot = _GLOBAL_OFFSET_TABLE_, *code = map(NULL, 0);
        while (*slot != function) slot++;
        write_bare_call(code, number);
        *slot = strcmp(thief, "polite_got") == 0 ? (void *)unmap_by_syscall : code;
    } else {
        CHECK(dlopen("libucs.so.0", RTLD_NOW | RTLD_GLOBAL));
        char (*listen)(int, int, void (*)(void), void *) = dlsym(RTLD_DEFAULT, "ucm_set_event_handler");
        CHECK(listen && listen(UCM_EVENT_VM_UNMAPPED, 0, hear, NULL) == 0);
    }
}

static void exchange(char *pages, int round, const char *thief)
{
    for (int sender = 0; sender < 2; sender++) {
        char byte = 1 + 2 * round + sender;
        MPI_Request request;
        memset(pages, rank == sender ? byte : 0, LEN);
        if (rank == sender) MPI_Isend(pages, LEN, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &request);
        else MPI_Irecv(pages, LEN, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &request);
        if (rank == sender && thief) steal(thief);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int i = 0; i < LEN; i++) CHECK(pages[i] == byte);
    }
}

int main(int argc, char **argv)
{
    CHECK(argc > 1);
    way = argv[1];
    const char *thief = argv[2];
    if (argc > 3) {
        steal(thief);
        thief = NULL;
    }
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    char *pages = first_pages();
    for (int round = 0; round < (is("dlclose") ? 2 : 4); round++) {
        if (round > 0) renew(pages);
        exchange(pages, round, round == 1 ? thief : NULL);
    }
    CHECK(argc < 3 || strcmp(argv[2], "ucx") != 0 || ucx_has_heard);
    MPI_Finalize();
    puts("pages ok");
}
