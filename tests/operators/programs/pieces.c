/* A type's first message goes through Open MPI's convertor, unless it is long. These are just short enough, but take
 * several frames, and their strides are no multiple of their elements. Some frame ends at each place in a record. */
#include "check.h"

#include <string.h>

enum { BLOCKS = 3, STRIDE = 12, RECORD = 48, RECORDS = 660, PACKED = RECORDS * BLOCKS * 8, LEAD = BLOCKS * 8 };

static MPI_Datatype new_type(int lead)
{
    MPI_Datatype blocks, record, whole;
    MPI_Type_create_hvector(BLOCKS, 1, STRIDE, MPI_DOUBLE, &blocks);
    MPI_Type_create_resized(blocks, 0, RECORD, &record);
    MPI_Type_create_struct(2, (int[]){lead, RECORDS}, (MPI_Aint[]){0, RECORD}, (MPI_Datatype[]){MPI_BYTE, record},
                           &whole);
    MPI_Type_commit(&whole);
    MPI_Type_free(&blocks);
    MPI_Type_free(&record);
    return whole;
}

/* Where the byte at `position` of the message lies in memory. */
static int place(int position, int lead)
{
    if (position < lead) return position;
    int block = (position - lead) / 8;
    return RECORD * (1 + block / BLOCKS) + STRIDE * (block % BLOCKS) + (position - lead) % 8;
}

int main(void)
{
    static _Alignas(8) unsigned char packed[LEAD + PACKED], spread[RECORD * (1 + RECORDS)], got[sizeof spread];
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int lead = 1; lead <= LEAD; lead++) {
        int len = lead + PACKED;
        memset(spread, 0, sizeof spread);
        for (int i = 0; i < len; i++) spread[place(i, lead)] = packed[i] = 1 + i % 251;
        MPI_Datatype type = new_type(lead);
        /* Rank 0 packs with the type, and rank 1 unpacks with it. The other side of each message is plain bytes. */
        if (rank == 0) {
            MPI_Send(spread, 1, type, 1, 0, MPI_COMM_WORLD);
            MPI_Send(packed, len, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(got, len, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            CHECK(memcmp(got, packed, len) == 0);
            memset(got, 0, sizeof got);
            MPI_Recv(got, 1, type, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            CHECK(memcmp(got, spread, sizeof got) == 0);
        }
        MPI_Type_free(&type);
    }
    MPI_Finalize();
    puts("pieces ok");
}
