/* Streams, events and copies. A copy is made as late as it may be: when somebody waits for it, or has asked thrice. */
#include "stand_in.h"

#include <limits.h>

enum { QUERIES_TO_FINISH = 3 };

typedef struct {
    CUdeviceptr start;
    size_t pitch, slice;
    allocation_t *allocation;
} side_t;

typedef struct copy {
    struct copy *next;
    side_t to, from;
    size_t width, height, depth;
} copy_t;

struct CUstream_st {
    struct CUctx_st owner;
    copy_t *first, *last;
    unsigned long long asked, made;
};

struct CUevent_st {
    struct CUctx_st owner;
    CUstream stream;
    unsigned long long after;
    int queries;
};

static void check_owner(const struct CUctx_st *owner)
{
    if (primary(owner->device)->id != owner->id) breach("a stream or an event was used after its context had been reset");
}

static char *row(const side_t *side, size_t y, size_t z)
{
    char *start = side->allocation ? side->allocation->shadow + (side->start - side->allocation->start) : (char *)side->start;
    return start + y * side->pitch + z * side->slice;
}

static void run(CUstream stream, unsigned long long until)
{
    for (; stream->made < until; stream->made++) {
        copy_t *copy = stream->first;
        for (size_t z = 0; z < copy->depth; z++)
            for (size_t y = 0; y < copy->height; y++) memmove(row(&copy->to, y, z), row(&copy->from, y, z), copy->width);
        if (copy->to.allocation) copy->to.allocation->copies--;
        if (copy->from.allocation) copy->from.allocation->copies--;
        stream->first = copy->next;
        free(copy);
    }
}

static bool is_on_device(const side_t *side)
{
    return side->allocation && side->allocation->kind != PINNED;
}

static bool fits(side_t *side, const copy_t *copy)
{
    const allocation_t *it = side->allocation = find(side->start);
    size_t span = (copy->depth - 1) * side->slice + (copy->height - 1) * side->pitch + copy->width;
    return !is_on_device(side) || side->start + span <= it->start + it->len;
}

/* With no stream, it makes the copy now. Unlike the real default stream, that waits for no other. */
static CUresult ask(CUstream stream, copy_t fields)
{
    struct CUstream_st at_once = {.owner = *current()};
    CUstream on = stream ? stream : &at_once;
    check_owner(&on->owner);
    if (on->owner.id != current()->id) return CUDA_ERROR_INVALID_HANDLE;
    if (stream && has_quirk("faulted")) return CUDA_ERROR_ILLEGAL_ADDRESS;
    REQUIRE(fits(&fields.to, &fields) && fits(&fields.from, &fields));
    copy_t *copy = malloc(sizeof *copy);
    *copy = fields;
    if (copy->to.allocation) copy->to.allocation->copies++;
    if (copy->from.allocation) copy->from.allocation->copies++;
    *(on->first ? &on->last->next : &on->first) = copy;
    on->last = copy;
    on->asked++;
    bool to = is_on_device(&copy->to), from = is_on_device(&copy->from);
    count(to && from ? "bytes_between_devices" : to ? "bytes_to_device" : "bytes_to_host", copy->width * copy->height * copy->depth);
    count(copy->to.allocation && copy->from.allocation ? "copies_pinned" : "copies_pageable", 1);
    if (on->asked - on->made > 1) count("overlapping_copies", 1);
    if (!stream) run(on, 1);
    return CUDA_SUCCESS;
}

static CUresult ask_for_bytes(CUstream stream, CUdeviceptr to, CUdeviceptr from, size_t len)
{
    return len ? ask(stream, (copy_t){NULL, {.start = to}, {.start = from}, len, 1, 1}) : CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream)
{
    CALL_IN_CONTEXT;
    return ask_for_bytes(stream, to, from, len);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t len)
{
    CALL_IN_CONTEXT;
    return ask_for_bytes(NULL, to, from, len);
}

