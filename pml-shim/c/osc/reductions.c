/* Names an accumulate's operator and element for the Rust half, and reduces the types that only Open MPI knows. */
#include "osc.h"

#include "opal/datatype/opal_datatype_internal.h"

/* The kinds of `Element`. A foreign one adds the type's Fortran handle, which is the same on every rank. */
enum { SIGNED, UNSIGNED, FLOAT, FOREIGN };

/* In the order of `Operator`. */
static ompi_op_t *const operators[] = {MPI_SUM, MPI_REPLACE, MPI_NO_OP, MPI_MAX, MPI_MIN,  MPI_PROD,   MPI_BAND,
                                       MPI_BOR, MPI_BXOR,    MPI_LAND,  MPI_LOR, MPI_LXOR, MPI_MAXLOC, MPI_MINLOC};
enum { OPERATORS = sizeof operators / sizeof *operators };

static bool suits(ompi_op_t *op, ompi_datatype_t *type)
{
    return ompi_op_ddt_map[type->id] >= 0 && op->o_func.intrinsic.fns[ompi_op_ddt_map[type->id]];
}

static int kind_of(ompi_datatype_t *type)
{
    int basic = type->super.desc.desc[0].elem.common.type;
    /* A pair is longer than its first part, and Fortran's truth may be any number. */
    bool is_number = opal_datatype_basicDatatypes[basic]->size == type->super.size &&
                     (type->super.flags & OMPI_DATATYPE_FLAG_DATA_TYPE) && type != MPI_LOGICAL;
    bool is_fortran = (type->super.flags & OMPI_DATATYPE_FLAG_DATA_LANGUAGE) == OMPI_DATATYPE_FLAG_DATA_FORTRAN;
    if (is_number && (basic == OPAL_DATATYPE_FLOAT4 || basic == OPAL_DATATYPE_FLOAT8)) return FLOAT;
    if (is_number && basic >= OPAL_DATATYPE_INT1 && basic <= OPAL_DATATYPE_INT8 && (!is_fortran || !strstr(type->name, "LOGICAL")))
        return SIGNED;
    if (is_number && basic >= OPAL_DATATYPE_UINT1 && basic <= OPAL_DATATYPE_UINT8) return UNSIGNED;
#ifdef OPAL_DATATYPE_LONG
    if (is_number && basic == OPAL_DATATYPE_LONG) return SIGNED;
    if (is_number && basic == OPAL_DATATYPE_UNSIGNED_LONG) return UNSIGNED;
#endif
    return FOREIGN + type->d_f_to_c_index;
}

int osc_describe_reduction(RustmxOrder *order, ompi_op_t *op, ompi_datatype_t *type)
{
    while (order->operator_ < OPERATORS && operators[order->operator_] != op) order->operator_++;
    if (order->operator_ == OPERATORS) return MPI_ERR_OP;
    bool copies = op == MPI_REPLACE || op == MPI_NO_OP;
    ompi_datatype_t *element = type;
    if (!ompi_datatype_is_predefined(type)) element = type->args ? ompi_datatype_get_single_predefined_type_from_args(type) : NULL;
    if (!element || element->super.size == 0) {
        /* Open MPI lets a mixture of types be copied. */
        order->element_kind = UNSIGNED;
        order->element_len = 1;
        return copies || type->super.size == 0 ? OMPI_SUCCESS : MPI_ERR_TYPE;
    }
    int kind = kind_of(element);
    if (kind > UINT8_MAX || element->super.size > 32) return MPI_ERR_TYPE;
    order->element_kind = (uint8_t)kind;
    order->element_len = (uint8_t)element->super.size;
    return copies || suits(op, element) ? OMPI_SUCCESS : MPI_ERR_OP;
}

static void move(bool packs, void *elements, size_t count, ompi_datatype_t *type, uint8_t *packed)
{
    layout_t layout;
    RustmxData data = shim_data(elements, count, type, 0, &layout);
    if (data.layout && packs) shim_pack(data.layout, packed, data.len);
    else if (data.layout) shim_unpack(data.layout, packed, data.len);
    else memcpy(packs ? packed : data.base, packs ? data.base : packed, data.len);
}

/* Open MPI's operators want their elements aligned, and with their gaps. They keep no state, so any thread may run them. */
void osc_reduce(uint8_t operator, uint8_t kind, const uint8_t *from, uint8_t *into, size_t len)
{
    _Alignas(64) uint8_t operands[2][2048];
    ompi_datatype_t *type = kind < FOREIGN ? NULL : opal_pointer_array_get_item(&ompi_datatype_f_to_c_table, kind - FOREIGN);
    if (!type || !ompi_datatype_is_predefined(type) || type->super.size == 0 || !suits(operators[operator], type)) return;
    size_t size = type->super.size, most = sizeof operands[0] / (size_t)(type->super.ub - type->super.lb);
    for (size_t done = 0, count; (count = (len - done) / size) > 0; done += count * size) {
        if (count > most) count = most;
        move(false, operands[0], count, type, (uint8_t *)from + done);
        move(false, operands[1], count, type, into + done);
        ompi_op_reduce(operators[operator], operands[0], operands[1], (int)count, type);
        move(true, operands[1], count, type, into + done);
    }
}
