/* Stands in for libibverbs, and passes all to the real one, but shows each port as no subnet manager had found it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>

#undef ibv_query_port

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attributes)
{
    __typeof__(ibv_query_port) *real = dlsym(RTLD_NEXT, "ibv_query_port");
    int result = real(context, port, attributes);
    ((struct ibv_port_attr *)attributes)->state = IBV_PORT_INIT;
    return result;
}
