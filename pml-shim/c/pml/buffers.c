/* Buffers that may be on a GPU, which only Open MPI's convertor can tell and copy. */
#include "pml.h"

void pml_describe_device(buffer_t *buffer, const void *start, size_t count, ompi_datatype_t *type, bool is_send)
{
    if (count == 0 || type->super.size == 0) return;
    opal_convertor_t *convertor = buffer->convertor = OBJ_NEW(opal_convertor_t);
    if (is_send) opal_convertor_copy_and_prepare_for_send(ompi_mpi_local_convertor, &type->super, count, start, 0, convertor);
    else opal_convertor_copy_and_prepare_for_recv(ompi_mpi_local_convertor, &type->super, count, start, 0, convertor);
    if (!shim_on_device(convertor)) pml_release_device(buffer);
}

void pml_release_device(buffer_t *buffer)
{
    OBJ_RELEASE(buffer->convertor);
    buffer->convertor = NULL;
}
