/* Writes a matrix by columns and reads it back by rows. Collective I/O gathers each rank's pieces with messages of
 * derived types, so a wrong byte there ends up in the file. Prints "No Errors" if all is well. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

/* Each rank's block is this wide: on four ranks, a megabyte. */
enum { BLOCK = 256 };

static void require(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "%s is wrong\n", what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(void)
{
    int rank, ranks;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    const int side = BLOCK * ranks, cells = side * BLOCK;
    int *block = malloc(cells * sizeof *block);
    require(block != NULL, "malloc's result");

    MPI_File file;
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(MPI_COMM_WORLD, "matrix", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);

    /* Each cell holds its own position in the file. */
    for (int i = 0; i < cells; i++)
        block[i] = i / BLOCK * side + rank * BLOCK + i % BLOCK;
    MPI_Datatype columns;
    MPI_Type_create_subarray(2, (int[]){side, side}, (int[]){side, BLOCK}, (int[]){0, rank * BLOCK}, MPI_ORDER_C,
                             MPI_INT, &columns);
    MPI_Type_commit(&columns);
    MPI_File_set_view(file, 0, MPI_INT, columns, "native", MPI_INFO_NULL);
    MPI_File_write_all(file, block, cells, MPI_INT, MPI_STATUS_IGNORE);
    MPI_Type_free(&columns);
    MPI_File_sync(file);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_File_sync(file);

    MPI_Offset bytes;
    MPI_File_get_size(file, &bytes);
    require(bytes == (MPI_Offset)(sizeof *block * side * side), "the file's size");
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    MPI_File_read_at_all(file, (MPI_Offset)rank * cells, block, cells, MPI_INT, MPI_STATUS_IGNORE);
    for (int i = 0; i < cells; i++)
        require(block[i] == rank * cells + i, "a cell");

    MPI_File_close(&file);
    free(block);
    MPI_Finalize();
    if (rank == 0)
        puts("No Errors");
    return 0;
}
