/* Our own table of PML functions, which serves every call without cm's requests or Open MPI's convertor.
 *
 * A blocking call's request lies on its stack, and the others come from two pools. Those of the plain pool carry only
 * contiguous host memory, and are kept ready to be non-blocking receives, the commonest kind.
 *
 * The four busiest entries take every buffer to be the host's. Where there may be GPUs, the table has their twins
 * instead, whose names end in `_anywhere`: each asks where the buffer is, and hands the host's straight on. */
#pragma once

#include "../collectives.h"
#include "opal/class/opal_free_list.h"

/* In `req_complete` once the user has freed a pending request, so that one swap both ends it and tells who recycles it. */
#define REQUEST_ABANDONED ((void *)2)

typedef struct request {
    ompi_request_t mpi;
    RustmxRequest engine;
    bool is_send;
    /* Its callback has kept it from looking complete, though its operation is over. */
    bool kept;
    /* It is a `full_request_t`. */
    bool full;
    struct request *next_spare;
} request_t;

/* What an operation moves. */
typedef struct {
    RustmxData data;
    /* Held for the layout's sake, or null. */
    ompi_datatype_t *type;
    layout_t layout;
} buffer_t;

typedef struct {
    request_t plain;
    /* What each start of a persistent request needs. */
    RustmxLabel label;
    uint32_t peer;
    mca_pml_base_send_mode_t mode;
    /* Room in the attached buffer, to be given back. */
    void *room;
    buffer_t buffer;
} full_request_t;

#pragma GCC visibility push(hidden)

/* requests.c */
/* Plain requests that were freed without threads, and so need no atomic list. */
extern request_t *pml_spare;
request_t *pml_new_request(ompi_communicator_t *comm, bool is_send, bool full);
bool pml_end_at_once(RustmxRequest *request, RustmxStatus status);
bool pml_end(RustmxRequest *request, RustmxEnding ending, RustmxStatus status, bool in_progress);
int pml_free_plain(ompi_request_t **handle);
int pml_hand_out(request_t *request, int tag, ompi_request_t **handle);

/* waits.c */
/* Polls until the next that goes through Open MPI's progress, which serves every other component too. */
extern int pml_own_polls;
void pml_poll_all(void);
bool pml_poll_briefly(ompi_request_t *request);
void pml_take_waits(void);
void pml_restore_waits(void);

/* sends.c */
int pml_send(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag, mca_pml_base_send_mode_t mode,
             ompi_communicator_t *comm);
int pml_isend(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag, mca_pml_base_send_mode_t mode,
              ompi_communicator_t *comm, ompi_request_t **request);
__typeof__(pml_send) pml_send_anywhere;
__typeof__(pml_isend) pml_isend_anywhere;
int pml_send_buffered(uint32_t peer, RustmxLabel label, const RustmxData *data, ompi_communicator_t *comm);

/* receives.c */
int pml_recv(void *buffer, size_t count, ompi_datatype_t *type, int source, int tag, ompi_communicator_t *comm,
             ompi_status_public_t *status);
int pml_irecv(void *buffer, size_t count, ompi_datatype_t *type, int source, int tag, ompi_communicator_t *comm,
              ompi_request_t **request);
__typeof__(pml_recv) pml_recv_anywhere;
__typeof__(pml_irecv) pml_irecv_anywhere;
int pml_mrecv(void *buffer, size_t count, ompi_datatype_t *type, struct ompi_message_t **message,
              ompi_status_public_t *status);
int pml_imrecv(void *buffer, size_t count, ompi_datatype_t *type, struct ompi_message_t **message,
               ompi_request_t **request);

/* persistent.c */
int pml_isend_init(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag,
                   mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **request);
int pml_irecv_init(void *buffer, size_t count, ompi_datatype_t *type, int source, int tag, ompi_communicator_t *comm,
                   ompi_request_t **request);
int pml_start(size_t count, ompi_request_t **requests);

#pragma GCC visibility pop

/* Whether its buffers are plain bytes, if they are the host's. */
static inline bool pml_is_plain(const ompi_datatype_t *type)
{
    return OPAL_LIKELY(type->super.flags & OPAL_DATATYPE_FLAG_NO_GAPS);
}

/* `gpu` is what `shim_locate` has said. `pml_release_buffer` must follow. */
static inline void pml_describe_on(size_t gpu, buffer_t *buffer, const void *start, size_t count, ompi_datatype_t *type)
{
    buffer->data = shim_data(start, count, type, gpu, &buffer->layout);
    buffer->type = buffer->data.layout ? type : NULL;
    if (buffer->type) OMPI_DATATYPE_RETAIN(type);
}

static inline void pml_describe(buffer_t *buffer, const void *start, size_t count, ompi_datatype_t *type)
{
    pml_describe_on(shim_locate(start, count, type), buffer, start, count, type);
}

static inline void pml_release_buffer(buffer_t *buffer)
{
    if (buffer->type) OMPI_DATATYPE_RELEASE(buffer->type);
}

/* Readies a request on a blocking call's stack. */
static inline void pml_on_stack(request_t *request)
{
    request->mpi.req_complete = REQUEST_PENDING;
    request->mpi.req_complete_cb = NULL;
    request->engine.at_once = pml_end_at_once;
    request->engine.end = pml_end;
    request->is_send = false;
}

/* One poll of a rank that has no threads. */
static inline void pml_poll(void)
{
    if (OPAL_LIKELY(--pml_own_polls > 0)) rustmx_progress();
    else pml_poll_all();
}

/* Waits for a request of ours, and returns its error. */
static inline int pml_wait(request_t *request)
{
    if (OPAL_UNLIKELY(opal_using_threads())) {
        if (!pml_poll_briefly(&request->mpi)) ompi_request_wait_completion(&request->mpi);
    } else {
        while (!REQUEST_COMPLETE(&request->mpi)) pml_poll();
    }
    return request->mpi.req_status.MPI_ERROR;
}

/* Frees a plain request that has completed, if that takes no more than putting it aside for the next call. */
static inline bool pml_put_aside(request_t *request)
{
    if (OPAL_UNLIKELY(request->mpi.req_f_to_c_index != MPI_UNDEFINED)) return false;
    if (request->mpi.req_mpi_object.comm != MPI_COMM_WORLD) {
        opal_object_t *comm = (opal_object_t *)request->mpi.req_mpi_object.comm;
        if (OPAL_UNLIKELY(comm->obj_reference_count == 1)) return false;
        comm->obj_reference_count = comm->obj_reference_count - 1;
    }
    request->is_send = false;
    request->mpi.req_state = OMPI_REQUEST_INVALID;
    request->next_spare = pml_spare;
    pml_spare = request;
    return true;
}
