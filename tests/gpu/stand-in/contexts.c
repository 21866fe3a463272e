/* Devices and their contexts, and what every call shares: the lock, the counts and the quirks. */
#include "stand_in.h"

#include <pthread.h>

enum { MOST_COUNTS = 128, DEEPEST_STACK = 16 };

bool initialised;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[DEVICES] = {{0, 1}, {1, 2}};
static __thread CUcontext stack[DEEPEST_STACK];
static __thread int depth;
static struct {
    const char *name;
    unsigned long long value;
} counts[MOST_COUNTS];

void count(const char *name, size_t amount)
{
    int i = 0;
    while (counts[i].name && counts[i].name != name) i++;
    counts[i].name = name;
    counts[i].value += amount;
}

/* No part of CUDA: the sum of the counts whose names begin with `prefix`. Each call has one, under its own name. */
unsigned long long stand_in_count(const char *prefix)
{
    unsigned long long sum = 0;
    pthread_mutex_lock(&lock);
    for (int i = 0; counts[i].name; i++) sum += strncmp(counts[i].name, prefix, strlen(prefix)) == 0 ? counts[i].value : 0;
    pthread_mutex_unlock(&lock);
    return sum;
}

bool enter(const char *call)
{
    pthread_mutex_lock(&lock);
    count(call, 1);
    return initialised;
}

void leave(const bool *unused)
{
    pthread_mutex_unlock(&lock);
}

bool has_quirk(const char *word)
{
    const char *quirks = getenv("CUDA_STAND_IN");
    return quirks && strstr(quirks, word);
}

void breach(const char *what)
{
    fprintf(stderr, "CUDA stand-in: %s\n", what);
    abort();
}

CUcontext current(void)
{
    return stack[depth];
}

CUcontext primary(CUdevice device)
{
    return &contexts[device];
}

CUresult cuInit(unsigned flags)
{
    if (has_quirk("no-device")) return CUDA_ERROR_NO_DEVICE;
    initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name)
{
#define NAME(error) case error: *name = #error; return CUDA_SUCCESS
    switch (error) {
        NAME(CUDA_ERROR_INVALID_VALUE);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_NOT_INITIALIZED);
        NAME(CUDA_ERROR_NO_DEVICE);
        NAME(CUDA_ERROR_INVALID_CONTEXT);
        NAME(CUDA_ERROR_INVALID_HANDLE);
        NAME(CUDA_ERROR_ALREADY_MAPPED);
        NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
        NAME(CUDA_ERROR_NOT_SUPPORTED);
    default:
        *name = NULL;
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDeviceGetCount(int *devices)
{
    CALL;
    *devices = DEVICES;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    CALL;
    *device = ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int room, CUdevice device)
{
    CALL;
    snprintf(name, room, "Stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice device)
{
    CALL;
    snprintf(id, room, "0000:%02x:00.0", 0xf0 + device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    CALL;
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: *value = !has_quirk("no-dmabuf"); break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    CALL;
    *can = device != peer;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    CALL;
    if (device < 0 || device >= DEVICES) return CUDA_ERROR_INVALID_DEVICE;
    *context = primary(device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
    CALL;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    CALL;
    *flags = 0;
    *active = 1;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice device)
{
    CALL;
    free_all_of(primary(device));
    primary(device)->id += DEVICES;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    CALL;
    *context = current();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    CALL;
    stack[depth] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    CALL;
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    if (++depth == DEEPEST_STACK) breach("contexts are pushed and never popped");
    stack[depth] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    CALL_IN_CONTEXT;
    if (context) *context = current();
    if (depth > 0) depth--;
    else stack[0] = NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    CALL_IN_CONTEXT;
    *device = current()->device;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id)
{
    CALL;
    if (!context && !(context = current())) return CUDA_ERROR_INVALID_CONTEXT;
    *id = context->id;
    return CUDA_SUCCESS;
}
