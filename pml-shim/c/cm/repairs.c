/* Wraps the entries of cm's table whose faults an MTL cannot reach from below. */
#include "cm.h"

static mca_pml_base_module_t cm;

/* cm's blocking calls hold neither their communicator nor their datatype, which another thread may free. */
static inline void hold(ompi_communicator_t *comm, ompi_datatype_t *type)
{
    shim_hold_comm(comm);
    if (type) OMPI_DATATYPE_RETAIN(type);
}

static inline int release(ompi_communicator_t *comm, ompi_datatype_t *type, int result)
{
    if (type) OMPI_DATATYPE_RELEASE(type);
    shim_release_comm(comm);
    return result;
}

#define HOLDING(comm, type, call) (shim_threaded ? (hold(comm, type), release(comm, type, call)) : call)

/* A buffered send, blocking if there is no `request`. */
static int send_buffered(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag,
                         ompi_communicator_t *comm, ompi_request_t **request)
{
    /* cm refuses the send if the room is still held by one whose answer has come, but has not been read. */
    if (cm_buffered_sends > 0) rustmx_drain();
    uint8_t *packed = NULL;
    size_t gpu = shim_locate(buffer, count, type);
    /* cm would pack it with the convertor, which is faulty in 5.0, and takes a call for each block on a GPU. */
    if (gpu || (OMPI_AT_LEAST(5, 0, 0) && !shim_is_contiguous(type, count))) {
        layout_t layout;
        RustmxData data = shim_data(buffer, count, type, gpu, &layout);
        if (!(packed = malloc(data.len))) return OMPI_ERR_OUT_OF_RESOURCE;
        rustmx_pack(&data, packed);
        count = data.len;
        buffer = packed;
        type = MPI_PACKED;
    }
    int result = request ? cm.pml_isend(buffer, count, type, dest, tag, MCA_PML_BASE_SEND_BUFFERED, comm, request)
                         : cm.pml_send(buffer, count, type, dest, tag, MCA_PML_BASE_SEND_BUFFERED, comm);
    free(packed);
    return result;
}

static int send_now(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag,
                    mca_pml_base_send_mode_t mode, ompi_communicator_t *comm)
{
    if (mode == MCA_PML_BASE_SEND_BUFFERED) return send_buffered(buffer, count, type, dest, tag, comm, NULL);
    return HOLDING(comm, type, cm.pml_send(buffer, count, type, dest, tag, mode, comm));
}

static int start_send(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag,
                      mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **request)
{
    if (mode == MCA_PML_BASE_SEND_BUFFERED) return send_buffered(buffer, count, type, dest, tag, comm, request);
    return cm.pml_isend(buffer, count, type, dest, tag, mode, comm, request);
}

static int init_send(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag,
                     mca_pml_base_send_mode_t mode, ompi_communicator_t *comm, ompi_request_t **request)
{
    if (mode == MCA_PML_BASE_SEND_BUFFERED) return cm_bsend_init(buffer, count, type, dest, tag, comm, request);
    int result = cm.pml_isend_init(buffer, count, type, dest, tag, mode, comm, request);
    /* It may never be started. */
    if (result == OMPI_SUCCESS) cm_plug_type_leak(*request);
    return result;
}

static int receive_now(void *buffer, size_t count, ompi_datatype_t *type, int source, int tag,
                       ompi_communicator_t *comm, ompi_status_public_t *status)
{
    return HOLDING(comm, type, cm.pml_recv(buffer, count, type, source, tag, comm, status));
}

static int probe(int source, int tag, ompi_communicator_t *comm, ompi_status_public_t *status)
{
    return HOLDING(comm, NULL, cm.pml_probe(source, tag, comm, status));
}

static int mprobe(int source, int tag, ompi_communicator_t *comm, struct ompi_message_t **message,
                  ompi_status_public_t *status)
{
    return HOLDING(comm, NULL, cm.pml_mprobe(source, tag, comm, message, status));
}

void cm_repair_table(void)
{
    cm = mca_pml;
    mca_pml.pml_send = send_now;
    mca_pml.pml_isend = start_send;
    mca_pml.pml_isend_init = init_send;
    mca_pml.pml_recv = receive_now;
    mca_pml.pml_probe = probe;
    mca_pml.pml_mprobe = mprobe;
}
