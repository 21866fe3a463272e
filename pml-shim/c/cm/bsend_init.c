/* MPI_Bsend_init. Restarted, cm's own request resends its first data, or takes its size in bytes for its count.
 * Ours makes a fresh MPI_Ibsend at each start. */
#include "cm.h"

typedef struct {
    ompi_request_t super;
    const void *buffer;
    size_t count;
    ompi_datatype_t *type;
    int dest;
    int tag;
} bsend_t;

static OBJ_CLASS_INSTANCE(bsend_t, ompi_request_t, NULL, NULL);

static int start(size_t count, ompi_request_t **requests)
{
    int first_error = OMPI_SUCCESS;
    for (size_t i = 0; i < count; i++) {
        bsend_t *bsend = (bsend_t *)requests[i];
        ompi_request_t *send;
        int result = mca_pml.pml_isend(bsend->buffer, bsend->count, bsend->type, bsend->dest, bsend->tag,
                                       MCA_PML_BASE_SEND_BUFFERED, bsend->super.req_mpi_object.comm, &send);
        if (result == OMPI_SUCCESS) {
            result = send->req_status.MPI_ERROR;
            ompi_request_free(&send);
        }
        if (first_error == OMPI_SUCCESS) first_error = result;
        /* MPI_Startall drops what we return, so the wait must report it too. */
        bsend->super.req_status.MPI_ERROR = result < 0 ? MPI_ERR_INTERN : result;
        bsend->super.req_state = OMPI_REQUEST_ACTIVE;
        bsend->super.req_complete = REQUEST_PENDING;
        ompi_request_complete(&bsend->super, true);
    }
    return first_error;
}

static int release(ompi_request_t **request)
{
    bsend_t *bsend = (bsend_t *)*request;
    OMPI_DATATYPE_RELEASE(bsend->type);
    OBJ_RELEASE(bsend->super.req_mpi_object.comm);
    OMPI_REQUEST_FINI(&bsend->super);
    OBJ_RELEASE(bsend);
    *request = MPI_REQUEST_NULL;
    return OMPI_SUCCESS;
}

int cm_bsend_init(const void *buffer, size_t count, ompi_datatype_t *type, int dest, int tag, ompi_communicator_t *comm,
                  ompi_request_t **request)
{
    bsend_t *bsend = OBJ_NEW(bsend_t);
    if (!bsend) return OMPI_ERR_OUT_OF_RESOURCE;
    OMPI_REQUEST_INIT(&bsend->super, true);
    OMPI_DATATYPE_RETAIN(type);
    OBJ_RETAIN(comm);
    bsend->super.req_type = OMPI_REQUEST_PML;
    bsend->super.req_status = (ompi_status_public_t){.MPI_SOURCE = comm->c_my_rank, .MPI_TAG = tag};
    bsend->super.req_start = start;
    bsend->super.req_free = release;
    bsend->super.req_mpi_object.comm = comm;
    bsend->buffer = buffer;
    bsend->count = count;
    bsend->type = type;
    bsend->dest = dest;
    bsend->tag = tag;
    *request = &bsend->super;
    return OMPI_SUCCESS;
}
