/* Ping-pongs and streams of any size between two ranks, as latency_BYTES and stream_BYTES.
 *
 *   sweep [--no-hop] BYTES...
 */
#include "harness.h"

/* The timed rounds check the ends of each message, and this one every byte. */
static void check_whole(int bytes)
{
    uint8_t *sent = (uint8_t *)out, *received = (uint8_t *)in, base = ++stamp, difference = 0;
    for (int i = 0; i < bytes; i++) sent[i] = base + i + (i >> 8);
    MPI_Sendrecv(sent, bytes, MPI_BYTE, peer, 0, received, bytes, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < bytes; i++) difference |= received[i] ^ sent[i];
    require(difference == 0, "a whole message");
}

static int latency(int bytes)
{
    uint8_t *sent = (uint8_t *)out, *received = (uint8_t *)in;
    for (int sender = 0; sender < 2; sender++) {
        uint8_t mark = ++stamp;
        if (rank == sender) {
            sent[0] = sent[bytes - 1] = mark;
            MPI_Send(sent, bytes, MPI_BYTE, peer, 0, WORLD);
        } else {
            MPI_Recv(received, bytes, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
            require(received[0] == mark && received[bytes - 1] == mark, "ping-pong");
        }
    }
    return 2;
}

/* A window of non-blocking sends, each with a buffer of its own. */
static int stream(int bytes)
{
    MPI_Request requests[WINDOW];
    size_t stride = (bytes + 7) / 8 * 8;
    int window = stride * WINDOW <= ARENA ? WINDOW : ARENA / stride;
    uint8_t *buffers = (uint8_t *)(rank == 0 ? out : in), mark = ++stamp;
    for (int i = 0; i < window; i++) {
        if (rank == 0) {
            buffers[i * stride + bytes - 1] = mark + i;
            MPI_Isend(buffers + i * stride, bytes, MPI_BYTE, peer, 0, WORLD, &requests[i]);
        } else {
            MPI_Irecv(buffers + i * stride, bytes, MPI_BYTE, peer, 0, WORLD, &requests[i]);
        }
    }
    MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < window; i++) require(buffers[i * stride + bytes - 1] == (uint8_t)(mark + i), "stream");
    if (rank == 1) MPI_Send(NULL, 0, MPI_BYTE, peer, 1, WORLD);
    else MPI_Recv(NULL, 0, MPI_BYTE, peer, 1, WORLD, MPI_STATUS_IGNORE);
    return window;
}

int main(int argc, char **argv)
{
    for (char **size = begin(argc, argv); *size; size++) {
        char name[32];
        int bytes = atoi(*size);
        if (bytes < 1 || bytes > ARENA) {
            fprintf(stderr, "a size must be from 1 to %d, not %s\n", ARENA, *size);
            MPI_Abort(WORLD, 1);
        }
        check_whole(bytes);
        snprintf(name, sizeof name, "latency_%d", bytes);
        report(&(struct workload){name, latency, bytes});
        snprintf(name, sizeof name, "stream_%d", bytes);
        report(&(struct workload){name, stream, bytes});
    }
    return MPI_Finalize();
}
