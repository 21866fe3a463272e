/* Blocking and non-blocking sends, in all four modes. A ready send is a standard one. */
#include "pml.h"

#include "ompi/mca/pml/base/pml_base_bsend.h"

/* The engine's id for the peer plus one, or zero unless this is a standard send of plain bytes to a known peer. */
static inline uint32_t short_way_to(ompi_communicator_t *comm, int dest, const ompi_datatype_t *type,
                                    mca_pml_base_send_mode_t mode)
{
    if (OPAL_UNLIKELY(mode != MCA_PML_BASE_SEND_STANDARD || !pml_is_plain(type))) return 0;
    return __atomic_load_n(&shim_peers(comm)[dest], __ATOMIC_RELAXED);
}

static inline int send_and_wait(uint32_t peer, RustmxLabel label, bool synchronous, const RustmxData *data)
{
    request_t request;
    pml_on_stack(&request);
    request.is_send = true;
    rustmx_send(peer, label, synchronous, data, &request.engine);
    return pml_wait(&request);
}

/* Needs nothing of the communicator any more, so another thread may free it. */
int pml_send_bytes_and_wait(uint32_t peer, uint32_t context, uint32_t source, int32_t tag, uint8_t *base, size_t len)
{
    return send_and_wait(peer, (RustmxLabel){context, source, tag}, false, &(RustmxData){base, len, NULL});
}

static void *room_for(size_t len)
{
    void *room = mca_pml_base_bsend_request_alloc_buf(len);
    if (room) return room;
    /* Sends whose answers have come, but have not been read, may be holding it. */
    rustmx_drain();
    return mca_pml_base_bsend_request_alloc_buf(len);
}

/* One that cannot go at once is copied to the attached buffer, and sent by a request that nobody waits for. */
int pml_send_buffered(uint32_t peer, RustmxLabel label, const RustmxData *data, ompi_communicator_t *comm)
{
    if (shim_try_send(peer, label, data)) return OMPI_SUCCESS;
    void *room = data->len > 0 ? room_for(data->len) : NULL;
    if (data->len > 0 && !room) return MPI_ERR_BUFFER;
    full_request_t *request = (full_request_t *)pml_new_request(comm, true, true);
    if (!request) {
        if (room) mca_pml_base_bsend_request_free(room);
        return OMPI_ERR_OUT_OF_RESOURCE;
    }
    if (room) rustmx_pack(data, room);
    request->room = room;
    request->buffer.type = NULL;
    rustmx_send(peer, label, false, &(RustmxData){room, data->len, NULL}, &request->plain.engine);
    ompi_request_t *handle = &request->plain.mpi;
    int result = shim_has_failed(handle) ? MPI_ERR_OTHER : OMPI_SUCCESS;
    ompi_request_free(&handle);
    return result;
}

__attribute__((always_inline)) static inline int send_from(size_t gpu, const void *start, size_t count,
                                                           ompi_datatype_t *type, int dest, int tag,
                                                           mca_pml_base_send_mode_t mode, ompi_communicator_t *comm)
{
    buffer_t buffer;
    pml_describe_on(gpu, &buffer, start, count, type);
    uint32_t peer = shim_peer(comm, dest);
    RustmxLabel label = shim_label(comm, comm->c_my_rank, tag);
    bool synchronous = mode == MCA_PML_BASE_SEND_SYNCHRONOUS;
    int result = OMPI_SUCCESS;
    if (mode == MCA_PML_BASE_SEND_BUFFERED) result = pml_send_buffered(peer, label, &buffer.data, comm);
    else if (synchronous || !shim_try_send(peer, label, &buffer.data)) result = send_and_wait(peer, label, synchronous, &buffer.data);
    pml_release_buffer(&buffer);
    return result;
}

__attribute__((noinline)) static int send_any(const void *start, size_t count, ompi_datatype_t *type, int dest, int tag,
                                              mca_pml_base_send_mode_t mode, ompi_communicator_t *comm)
{
    return send_from(0, start, count, type, dest, tag, mode, comm);
}

