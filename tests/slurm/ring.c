/* Passes checked messages around a ring. Each rank then prints the layer that Open MPI chose for it. */
#include <mpi.h>
#include <ompi/mca/mtl/base/base.h>
#include <ompi/mca/pml/base/base.h>
#include <stdio.h>

/* Long enough for a rendezvous. */
enum { MOST = 1 << 20 };
static int sent[MOST], received[MOST];

int main(void)
{
    int rank, ranks;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const int left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;

    for (int count = 1; count <= MOST; count *= 4) {
        for (int i = 0; i < count; i++)
            sent[i] = (count + i) * ranks + rank;
        MPI_Sendrecv(sent, count, MPI_INT, right, 0, received, count, MPI_INT, left, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        for (int i = 0; i < count; i++) {
            if (received[i] != (count + i) * ranks + left) {
                fprintf(stderr, "rank %d: word %d of %d is wrong\n", rank, i, count);
                MPI_Abort(MPI_COMM_WORLD, 1);
            }
        }
    }

    const mca_mtl_base_component_t *mtl = ompi_mtl_base_selected_component;
    printf("rank %d of %d: pml %s, mtl %s\n", rank, ranks,
           mca_pml_base_selected_component.pmlm_version.mca_component_name,
           mtl ? mtl->mtl_version.mca_component_name : "none");
    return MPI_Finalize();
}
