/* Allocations. Each is a memfd, mapped once where the program is told and once where only copies know. */
#include "stand_in.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define ARENA_BYTES (64ul << 30)
/* The real driver packs allocations below this size together, so they need not start on a page. */
enum { SMALL = 1 << 20, SMALL_OFFSET = 512 };

/* By address. */
static allocation_t *allocations;
static CUdeviceptr arena;
static unsigned long long last_id;

static size_t page(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static size_t whole_pages(size_t len)
{
    return (len + page() - 1) / page() * page();
}

allocation_t *find(CUdeviceptr address)
{
    allocation_t *each = allocations;
    while (each && address - each->start >= each->len) each = each->next;
    return each;
}

static allocation_t *add(allocation_t fields)
{
    allocation_t **link = &allocations, *made = malloc(sizeof *made);
    while (*link && (*link)->start < fields.start) link = &(*link)->next;
    *made = fields;
    made->id = ++last_id;
    made->next = *link;
    return *link = made;
}

/* The lowest room, so that a freed address is used again at once. An empty page follows each allocation, and
 * peers' memory has the upper half to itself. */
static CUdeviceptr room_for(kind_t kind, size_t span)
{
    if (!arena) arena = (CUdeviceptr)mmap(NULL, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CUdeviceptr start = arena + (kind == IMPORTED ? ARENA_BYTES / 2 : 0), end = start + ARENA_BYTES / 2;
    for (allocation_t *each = allocations; each; each = each->next) {
        if (each->kind == PINNED || each->start < start) continue;
        if (start + span + page() <= each->start) break;
        start = whole_pages(each->start + each->len) + page();
    }
    return start + span <= end ? start : 0;
}

static bool is_readable(kind_t kind)
{
    /* With peermem, a card reaches the memory by the program's address, as the software card does only if the CPU can. */
    return kind == MANAGED || has_quirk("peermem");
}

static allocation_t *map(kind_t kind, int file, size_t len)
{
    size_t offset = len < SMALL ? SMALL_OFFSET : 0, span = whole_pages(offset + len);
    CUdeviceptr start = room_for(kind, span);
    if (!start || (kind != IMPORTED && ftruncate(file, span) != 0)) return NULL;
    char *shadow = mmap(NULL, span, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shadow == MAP_FAILED) return NULL;
    if (is_readable(kind)) mmap((void *)start, span, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    return add((allocation_t){.kind = kind, .start = start + offset, .len = len, .shadow = shadow + offset, .context = current()});
}

static CUresult allocate(kind_t kind, CUdeviceptr *address, size_t len)
{
    REQUIRE(len > 0);
    int file = memfd_create("gpu", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    struct stat status;
    allocation_t *made = fstat(file, &status) == 0 ? map(kind, file, len) : NULL;
    if (!made) {
        close(file);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    made->origin = (origin_t){getpid(), file, status.st_ino, made->id, made->start, len};
    *address = made->start;
    return CUDA_SUCCESS;
}

/* The program's address is not unmapped, so no memory hook hears of it. */
static void drop(allocation_t *gone)
{
    if (gone->copies > 0) breach("memory was given up while a copy still needed it");
    allocation_t **link = &allocations;
    while (*link != gone) link = &(*link)->next;
    *link = gone->next;
    if (gone->kind != PINNED) {
        size_t offset = gone->start % page(), span = whole_pages(offset + gone->len);
        munmap(gone->shadow - offset, span);
        if (is_readable(gone->kind))
            mmap((void *)(gone->start - offset), span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        if (gone->kind != IMPORTED) close(gone->origin.file);
    }
    free(gone);
}

void free_all_of(CUcontext context)
{
    for (allocation_t *each = allocations, *next; each; each = next) {
        next = each->next;
        if (each->context == context) drop(each);
    }
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t len)
{
    CALL_IN_CONTEXT;
    return allocate(PLAIN, address, len);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t len, unsigned flags)
{
    CALL_IN_CONTEXT;
    return allocate(MANAGED, address, len);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t len, CUstream stream)
{
    CALL_IN_CONTEXT;
    return allocate(POOLED, address, len);
}

CUresult cuMemFree(CUdeviceptr address)
{
    CALL_IN_CONTEXT;
    allocation_t *it = find(address);
    REQUIRE(it && it->start == address && it->kind <= POOLED);
    drop(it);
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *start, size_t len, unsigned flags)
{
    CALL_IN_CONTEXT;
    if (has_quirk("no-pinning")) return CUDA_ERROR_OUT_OF_MEMORY;
    if (find((CUdeviceptr)start)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    add((allocation_t){.kind = PINNED, .start = (CUdeviceptr)start, .len = len, .shadow = start, .context = current()});
    count("pinned_bytes", len);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start)
{
    CALL;
    allocation_t *it = find((CUdeviceptr)start);
    if (!it || it->kind != PINNED) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    drop(it);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *len, CUdeviceptr address)
{
    CALL_IN_CONTEXT;
    allocation_t *it = find(address);
    if (!it) return CUDA_ERROR_NOT_FOUND;
    if (start) *start = it->start;
    if (len) *len = it->len;
    return CUDA_SUCCESS;
}

/* Memory that the driver does not know has zero for each. */
static CUresult attribute(void *out, CUpointer_attribute which, const allocation_t *it)
{
#define GIVE(name, type, value) case CU_POINTER_ATTRIBUTE_##name: *(type *)out = it ? (value) : 0; return CUDA_SUCCESS
    switch (which) {
        GIVE(CONTEXT, CUcontext, it->kind == POOLED ? NULL : it->context);
        GIVE(MEMORY_TYPE, unsigned, it->kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
        GIVE(SYNC_MEMOPS, unsigned, it->sync_memops);
        GIVE(BUFFER_ID, unsigned long long, it->id);
        GIVE(IS_MANAGED, unsigned, it->kind == MANAGED);
        GIVE(DEVICE_ORDINAL, int, it->context->device);
        GIVE(IS_LEGACY_CUDA_IPC_CAPABLE, unsigned, it->kind == PLAIN);
        GIVE(RANGE_START_ADDR, CUdeviceptr, it->start);
        GIVE(RANGE_SIZE, size_t, it->len);
        GIVE(MEMPOOL_HANDLE, void *, it->kind == POOLED ? it->context : NULL);
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute which, CUdeviceptr address)
{
    CALL;
    allocation_t *it = find(address);
    REQUIRE(it && (which != CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE || it->kind == POOLED));
    return attribute(out, which, it);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **out, CUdeviceptr address)
{
    CALL;
    for (unsigned i = 0; i < count; i++) REQUIRE(attribute(out[i], which[i], find(address)) == CUDA_SUCCESS);
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute which, CUdeviceptr address)
{
    CALL;
    allocation_t *it = find(address);
    REQUIRE(it && which == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
    if (it->kind == POOLED) return CUDA_ERROR_NOT_SUPPORTED;
    it->sync_memops = *(const unsigned *)value;
    return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags *flags, CUmemoryPool pool, CUmemLocation *location)
{
    CALL;
    bool owns = (void *)pool == primary(location->id);
    *flags = owns ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
    return CUDA_SUCCESS;
}

/* No memory here comes from cuMemCreate, so these four know none. */
CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    CALL;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, CUmemGenericAllocationHandle handle)
{
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr address)
{
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    return CUDA_ERROR_INVALID_VALUE;
}

/* The dmabuf is the memfd itself, so only the pages of a whole allocation can have one. */
CUresult cuMemGetHandleForAddressRange(void *file, CUdeviceptr start, size_t len, CUmemRangeHandleType type,
                                       unsigned long long flags)
{
    CALL_IN_CONTEXT;
    if (has_quirk("no-dmabuf")) return CUDA_ERROR_NOT_SUPPORTED;
    allocation_t *it = find(start + SMALL_OFFSET);
    REQUIRE(it && it->kind == PLAIN && type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
    REQUIRE(start == it->start / page() * page() && start + len == whole_pages(it->start + it->len));
    if (!it->sync_memops) breach("memory was given to a card without SYNC_MEMOPS, so the card could overtake a copy");
    *(int *)file = fcntl(it->origin.file, F_DUPFD_CLOEXEC, 0);
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
    CALL_IN_CONTEXT;
    allocation_t *it = find(address);
    REQUIRE(it && it->kind == PLAIN);
    if (has_quirk("no-ipc-export")) return CUDA_ERROR_NOT_SUPPORTED;
    _Static_assert(sizeof it->origin <= sizeof *handle, "a handle holds an origin");
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &it->origin, sizeof it->origin);
    return CUDA_SUCCESS;
}

static CUresult import(CUdeviceptr *address, CUipcMemHandle handle)
{
    origin_t origin;
    memcpy(&origin, &handle, sizeof origin);
    if (origin.pid == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    if (has_quirk("no-ipc-open")) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    for (allocation_t *each = allocations; each; each = each->next) {
        const origin_t *old = &each->origin;
        if (each->kind != IMPORTED || each->context != current() || old->pid != origin.pid) continue;
        if (old->id == origin.id) {
            each->opens++;
            *address = each->start;
            return CUDA_SUCCESS;
        }
        if (old->start < origin.start + origin.len && origin.start < old->start + old->len) return CUDA_ERROR_ALREADY_MAPPED;
    }
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", origin.pid, origin.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    struct stat status;
    allocation_t *made = fstat(file, &status) == 0 && status.st_ino == origin.inode ? map(IMPORTED, file, origin.len) : NULL;
    close(file);
    if (!made) return CUDA_ERROR_INVALID_HANDLE;
    made->origin = origin;
    made->opens = 1;
    *address = made->start;
    count("mapped_bytes", made->len);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags)
{
    CALL_IN_CONTEXT;
    REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    return import(address, handle);
}

/* Its name before CUDA 11, which Open MPI 4.1 may ask for. */
#undef cuIpcOpenMemHandle
CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags)
{
    return cuIpcOpenMemHandle_v2(address, handle, flags);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    CALL_IN_CONTEXT;
    allocation_t *it = find(address);
    if (!it || it->kind != IMPORTED || it->start != address || it->context != current())
        breach("a mapping was closed that this context does not have");
    if (--it->opens > 0) return CUDA_SUCCESS;
    count("mapped_bytes", -it->len);
    drop(it);
    return CUDA_SUCCESS;
}
