/* Open MPI's datatypes: their descriptions in neutral terms, and its convertor for those that get no plan. */
#include "shim.h"

#include "ompi/datatype/ompi_datatype.h"
#include "opal/datatype/opal_datatype_internal.h"

size_t shim_pack(void *convertor, uint8_t *out, size_t len)
{
    struct iovec piece = {out, len};
    uint32_t pieces = 1;
    opal_convertor_pack(convertor, &piece, &pieces, &len);
    return len;
}

void shim_unpack(void *convertor, const uint8_t *bytes, size_t len)
{
    struct iovec piece = {(void *)bytes, len};
    uint32_t pieces = 1;
    opal_convertor_unpack(convertor, &piece, &pieces, &len);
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
