/* Blocking and non-blocking receives, of a pattern or of a message that a probe has matched. */
#include "pml.h"

#include "ompi/message/message.h"

static inline int wait_for_message(request_t *request, ompi_status_public_t *status)
{
    int error = pml_wait(request);
    /* MPI leaves the error field alone in a call that has one status. */
    if (status != MPI_STATUS_IGNORE) OMPI_COPY_STATUS(status, request->mpi.req_status, false);
    return error;
}

/* Holds the communicator and the datatype, which another thread may free meanwhile. */
__attribute__((always_inline)) static inline int receive_on(size_t gpu, void *start, size_t count, ompi_datatype_t *type,
                                                            int source, int tag, ompi_communicator_t *comm,
                                                            ompi_status_public_t *status)
{
    request_t request;
    buffer_t buffer;
    pml_on_stack(&request);
    pml_describe_on(gpu, &buffer, start, count, type);
    shim_hold_comm(comm);
    rustmx_receive(shim_label(comm, source, tag), &buffer.data, &request.engine);
    int result = wait_for_message(&request, status);
    shim_release_comm(comm);
    pml_release_buffer(&buffer);
    return result;
}

__attribute__((noinline)) static int receive_any(void *start, size_t count, ompi_datatype_t *type, int source, int tag,
                                                 ompi_communicator_t *comm, ompi_status_public_t *status)
{
    return receive_on(0, start, count, type, source, tag, comm, status);
}

int pml_recv(void *buffer, size_t count, ompi_datatype_t *type, int source, int tag, ompi_communicator_t *comm,
             ompi_status_public_t *status)
{
    if (!pml_is_plain(type) || (shim_threaded && comm != MPI_COMM_WORLD))
        return receive_any(buffer, count, type, source, tag, comm, status);
    request_t request;
    pml_on_stack(&request);
    rustmx_receive_bytes(shim_context(comm), (uint32_t)source, tag, shim_first_byte(buffer, type),
                         count * type->super.size, &request.engine);
    return wait_for_message(&request, status);
}

int pml_recv_anywhere(void *buffer, size_t count, ompi_datatype_t *type, int source, int tag, ompi_communicator_t *comm,
                      ompi_status_public_t *status)
{
    size_t gpu = shim_locate(buffer, count, type);
    if (gpu) return receive_on(gpu, buffer, count, type, source, tag, comm, status);
    return pml_recv(buffer, count, type, source, tag, comm, status);
}

int pml_mrecv(void *start, size_t count, ompi_datatype_t *type, ompi_message_t **message, ompi_status_public_t *status)
{
    ompi_communicator_t *comm = (*message)->comm;
    request_t request;
    buffer_t buffer;
    pml_on_stack(&request);
    pml_describe(&buffer, start, count, type);
    rustmx_receive_claimed(shim_redeem(message), &buffer.data, &request.engine);
    int result = wait_for_message(&request, status);
    shim_release_comm(comm);
    pml_release_buffer(&buffer);
    return result;
}

static inline request_t *new_receive(size_t gpu, void *start, size_t count, ompi_datatype_t *type,
                                     ompi_communicator_t *comm, RustmxData *data)
{
    request_t *request = pml_new_request(comm, false, gpu || !pml_is_plain(type));
    *data = (RustmxData){shim_first_byte(start, type), count * type->super.size, NULL};
    if (request && request->full) {
        pml_describe_on(gpu, &((full_request_t *)request)->buffer, start, count, type);
        *data = ((full_request_t *)request)->buffer.data;
    }
    return request;
}

int pml_imrecv(void *start, size_t count, ompi_datatype_t *type, ompi_message_t **message, ompi_request_t **handle)
{
    RustmxData data;
    request_t *request = new_receive(shim_locate(start, count, type), start, count, type, (*message)->comm, &data);
    if (!request) return OMPI_ERR_OUT_OF_RESOURCE;
    /* The request holds it now. */
    shim_release_comm((*message)->comm);
    rustmx_receive_claimed(shim_redeem(message), &data, &request->engine);
    *handle = &request->mpi;
    return OMPI_SUCCESS;
}

__attribute__((always_inline)) static inline int start_on(size_t gpu, void *start, size_t count, ompi_datatype_t *type,
                                                          int source, int tag, ompi_communicator_t *comm,
                                                          ompi_request_t **handle)
{
    static unsigned receives;
    RustmxData data;
    request_t *request = new_receive(gpu, start, count, type, comm, &data);
    if (!request) return OMPI_ERR_OUT_OF_RESOURCE;
    if (shim_breaks_recursion(tag, &receives)) request->mpi.req_complete_cb = shim_await_progress;
    rustmx_receive(shim_label(comm, source, tag), &data, &request->engine);
    return pml_hand_out(request, tag, handle);
}

__attribute__((noinline)) static int start_any(void *start, size_t count, ompi_datatype_t *type, int source, int tag,
                                               ompi_communicator_t *comm, ompi_request_t **handle)
{
    return start_on(0, start, count, type, source, tag, comm, handle);
}

/* Both ways end in a jump, so that few registers are saved. */
int pml_irecv(void *buffer, size_t count, ompi_datatype_t *type, int source, int tag, ompi_communicator_t *comm,
              ompi_request_t **handle)
{
    if (OPAL_UNLIKELY(opal_using_threads() || !pml_is_plain(type) || shim_is_collective(tag) || !pml_spare))
        return start_any(buffer, count, type, source, tag, comm, handle);
    request_t *request = pml_spare;
    pml_spare = request->next_spare;
    shim_hold_comm(comm);
    request->mpi.req_mpi_object.comm = comm;
    request->mpi.req_state = OMPI_REQUEST_ACTIVE;
    request->mpi.req_complete = REQUEST_PENDING;
    request->mpi.req_complete_cb = NULL;
    /* A failed MPI_Waitall reads it early. */
    request->mpi.req_status.MPI_ERROR = MPI_SUCCESS;
    *handle = &request->mpi;
    return rustmx_receive_bytes(shim_context(comm), (uint32_t)source, tag, shim_first_byte(buffer, type),
                                count * type->super.size, &request->engine);
}

int pml_irecv_anywhere(void *buffer, size_t count, ompi_datatype_t *type, int source, int tag, ompi_communicator_t *comm,
                       ompi_request_t **handle)
{
    size_t gpu = shim_locate(buffer, count, type);
    if (gpu) return start_on(gpu, buffer, count, type, source, tag, comm, handle);
    return pml_irecv(buffer, count, type, source, tag, comm, handle);
}
