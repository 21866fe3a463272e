/* Open MPI's datatypes: their descriptions in neutral terms, and its convertor for those that get no plan. */
#include "shim.h"

#include "ompi/datatype/ompi_datatype.h"
#include "opal/datatype/opal_datatype_internal.h"

typedef int32_t convert_fn(opal_convertor_t *convertor, struct iovec *pieces, uint32_t *count, size_t *len);

#if OMPI_MAJOR_VERSION == 5
static void *copy_on_host(void *to, const void *from, size_t len, opal_convertor_t *convertor)
{
    return memcpy(to, from, len);
}

/* The unrolled loops of 5.0 round a stride down to whole elements if a piece ends after an entry's first block, and so
 * the next piece goes astray. The path for device memory has no such loops, and lets us say how to copy. */
static size_t convert_part(convert_fn *convert, opal_convertor_t *convertor, struct iovec piece)
{
    size_t len = piece.iov_len;
    memcpy_fct_t usual = convertor->cbmemcpy;
    convertor->cbmemcpy = copy_on_host;
    convertor->flags |= CONVERTOR_ACCELERATOR;
    convert(convertor, &piece, &(uint32_t){1}, &len);
    convertor->flags &= ~CONVERTOR_ACCELERATOR;
    convertor->cbmemcpy = usual;
    return len;
}
#endif

static size_t convert_next(convert_fn *convert, opal_convertor_t *convertor, struct iovec piece)
{
    size_t len = piece.iov_len;
#if OMPI_MAJOR_VERSION == 5
    if (len < convertor->local_size && !shim_on_device(convertor)) return convert_part(convert, convertor, piece);
#endif
    convert(convertor, &piece, &(uint32_t){1}, &len);
    return len;
}

size_t shim_pack(void *convertor, uint8_t *out, size_t len)
{
    return convert_next(opal_convertor_pack, convertor, (struct iovec){out, len});
}

void shim_unpack(void *convertor, const uint8_t *bytes, size_t len)
{
    convert_next(opal_convertor_unpack, convertor, (struct iovec){(void *)bytes, len});
}

RustmxDatatype shim_datatype(void *opaque)
{
    const opal_convertor_t *convertor = opaque;
    ompi_datatype_t *type = (ompi_datatype_t *)convertor->pDesc;
    return (RustmxDatatype){
        .note = shim_on_device(convertor) ? NULL : &type->pml_data,
        .entries = type->super.opt_desc.used,
        .extent = type->super.ub - type->super.lb,
        .size = type->super.size,
    };
}

RustmxEntry shim_entry(void *opaque, size_t index)
{
    const opal_convertor_t *convertor = opaque;
    const dt_elem_desc_t *entry = &convertor->pDesc->opt_desc.desc[index];
    switch (entry->elem.common.type) {
    case OPAL_DATATYPE_LOOP:
        return (RustmxEntry){.kind = RUSTMX_ENTRY_KIND_LOOP, .count = entry->loop.loops, .stride = entry->loop.extent};
    case OPAL_DATATYPE_END_LOOP:
        return (RustmxEntry){.kind = RUSTMX_ENTRY_KIND_END_LOOP};
    default:
        return (RustmxEntry){
            .kind = RUSTMX_ENTRY_KIND_BLOCKS,
            .offset = entry->elem.disp,
            .len = entry->elem.blocklen * opal_datatype_basicDatatypes[entry->elem.common.type]->size,
            .count = entry->elem.count,
            .stride = entry->elem.extent,
        };
    }
}
