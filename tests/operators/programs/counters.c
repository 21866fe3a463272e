/* Rank 0 sends known traffic, and both ranks read it back through MPI_T. */
#include "check.h"

enum { MESSAGES = 7, BYTES = 24 };

static MPI_T_pvar_session session;

static MPI_T_pvar_handle watch(const char *name, int class)
{
    int index, count;
    MPI_T_pvar_handle handle;
    CHECK(MPI_T_pvar_get_index(name, class, &index) == MPI_SUCCESS);
    CHECK(MPI_T_pvar_handle_alloc(session, index, NULL, &handle, &count) == MPI_SUCCESS && count == 1);
    return handle;
}

static unsigned long long value(MPI_T_pvar_handle handle)
{
    unsigned long long result;
    CHECK(MPI_T_pvar_read(session, handle, &result) == MPI_SUCCESS);
    return result;
}

int main(void)
{
    int provided, rank;
    char bytes[BYTES] = {0};
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    MPI_T_pvar_session_create(&session);
    MPI_T_pvar_handle from_the_start = watch("mtl_rustmx_shm_eager_messages", MPI_T_PVAR_CLASS_COUNTER);
    CHECK(value(from_the_start) == 0);

    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_T_pvar_handle messages = watch("mtl_rustmx_shm_eager_messages", MPI_T_PVAR_CLASS_COUNTER);
    MPI_T_pvar_handle sent = watch("mtl_rustmx_shm_eager_bytes", MPI_T_PVAR_CLASS_COUNTER);
    MPI_T_pvar_handle unused = watch("mtl_rustmx_rc_mlx5_eager_messages", MPI_T_PVAR_CLASS_COUNTER);
    MPI_T_pvar_handle waiting = watch("mtl_rustmx_peak_unexpected_messages", MPI_T_PVAR_CLASS_HIGHWATERMARK);
    /* Received last to first, so that all but one must wait. */
    for (int i = 0; i < MESSAGES; i++) {
        if (rank == 0) MPI_Send(bytes, BYTES, MPI_BYTE, 1, i, MPI_COMM_WORLD);
        else MPI_Recv(bytes, BYTES, MPI_BYTE, 0, MESSAGES - 1 - i, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    CHECK(value(messages) == (rank == 0 ? MESSAGES : 0));
    CHECK(value(sent) == (rank == 0 ? MESSAGES * BYTES : 0));
    CHECK(value(unused) == 0);
    CHECK(rank == 0 || value(waiting) >= MESSAGES - 1);
    unsigned long long total = value(from_the_start);
    CHECK(total >= value(messages));

    MPI_Finalize();
    CHECK(value(from_the_start) == total);
    /* No MPI_T_finalize: after MPI_Finalize it crashes Open MPI 4.1.4, on any layer. */
    puts("counters ok");
}
