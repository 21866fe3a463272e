/* Sends, receives, probes and cancels. None returns an error for trouble with a message, since cm would leak the
 * request: trouble comes in the status. */
#include "shim.h"

#include "ompi/message/message.h"

/* The bytes of a message, or the origin of its layout and the convertor that knows the rest. */
typedef struct {
    uint8_t *base;
    size_t len;
    opal_convertor_t *convertor;
} data_t;

static inline data_t data_of(opal_convertor_t *convertor)
{
    const opal_datatype_t *type = convertor->pDesc;
    data_t data = {convertor->pBaseBuf, convertor->local_size, NULL};
    bool contiguous = (type->flags & OPAL_DATATYPE_FLAG_NO_GAPS) || data.len == 0 ||
                      ((type->flags & OPAL_DATATYPE_FLAG_CONTIGUOUS) && convertor->count == 1);
    if (OPAL_UNLIKELY(!contiguous || shim_on_device(convertor))) data.convertor = convertor;
    else data.base = (uint8_t *)((uintptr_t)data.base + type->true_lb);
    return data;
}

/* For a contiguous Send or Isend, cm 4.1 fills in only part of the convertor, and none of the type's flags. */
static inline data_t data_to_send(opal_convertor_t *convertor)
{
#if OMPI_MAJOR_VERSION == 4
    if (OPAL_LIKELY(!(convertor->flags & CONVERTOR_SEND))) {
        /* Up to 4.1.5 the pointer already includes the type's offset. */
        ptrdiff_t offset = convertor->pDesc->true_lb;
        uintptr_t first = (uintptr_t)convertor->pBaseBuf + (OMPI_RELEASE_VERSION <= 5 ? 0 : offset);
        if (!OPAL_CUDA_SUPPORT) return (data_t){(uint8_t *)first, convertor->local_size, NULL};
        /* Only a whole convertor knows device memory. */
        opal_convertor_prepare_for_send(convertor, convertor->pDesc, convertor->count, (void *)(first - offset));
    }
#endif
    return data_of(convertor);
}

static inline uint32_t peer_of(ompi_communicator_t *comm, int rank)
{
    uint32_t known = __atomic_load_n(&shim_peers(comm)[rank], __ATOMIC_RELAXED);
    return OPAL_LIKELY(known) ? known - 1 : shim_meet(comm, rank);
}

static inline RustmxLabel label_of(const ompi_communicator_t *comm, int source, int tag)
{
    return (RustmxLabel){shim_context(comm), (uint32_t)source, tag};
}

static inline bool sent_at_once(ompi_communicator_t *comm, int dest, int tag, opal_convertor_t *convertor,
                                mca_pml_base_send_mode_t mode)
{
    uint32_t peer = peer_of(comm, dest);
    data_t data = data_to_send(convertor);
    return mode != MCA_PML_BASE_SEND_SYNCHRONOUS && !data.convertor &&
           rustmx_try_send(peer, shim_context(comm), (uint32_t)comm->c_my_rank, tag, data.base, data.len);
}

static inline request_t *prepare(mca_mtl_request_t *mtl_request, bool is_send, const opal_convertor_t *convertor)
{
    request_t *request = (request_t *)mtl_request;
    request->guarded = false;
    request->is_send = is_send;
    if (shim_threaded) shim_guard(request, convertor);
    return request;
}

__attribute__((noinline)) static void start_send(ompi_communicator_t *comm, int dest, int tag,
                                                 opal_convertor_t *convertor, mca_pml_base_send_mode_t mode,
                                                 mca_mtl_request_t *mtl_request)
{
    ((request_t *)mtl_request)->buffered = mode == MCA_PML_BASE_SEND_BUFFERED;
    request_t *request = prepare(mtl_request, true, convertor);
    data_t data = data_to_send(convertor);
    rustmx_send(peer_of(comm, dest), label_of(comm, comm->c_my_rank, tag), mode == MCA_PML_BASE_SEND_SYNCHRONOUS,
                data.base, data.len, data.convertor, &request->engine);
}

__attribute__((noinline)) static int send_and_wait(ompi_communicator_t *comm, int dest, int tag,
                                                   opal_convertor_t *convertor, mca_pml_base_send_mode_t mode)
{
    ompi_request_t waiter;
    waiter.req_complete = REQUEST_PENDING;
    waiter.req_complete_cb = NULL;
    request_t request = {.super = {&waiter, shim_wake}};
    start_send(comm, dest, tag, convertor, mode, &request.super);
    ompi_request_wait_completion(&waiter);
    return waiter.req_status.MPI_ERROR;
}

int shim_send(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int dest, int tag, opal_convertor_t *convertor,
              mca_pml_base_send_mode_t mode)
{
    if (OPAL_LIKELY(sent_at_once(comm, dest, tag, convertor, mode))) return OMPI_SUCCESS;
    return send_and_wait(comm, dest, tag, convertor, mode);
}

