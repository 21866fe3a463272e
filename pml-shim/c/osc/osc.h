/* Our one-sided component. It checks nothing that Open MPI's bindings do, and turns their structures into plain terms. */
#pragma once

#include "../pml/pml.h"
#include "ompi/mca/osc/osc.h"
#include "ompi/op/op.h"
#include "ompi/win/win.h"

typedef struct {
    ompi_osc_base_module_t functions;
    RustmxWindow window;
} osc_module_t;

#pragma GCC visibility push(hidden)

/* component.c */
int osc_error(ompi_win_t *win, RustmxVerdict verdict);

/* operations.c and epochs.c */
void osc_fill_operations(ompi_osc_base_module_t *functions);
void osc_fill_epochs(ompi_osc_base_module_t *functions);

/* reductions.c */
int osc_describe_reduction(RustmxOrder *order, ompi_op_t *op, ompi_datatype_t *type);
void osc_reduce(uint8_t operator, uint8_t kind, const uint8_t *from, uint8_t *into, size_t len);

#pragma GCC visibility pop

static inline const RustmxWindow *osc_window(const ompi_win_t *win)
{
    return &((osc_module_t *)win->w_osc_module)->window;
}

static inline int osc_code(ompi_win_t *win, RustmxVerdict verdict)
{
    return OPAL_LIKELY(verdict == RUSTMX_VERDICT_DONE) ? OMPI_SUCCESS : osc_error(win, verdict);
}
