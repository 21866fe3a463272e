/* cases [--NAME=VALUE]... CASE...  Runs the named cases on an even number of ranks. A name may be the start of several. */
#include "rig.h"

#include <dlfcn.h>
#include <stdarg.h>

enum { BLANK = 0xa5 };

const kind_t pairings[4][2] = {{DEVICE, DEVICE}, {DEVICE, HOST}, {HOST, DEVICE}, {HOST, HOST}};
int rank, size, peer;
bool sends;
char doing[200];
static char **arguments;
static const char *running;
static MPI_T_pvar_session session;

void fail(const char *file, int line, const char *format, ...)
{
    char why[400];
    va_list values;
    va_start(values, format);
    vsnprintf(why, sizeof why, format, values);
    va_end(values);
    fprintf(stderr, "FAILED %s on rank %d, at %s:%d (%s): %s\n", running, rank, file, line, doing, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
    abort();
}

const char *option(const char *name)
{
    size_t len = strlen(name);
    for (char **each = arguments; *each; each++)
        if (strncmp(*each, "--", 2) == 0 && strncmp(*each + 2, name, len) == 0 && (*each)[2 + len] == '=') return *each + 3 + len;
    return "";
}

void use_device(int ordinal)
{
    int devices;
    CUcontext context;
    CUDA(cuInit(0));
    CUDA(cuDeviceGetCount(&devices));
    CUDA(cuDevicePrimaryCtxRetain(&context, ordinal % devices));
    CUDA(cuCtxSetCurrent(context));
}

memory_t allocate(kind_t kind, size_t len)
{
    CUdeviceptr start = 0;
    size_t room = len ? len : 1;
    if (kind == HOST) start = (CUdeviceptr)malloc(room);
    if (kind == DEVICE) CUDA(cuMemAlloc(&start, room));
    if (kind == MANAGED) CUDA(cuMemAllocManaged(&start, room, CU_MEM_ATTACH_GLOBAL));
    if (kind == POOLED) CUDA(cuMemAllocAsync(&start, room, NULL));
    memory_t memory = {kind, (char *)start, len};
    fill(memory, 0);
    return memory;
}

void release(memory_t memory)
{
    if (memory.kind == HOST) free(memory.start);
    else CUDA(cuMemFree((CUdeviceptr)memory.start));
}

static void copy(kind_t kind, void *to, const void *from, size_t len)
{
    if (kind == HOST) memcpy(to, from, len);
    else CUDA(cuMemcpy((CUdeviceptr)to, (CUdeviceptr)from, len) || cuStreamSynchronize(NULL));
}

void store(memory_t memory, size_t offset, const void *bytes, size_t len)
{
    copy(memory.kind, memory.start + offset, bytes, len);
}

char *load(memory_t memory)
{
    char *bytes = malloc(memory.len + 1);
    copy(memory.kind, bytes, memory.start, memory.len);
    return bytes;
}

static void write_content(char *bytes, unsigned seed, size_t len)
{
    uint64_t word = seed * 0xd1342543de82ef95;
    size_t i = 0;
    for (; i + sizeof word <= len; i += sizeof word, word += 0x9e3779b97f4a7c15) memcpy(bytes + i, &word, sizeof word);
    memcpy(bytes + i, &word, len - i);
}

char *content(unsigned seed, size_t len)
{
    char *bytes = malloc(len + 1);
    if (seed) write_content(bytes, seed, len);
    else memset(bytes, BLANK, len);
    return bytes;
}

void fill(memory_t memory, unsigned seed)
{
    char *bytes = content(seed, memory.len);
    store(memory, 0, bytes, memory.len);
    free(bytes);
}

void expect_bytes(memory_t memory, const char *expected)
{
    char *found = load(memory);
    if (memcmp(found, expected, memory.len) != 0)
        for (size_t i = 0;; i++) CHECK(found[i] == expected[i], "byte %zu of %zu is %#hhx for %#hhx", i, memory.len, found[i], expected[i]);
    free(found);
}

void expect(memory_t memory, size_t offset, size_t len, unsigned seed)
{
    char *expected = content(0, memory.len);
    write_content(expected + offset, seed, len);
    expect_bytes(memory, expected);
    free(expected);
}

long long counter(const char *name)
{
    char full[100];
    int index, values;
    long long value;
    snprintf(full, sizeof full, "mtl_rustmx_%s", name);
    CHECK(MPI_T_pvar_get_index(full, MPI_T_PVAR_CLASS_COUNTER, &index) == MPI_SUCCESS, "there is no counter %s", full);
    /* A sum counts from when its handle was made, so each handle is kept. */
    static MPI_T_pvar_handle handles[4096];
    if (!handles[index]) MPI_T_pvar_handle_alloc(session, index, NULL, &handles[index], &values);
    CHECK(MPI_T_pvar_read(session, handles[index], &value) == MPI_SUCCESS, "cannot read %s", full);
    return value;
}

bool is_stand_in(void)
{
    return dlsym(RTLD_DEFAULT, "stand_in_count");
}

long long driver_count(const char *prefix)
{
    unsigned long long (*count)(const char *) = dlsym(RTLD_DEFAULT, "stand_in_count");
    return count ? count(prefix) : 0;
}

static void run(const char *prefix)
{
    const case_t *lists[] = {message_cases, type_cases, path_cases, window_cases};
    running = NULL;
    EACH(list, lists) {
        for (const case_t *each = *list; each->name; each++) {
            if (strncmp(each->name, prefix, strlen(prefix)) != 0) continue;
            running = each->name;
            doing[0] = '\0';
            each->run();
            MPI_Barrier(MPI_COMM_WORLD);
            if (rank == 0) printf("passed %s\n", running);
        }
    }
    CHECK(running, "there is no case %s", prefix);
}

int main(int count, char **values)
{
    int provided;
    arguments = values;
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* Open MPI's smcuda wants the device chosen first. Programs may also choose it later. */
    bool late = *option("late");
    if (!late) use_device(atoi(getenv("OMPI_COMM_WORLD_RANK")));
    MPI_Init_thread(NULL, NULL, *option("threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    MPI_T_pvar_session_create(&session);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (late) use_device(rank);
    peer = rank ^ 1;
    sends = rank % 2 == 0;
    for (int i = 1; i < count; i++)
        if (values[i][0] != '-') run(values[i]);
    MPI_T_pvar_session_free(&session);
    MPI_T_finalize();
    MPI_Finalize();
}