int shim_isend(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int dest, int tag, opal_convertor_t *convertor,
               mca_pml_base_send_mode_t mode, bool blocking, mca_mtl_request_t *mtl_request)
{
    /* cm leaves the last use's error in a recycled request. */
    mtl_request->ompi_req->req_status.MPI_ERROR = MPI_SUCCESS;
    if (OPAL_LIKELY(sent_at_once(comm, dest, tag, convertor, mode))) mtl_request->completion_callback(mtl_request);
    else start_send(comm, dest, tag, convertor, mode, mtl_request);
    return OMPI_SUCCESS;
}

static inline int start_receive(ompi_communicator_t *comm, int source, int tag, opal_convertor_t *convertor,
                                request_t *request)
{
    data_t data = data_of(convertor);
    return rustmx_receive(label_of(comm, source, tag), data.base, data.len, data.convertor, &request->engine);
}

__attribute__((noinline)) static int start_guarded_receive(ompi_communicator_t *comm, int source, int tag,
                                                           opal_convertor_t *convertor, mca_mtl_request_t *mtl_request)
{
    return start_receive(comm, source, tag, convertor, prepare(mtl_request, false, convertor));
}

/* Both ways end in a jump, so that a job without threads saves no registers here. */
int shim_irecv(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int source, int tag, opal_convertor_t *convertor,
               mca_mtl_request_t *mtl_request)
{
    if (OPAL_UNLIKELY(shim_threaded)) return start_guarded_receive(comm, source, tag, convertor, mtl_request);
    return start_receive(comm, source, tag, convertor, prepare(mtl_request, false, convertor));
}

static int probe(RustmxLabel label, uint64_t *claimed, int *found, RustmxStatus *seen, ompi_status_public_t *status)
{
    RustmxProbed result = rustmx_probe(label, seen, claimed);
    /* MPI_Iprobe and MPI_Improbe leave progress to us. */
    if (result == RUSTMX_PROBED_NOTHING) {
        opal_progress();
        result = rustmx_probe(label, seen, claimed);
    }
    *found = result == RUSTMX_PROBED_FOUND;
    if (*found && status != MPI_STATUS_IGNORE) {
        status->MPI_SOURCE = (int)seen->source;
        status->MPI_TAG = seen->tag;
        status->_ucount = seen->len;
        status->_cancelled = false;
    }
    return result == RUSTMX_PROBED_SOURCE_FAILED ? MPI_ERR_OTHER : OMPI_SUCCESS;
}

int shim_iprobe(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int source, int tag, int *found,
                ompi_status_public_t *status)
{
    RustmxStatus seen;
    return probe(label_of(comm, source, tag), NULL, found, &seen, status);
}

int shim_improbe(mca_mtl_base_module_t *mtl, ompi_communicator_t *comm, int source, int tag, int *found,
                 ompi_message_t **message, ompi_status_public_t *status)
{
    /* Before the claim, so that running out of memory loses no message. */
    ompi_message_t *handle = ompi_message_alloc();
    if (!handle) return OMPI_ERR_OUT_OF_RESOURCE;
    RustmxStatus seen;
    uint64_t claimed;
    int result = probe(label_of(comm, source, tag), &claimed, found, &seen, status);
    *message = *found ? handle : MPI_MESSAGE_NULL;
    if (!*found) {
        ompi_message_return(handle);
        return result;
    }
    /* cm reads the communicator at MPI_Mrecv, though the user may have freed it by then. */
    OBJ_RETAIN(comm);
    handle->comm = comm;
    handle->req_ptr = (void *)(uintptr_t)claimed;
    handle->peer = (int)seen.source;
    handle->count = seen.len;
    return result;
}

int shim_imrecv(mca_mtl_base_module_t *mtl, opal_convertor_t *convertor, ompi_message_t **message,
                mca_mtl_request_t *mtl_request)
{
    uint64_t claimed = (uintptr_t)(*message)->req_ptr;
    ompi_communicator_t *comm = (*message)->comm;
    ompi_message_return(*message);
    *message = MPI_MESSAGE_NULL;
    OBJ_RELEASE(comm); /* The request holds it now. */
    request_t *request = prepare(mtl_request, false, convertor);
    data_t data = data_of(convertor);
    rustmx_receive_claimed(claimed, data.base, data.len, data.convertor, &request->engine);
    return OMPI_SUCCESS;
}

int shim_cancel(mca_mtl_base_module_t *mtl, mca_mtl_request_t *mtl_request, int flag)
{
    /* cm also passes requests that never started or were sent at once, whose part of ours holds rubbish. */
    request_t *request = (request_t *)mtl_request;
    ompi_request_t *mpi_request = mtl_request->ompi_req;
    if (mpi_request->req_state == OMPI_REQUEST_ACTIVE && !REQUEST_COMPLETE(mpi_request))
        rustmx_cancel(&request->engine, request->is_send);
    return OMPI_SUCCESS;
}
