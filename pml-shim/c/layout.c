/* Open MPI's datatypes: their descriptions in neutral terms, and a walk of those that have no plan.
 *
 * The walk takes the place of Open MPI's convertor, which costs more to set up than a short message does to copy. In
 * 5.0 it also misplaces bytes when a stride is no multiple of the element's size, or a piece ends inside an entry. */
#include "shim.h"

#include "opal/datatype/opal_datatype_internal.h"

static inline size_t block_len(const ddt_elem_desc_t *blocks)
{
    return blocks->blocklen * opal_datatype_basicDatatypes[blocks->common.type]->size;
}

__attribute__((always_inline)) static inline void move(bool packs, uint8_t *packed, uintptr_t memory, size_t len)
{
    packs ? memcpy(packed, (void *)memory, len) : memcpy((void *)memory, packed, len);
}

__attribute__((always_inline)) static inline void move_each(bool packs, uint8_t *packed, uintptr_t memory, size_t len,
                                                            size_t count, ptrdiff_t stride)
{
    for (; count > 0; count--, packed += len, memory += stride) move(packs, packed, memory, len);
}

/* With a constant length, each copy is a few instructions instead of a call. */
__attribute__((always_inline)) static inline void move_blocks(bool packs, uint8_t *packed, uintptr_t memory, size_t len,
                                                              size_t count, ptrdiff_t stride)
{
    if (len == 8) move_each(packs, packed, memory, 8, count, stride);
    else if (len == 4) move_each(packs, packed, memory, 4, count, stride);
    else if (len == 16) move_each(packs, packed, memory, 16, count, stride);
    else if (len == 24) move_each(packs, packed, memory, 24, count, stride);
    else move_each(packs, packed, memory, len, count, stride);
}

/* Steps over the start or the end of a loop. */
static void turn(layout_t *layout, const dt_elem_desc_t *entries)
{
    const dt_elem_desc_t *entry = &entries[layout->entry];
    if (layout->entry == layout->summary.entries) {
        layout->origin += layout->summary.extent;
        layout->entry = 0;
    } else if (entry->elem.common.type == OPAL_DATATYPE_LOOP) {
        if (entry->loop.loops > 1) layout->passes_left[layout->depth++] = entry->loop.loops - 1;
        layout->entry += entry->loop.loops == 0 ? entry->loop.items + 1 : 1;
    } else {
        const ddt_loop_desc_t *loop = &entries[layout->entry - entry->end_loop.items].loop;
        if (loop->loops > 1 && layout->passes_left[layout->depth - 1]-- > 0) {
            layout->origin += loop->extent;
            layout->entry -= entry->end_loop.items;
        } else if (loop->loops > 1) {
            layout->origin -= (loop->loops - 1) * loop->extent;
            layout->depth--;
        }
        layout->entry++;
    }
}

/* The caller stays within the message. */
__attribute__((always_inline)) static inline void walk(bool packs, layout_t *layout, uint8_t *packed, size_t left)
{
    const dt_elem_desc_t *entries = layout->type->super.opt_desc.desc;
    while (left > 0) {
        const ddt_elem_desc_t *blocks = &entries[layout->entry].elem;
        if (blocks->common.type == OPAL_DATATYPE_LOOP || blocks->common.type == OPAL_DATATYPE_END_LOOP) {
            turn(layout, entries);
            continue;
        }
        size_t len = block_len(blocks), count = blocks->count - layout->block, moved;
        uintptr_t memory = layout->origin + blocks->disp + layout->block * blocks->extent;
        if (layout->offset == 0 && len <= left) {
            if (count * len > left) count = left / len;
            move_blocks(packs, packed, memory, len, count, blocks->extent);
            moved = count * len;
        } else {
            moved = len - layout->offset < left ? len - layout->offset : left;
            move(packs, packed, memory + layout->offset, moved);
            layout->offset = layout->offset + moved == len ? 0 : layout->offset + moved;
            count = layout->offset == 0;
        }
        packed += moved;
        left -= moved;
        layout->block += count;
        if (layout->block >= blocks->count) {
            layout->block = 0;
            layout->entry++;
        }
    }
}

size_t shim_pack(RustmxLayout *summary, uint8_t *out, size_t len)
{
    walk(true, (layout_t *)summary, out, len);
    return len;
}

void shim_unpack(RustmxLayout *summary, const uint8_t *bytes, size_t len)
{
    walk(false, (layout_t *)summary, (uint8_t *)bytes, len);
}

RustmxEntry shim_entry(RustmxLayout *summary, size_t index)
{
    const dt_elem_desc_t *entry = &((layout_t *)summary)->type->super.opt_desc.desc[index];
    switch (entry->elem.common.type) {
    case OPAL_DATATYPE_LOOP:
        return (RustmxEntry){.kind = RUSTMX_ENTRY_KIND_LOOP, .count = entry->loop.loops, .stride = entry->loop.extent};
    case OPAL_DATATYPE_END_LOOP:
        return (RustmxEntry){.kind = RUSTMX_ENTRY_KIND_END_LOOP};
    default:
        return (RustmxEntry){
            .kind = RUSTMX_ENTRY_KIND_BLOCKS,
            .offset = entry->elem.disp,
            .len = block_len(&entry->elem),
            .count = entry->elem.count,
            .stride = entry->elem.extent,
        };
    }
}