int pml_send(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag, mca_pml_base_send_mode_t mode,
             ompi_communicator_t *comm)
{
    uint32_t known = short_way_to(comm, dest, type, mode);
    if (OPAL_UNLIKELY(!known)) return send_any(buffer, count, type, dest, tag, mode, comm);
    return rustmx_send_bytes(known - 1, shim_context(comm), (uint32_t)comm->c_my_rank, tag,
                             shim_first_byte(buffer, type), count * type->super.size);
}

int pml_send_anywhere(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag,
                      mca_pml_base_send_mode_t mode, ompi_communicator_t *comm)
{
    size_t gpu = shim_locate(buffer, count, type);
    if (gpu) return send_from(gpu, buffer, count, type, dest, tag, mode, comm);
    return pml_send(buffer, count, type, dest, tag, mode, comm);
}

__attribute__((always_inline)) static inline int start_from(size_t gpu, const void *start, size_t count,
                                                            ompi_datatype_t *type, int dest, int tag,
                                                            mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                                                            ompi_request_t **handle)
{
    static unsigned sends;
    if (mode == MCA_PML_BASE_SEND_BUFFERED) {
        int result = gpu ? send_from(gpu, start, count, type, dest, tag, mode, comm)
                         : send_any(start, count, type, dest, tag, mode, comm);
        if (result == OMPI_SUCCESS) *handle = &ompi_request_empty;
        return result;
    }
    request_t *request = pml_new_request(comm, true, gpu || !pml_is_plain(type));
    if (!request) return OMPI_ERR_OUT_OF_RESOURCE;
    RustmxData bytes = {shim_first_byte(start, type), count * type->super.size, NULL}, *data = &bytes;
    if (request->full) {
        pml_describe_on(gpu, &((full_request_t *)request)->buffer, start, count, type);
        data = &((full_request_t *)request)->buffer.data;
    }
    uint32_t peer = shim_peer(comm, dest);
    RustmxLabel label = shim_label(comm, comm->c_my_rank, tag);
    bool synchronous = mode == MCA_PML_BASE_SEND_SYNCHRONOUS;
    request->mpi.req_status.MPI_TAG = tag;
    if (shim_breaks_recursion(tag, &sends)) request->mpi.req_complete_cb = shim_await_progress;
    if (synchronous || request->mpi.req_complete_cb || !shim_try_send(peer, label, data))
        rustmx_send(peer, label, synchronous, data, &request->engine);
    else request->mpi.req_complete = REQUEST_COMPLETED;
    return pml_hand_out(request, tag, handle);
}

__attribute__((noinline)) static int start_any(const void *start, size_t count, ompi_datatype_t *type, int dest, int tag,
                                               mca_pml_base_send_mode_t mode, ompi_communicator_t *comm,
                                               ompi_request_t **handle)
{
    return start_from(0, start, count, type, dest, tag, mode, comm, handle);
}

int pml_isend(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag, mca_pml_base_send_mode_t mode,
              ompi_communicator_t *comm, ompi_request_t **request)
{
    /* A non-blocking collective may hang a callback on the request, so it cannot have the one that all share. */
    uint32_t known = OPAL_UNLIKELY(tag <= MCA_COLL_BASE_TAG_NONBLOCKING_BASE) ? 0 : short_way_to(comm, dest, type, mode);
    if (OPAL_UNLIKELY(!known || !rustmx_try_send(known - 1, shim_context(comm), (uint32_t)comm->c_my_rank, tag,
                                                 shim_first_byte(buffer, type), count * type->super.size)))
        return start_any(buffer, count, type, dest, tag, mode, comm, request);
    /* As ob1 does: all that a send's status tells is that it was not cancelled. */
    *request = &ompi_request_empty;
    return OMPI_SUCCESS;
}

int pml_isend_anywhere(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag,
                       mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **request)
{
    size_t gpu = shim_locate(buffer, count, type);
    if (gpu) return start_from(gpu, buffer, count, type, dest, tag, mode, comm, request);
    return pml_isend(buffer, count, type, dest, tag, mode, comm, request);
}
