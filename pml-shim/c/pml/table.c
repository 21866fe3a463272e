/* The entries that move messages, which are the same whichever component Open MPI has selected. */
#include "pml.h"

/* A bare poll sees an arrival sooner than a whole probe does. These few take under a microsecond. */
enum { POLLS_BETWEEN_PROBES = 32 };

/* Holds the communicator, which another thread may free meanwhile. It claims the message if there is a place for it. */
static int mprobe(int source, int tag, ompi_communicator_t *comm, struct ompi_message_t **message,
                  ompi_status_public_t *status)
{
    int found = false, result = OMPI_SUCCESS;
    shim_hold_comm(comm);
    for (;;) {
        result = message ? shim_improbe(source, tag, comm, &found, message, status)
                         : shim_iprobe(source, tag, comm, &found, status);
        if (found || result != OMPI_SUCCESS) break;
        for (int polls = 0; polls < POLLS_BETWEEN_PROBES && rustmx_progress() == 0; polls++) {}
    }
    shim_release_comm(comm);
    return result;
}

static int probe(int source, int tag, ompi_communicator_t *comm, ompi_status_public_t *status)
{
    return mprobe(source, tag, comm, NULL, status);
}

void pml_fill_table(mca_pml_base_module_t *table)
{
    table->pml_send = shim_gpus ? pml_send_anywhere : pml_send;
    table->pml_isend = shim_gpus ? pml_isend_anywhere : pml_isend;
    table->pml_isend_init = pml_isend_init;
    table->pml_recv = shim_gpus ? pml_recv_anywhere : pml_recv;
    table->pml_irecv = shim_gpus ? pml_irecv_anywhere : pml_irecv;
    table->pml_irecv_init = pml_irecv_init;
    table->pml_start = pml_start;
    table->pml_probe = probe;
    table->pml_iprobe = shim_iprobe;
    table->pml_mprobe = mprobe;
    table->pml_improbe = shim_improbe;
    table->pml_mrecv = pml_mrecv;
    table->pml_imrecv = pml_imrecv;
}
