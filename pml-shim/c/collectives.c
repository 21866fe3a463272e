#include "collectives.h"

int shim_await_progress(ompi_request_t *request)
{
    return 0;
}
