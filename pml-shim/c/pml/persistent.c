/* Persistent requests. The peer, the envelope, the datatype's plan and the registration are made ready once. */
#include "pml.h"

static full_request_t *new_persistent(const void *start, size_t count, ompi_datatype_t *type, bool is_send,
                                      ompi_communicator_t *comm)
{
    full_request_t *request = (full_request_t *)pml_new_request(comm, is_send, true);
    if (!request) return NULL;
    OMPI_REQUEST_INIT(&request->plain.mpi, true);
    pml_describe(&request->buffer, start, count, type);
    return request;
}

int pml_isend_init(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag,
                   mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **handle)
{
    full_request_t *request = new_persistent(buffer, count, type, true, comm);
    if (!request) return OMPI_ERR_OUT_OF_RESOURCE;
    request->label = shim_label(comm, comm->c_my_rank, tag);
    request->peer = shim_peer(comm, dest);
    request->mode = mode;
    request->plain.mpi.req_status.MPI_TAG = tag;
    if (mode != MCA_PML_BASE_SEND_BUFFERED) rustmx_prepare(&request->peer, &request->buffer.data);
    *handle = &request->plain.mpi;
    return OMPI_SUCCESS;
}

int pml_irecv_init(void *buffer, size_t count, ompi_datatype_t *type, int source, int tag, ompi_communicator_t *comm,
                   ompi_request_t **handle)
{
    full_request_t *request = new_persistent(buffer, count, type, false, comm);
    if (!request) return OMPI_ERR_OUT_OF_RESOURCE;
    request->label = shim_label(comm, source, tag);
    if (source != MPI_ANY_SOURCE) request->peer = shim_peer(comm, source);
    rustmx_prepare(source == MPI_ANY_SOURCE ? NULL : &request->peer, &request->buffer.data);
    *handle = &request->plain.mpi;
    return OMPI_SUCCESS;
}

static void rewind_layout(buffer_t *buffer)
{
    layout_t *layout = &buffer->layout;
    layout->origin = (uintptr_t)buffer->data.base;
    layout->entry = layout->block = layout->offset = layout->depth = 0;
}

static inline int start_send(full_request_t *request)
{
    ompi_request_t *mpi = &request->plain.mpi;
    const RustmxData *data = &request->buffer.data;
    if (OPAL_UNLIKELY(request->mode == MCA_PML_BASE_SEND_BUFFERED)) {
        int result = pml_send_buffered(request->peer, request->label, data, mpi->req_mpi_object.comm);
        /* MPI_Startall drops what we return, so the wait must report it too. */
        mpi->req_status.MPI_ERROR = result < 0 ? MPI_ERR_INTERN : result;
        ompi_request_complete(mpi, true);
        return result;
    }
    bool synchronous = request->mode == MCA_PML_BASE_SEND_SYNCHRONOUS;
    if (synchronous || mpi->req_complete_cb || !shim_try_send(request->peer, request->label, data))
        rustmx_send(request->peer, request->label, synchronous, data, &request->plain.engine);
    else mpi->req_complete = REQUEST_COMPLETED;
    return OMPI_SUCCESS;
}

int pml_start(size_t count, ompi_request_t **requests)
{
    int first_error = OMPI_SUCCESS;
    for (size_t i = 0; i < count; i++) {
        full_request_t *request = (full_request_t *)requests[i];
        ompi_request_t *mpi = &request->plain.mpi;
        const RustmxData *data = &request->buffer.data;
        request->plain.kept = false;
        mpi->req_state = OMPI_REQUEST_ACTIVE;
        mpi->req_complete = REQUEST_PENDING;
        shim_note_ending(&mpi->req_status, RUSTMX_ENDING_SENT);
        if (data->layout) rewind_layout(&request->buffer);
        if (request->plain.is_send) {
            int result = start_send(request);
            if (OPAL_UNLIKELY(result != OMPI_SUCCESS) && first_error == OMPI_SUCCESS) first_error = result;
        } else if (data->layout) {
            rustmx_receive(request->label, data, &request->plain.engine);
        } else {
            RustmxLabel label = request->label;
            rustmx_receive_bytes(label.context, label.source, label.tag, data->base, data->len, &request->plain.engine);
        }
    }
    return first_error;
}
