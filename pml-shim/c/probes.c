/* Probes, and the handles of matched ones. They need no request, so both tables share them. */
#include "shim.h"

#include "ompi/message/message.h"

static int probe(RustmxLabel label, uint64_t *claimed, int *found, RustmxStatus *seen, ompi_status_public_t *status)
{
    RustmxProbed result = rustmx_probe(label, seen, claimed);
    *found = result == RUSTMX_PROBED_FOUND;
    /* The engine has made its own progress, but the bindings leave everybody else's to us too. */
    if (result == RUSTMX_PROBED_NOTHING) opal_progress();
    if (*found && status != MPI_STATUS_IGNORE) {
        shim_note_message(status, *seen);
        status->_cancelled = false;
    }
    return result == RUSTMX_PROBED_SOURCE_FAILED ? MPI_ERR_OTHER : OMPI_SUCCESS;
}

int shim_iprobe(int source, int tag, ompi_communicator_t *comm, int *found, ompi_status_public_t *status)
{
    RustmxStatus seen;
    return probe(shim_label(comm, source, tag), NULL, found, &seen, status);
}

int shim_improbe(int source, int tag, ompi_communicator_t *comm, int *found, ompi_message_t **message,
                 ompi_status_public_t *status)
{
    RustmxStatus seen;
    uint64_t claimed;
    int result = probe(shim_label(comm, source, tag), &claimed, found, &seen, status);
    *message = *found ? ompi_message_alloc() : MPI_MESSAGE_NULL;
    if (!*message) return OMPI_ERR_OUT_OF_RESOURCE;
    if (*found) {
        /* The receive needs the communicator, though the user may have freed it by then. */
        shim_hold_comm(comm);
        (*message)->comm = comm;
        (*message)->req_ptr = (void *)(uintptr_t)claimed;
        (*message)->peer = (int)seen.source;
        (*message)->count = seen.len;
    }
    return result;
}

/* Ends a handle, and returns the engine's name for its message. The caller takes over its hold on the communicator. */
uint64_t shim_redeem(ompi_message_t **message)
{
    uint64_t claimed = (uintptr_t)(*message)->req_ptr;
    ompi_message_return(*message);
    *message = MPI_MESSAGE_NULL;
    return claimed;
}
