/* What users call a communicator and the owner of a negative tag, for the report of a hang. */
#include "shim.h"

#include "ompi/mca/coll/base/coll_tags.h"
#include "ompi/runtime/mpiruntime.h"

void shim_communicator_name(void *handle, char *out, size_t room)
{
    const char *name = ((ompi_communicator_t *)handle)->c_name;
    snprintf(out, room, "%.*s", MPI_MAX_OBJECT_NAME - 1, name ? name : "");
}

const char *shim_collective(int32_t tag)
{
    switch (tag) {
    case MCA_COLL_BASE_TAG_ALLGATHER: return "MPI_Allgather";
    case MCA_COLL_BASE_TAG_ALLGATHERV: return "MPI_Allgatherv";
    case MCA_COLL_BASE_TAG_ALLREDUCE: return "MPI_Allreduce";
    case MCA_COLL_BASE_TAG_ALLTOALL: return "MPI_Alltoall";
    case MCA_COLL_BASE_TAG_ALLTOALLV: return "MPI_Alltoallv";
    case MCA_COLL_BASE_TAG_ALLTOALLW: return "MPI_Alltoallw";
    case MCA_COLL_BASE_TAG_BARRIER: return "MPI_Barrier";
    case MCA_COLL_BASE_TAG_BCAST: return "MPI_Bcast";
    case MCA_COLL_BASE_TAG_EXSCAN: return "MPI_Exscan";
    case MCA_COLL_BASE_TAG_GATHER: return "MPI_Gather";
    case MCA_COLL_BASE_TAG_GATHERV: return "MPI_Gatherv";
    case MCA_COLL_BASE_TAG_REDUCE: return "MPI_Reduce";
    case MCA_COLL_BASE_TAG_REDUCE_SCATTER: return "MPI_Reduce_scatter";
    case MCA_COLL_BASE_TAG_REDUCE_SCATTER_BLOCK: return "MPI_Reduce_scatter_block";
    case MCA_COLL_BASE_TAG_SCAN: return "MPI_Scan";
    case MCA_COLL_BASE_TAG_SCATTER: return "MPI_Scatter";
    case MCA_COLL_BASE_TAG_SCATTERV: return "MPI_Scatterv";
    case OMPI_COMM_ALLGATHER_TAG:
    case OMPI_COMM_BARRIER_TAG:
    case OMPI_COMM_ALLREDUCE_TAG: return "the making of a communicator";
    }
    /* Each of these takes the communicator's next tag, so the tag does not say which it is. */
    if (tag <= MCA_COLL_BASE_TAG_NONBLOCKING_BASE && tag >= MCA_COLL_BASE_TAG_NONBLOCKING_END)
        return "a non-blocking collective or the making of a communicator";
    if (tag <= MCA_COLL_BASE_TAG_NEIGHBOR_BASE && tag >= MCA_COLL_BASE_TAG_NEIGHBOR_END) return "a neighbourhood collective";
    return "a collective";
}

bool shim_is_finalizing(void)
{
    return ompi_mpi_state >= OMPI_MPI_STATE_FINALIZE_STARTED;
}