static CUresult ask_for_rows(const CUDA_MEMCPY3D *it, CUstream stream)
{
    REQUIRE(it->srcMemoryType == CU_MEMORYTYPE_UNIFIED && it->dstMemoryType == CU_MEMORYTYPE_UNIFIED);
    REQUIRE(!(it->srcXInBytes | it->srcY | it->srcZ | it->srcLOD | it->dstXInBytes | it->dstY | it->dstZ | it->dstLOD));
    REQUIRE(it->WidthInBytes && it->Height && it->Depth && it->srcHeight >= it->Height && it->dstHeight >= it->Height);
    REQUIRE(it->srcPitch >= it->WidthInBytes && it->dstPitch >= it->WidthInBytes);
    REQUIRE(it->srcPitch <= INT_MAX && it->dstPitch <= INT_MAX);
    side_t to = {it->dstDevice, it->dstPitch, it->dstPitch * it->dstHeight, find(it->dstDevice)};
    side_t from = {it->srcDevice, it->srcPitch, it->srcPitch * it->srcHeight, find(it->srcDevice)};
    /* Within a device, the real driver may refuse pitches that are not its own. */
    REQUIRE(!is_on_device(&to) || !is_on_device(&from));
    return ask(stream, (copy_t){NULL, to, from, it->WidthInBytes, it->Height, it->Depth});
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *it, CUstream stream)
{
    CALL_IN_CONTEXT;
#define SIDE(side)                                                                                   \
    .side##XInBytes = it->side##XInBytes, .side##Y = it->side##Y, .side##MemoryType = it->side##MemoryType, \
    .side##Device = it->side##Device, .side##Pitch = it->side##Pitch, .side##Height = it->Height
    CUDA_MEMCPY3D rows = {SIDE(src), SIDE(dst), .WidthInBytes = it->WidthInBytes, .Height = it->Height, .Depth = 1};
    return ask_for_rows(&rows, stream);
}

CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D *it, CUstream stream)
{
    CALL_IN_CONTEXT;
    return ask_for_rows(it, stream);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    CALL_IN_CONTEXT;
    *stream = calloc(1, sizeof **stream);
    (*stream)->owner = *current();
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    CALL;
    if (!stream) return CUDA_SUCCESS;
    check_owner(&stream->owner);
    run(stream, stream->asked);
    return CUDA_SUCCESS;
}

/* It stays in memory, since events may still name it. */
CUresult cuStreamDestroy(CUstream stream)
{
    CALL;
    check_owner(&stream->owner);
    run(stream, stream->asked);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    CALL_IN_CONTEXT;
    *event = calloc(1, sizeof **event);
    (*event)->owner = *current();
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    CALL_IN_CONTEXT;
    check_owner(&event->owner);
    if (event->owner.id != (stream ? stream->owner.id : current()->id)) return CUDA_ERROR_INVALID_HANDLE;
    *event = (struct CUevent_st){event->owner, stream, stream ? stream->asked : 0, 0};
    return CUDA_SUCCESS;
}

static CUresult finish(CUevent event)
{
    check_owner(&event->owner);
    if (event->stream) run(event->stream, event->after);
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    CALL;
    bool pending = event->stream && event->stream->made < event->after;
    return pending && ++event->queries < QUERIES_TO_FINISH ? CUDA_ERROR_NOT_READY : finish(event);
}

CUresult cuEventSynchronize(CUevent event)
{
    CALL;
    return finish(event);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    CALL_IN_CONTEXT;
    return finish(event);
}

CUresult cuEventDestroy(CUevent event)
{
    CALL;
    check_owner(&event->owner);
    free(event);
    return CUDA_SUCCESS;
}

/* Open MPI shares only events of the default stream, which is never behind here. So a handle need say nothing. */
CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event)
{
    CALL_IN_CONTEXT;
    memset(handle, 0, sizeof *handle);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle handle)
{
    return cuEventCreate(event, 0);
}
