/* What the software card does for 8-byte messages from one rank to itself. It needs `--step progress`, under which the
 * card works only while a rank polls, so a send during which it took a step has waited for it.
 * It prints each count in the form of a timed program's lines. */
#define _GNU_SOURCE
#include "harness.h"

#include <dlfcn.h>

enum { MESSAGES = 4096 };
static const char *const names[] = {"rc_requests", "doorbells", "completions"};
enum { COUNTERS = sizeof names / sizeof *names };
static int64_t (*counter)(const char *);

/* Returns how many sends waited. */
static int exchange(void)
{
    int waits = 0;
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Request request;
        out[0] = ++stamp;
        MPI_Irecv(in, 8, MPI_BYTE, 0, 0, WORLD, &request);
        int64_t steps = counter("steps");
        MPI_Send(out, 8, MPI_BYTE, 0, 0, WORLD);
        waits += counter("steps") != steps;
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        require(in[0] == stamp, "an exchange");
    }
    return waits;
}

int main(int argc, char **argv)
{
    int64_t before[COUNTERS];
    begin(argc, argv);
    counter = dlsym(RTLD_DEFAULT, "hca_model_counter");
    require(counter != NULL, "no software card");
    exchange();
    for (int i = 0; i < COUNTERS; i++) before[i] = counter(names[i]);
    print_sample("waits", exchange(), 0, 0);
    for (int i = 0; i < COUNTERS; i++) print_sample(names[i], counter(names[i]) - before[i], 0, 0);
    print_sample("messages", MESSAGES, 0, 0);
    MPI_Finalize();
    return 0;
}
