/* Derived datatypes. What each must leave in memory is worked out from its list of blocks, without MPI. */
#include "rig.h"

typedef struct {
    const char *name;
    MPI_Datatype type;
    int count;
    /* The memory's length, and where in it the buffer's address lies. */
    size_t span, origin;
    /* The place in memory of each packed byte. */
    size_t *places, len;
    /* It has few entries, however many its blocks. */
    bool strided;
    /* Its blocks overlap. */
    bool only_sent;
} shape_t;

static void add(shape_t *shape, ptrdiff_t offset, size_t len)
{
    for (size_t i = 0; i < len; i++) shape->places[shape->len++] = shape->origin + offset + i;
}

static shape_t begin(const char *name, size_t span, size_t origin)
{
    return (shape_t){name, MPI_DATATYPE_NULL, 1, span, origin, malloc(2 * span * sizeof(size_t)), 0, true, false};
}

static shape_t vector(const char *name, int blocks, int len, int stride)
{
    size_t reach = (size_t)(blocks - 1) * abs(stride);
    shape_t shape = begin(name, reach + len, stride < 0 ? reach : 0);
    MPI_Type_create_hvector(blocks, len / 4, stride, MPI_INT, &shape.type);
    for (int i = 0; i < blocks; i++) add(&shape, (ptrdiff_t)i * stride, len);
    shape.only_sent = abs(stride) < len;
    shape.strided = !shape.only_sent;
    return shape;
}

static shape_t subarray(const char *name, int side, int x, int y, int z)
{
    shape_t shape = begin(name, (size_t)side * side * side * 8, 0);
    MPI_Type_create_subarray(3, (int[]){side, side, side}, (int[]){x, y, z}, (int[]){1, 1, 1}, MPI_ORDER_C, MPI_DOUBLE, &shape.type);
    for (int i = 1; i <= x; i++)
        for (int j = 1; j <= y; j++) add(&shape, 8 * (((size_t)i * side + j) * side + 1), 8 * z);
    return shape;
}

static shape_t records(int count)
{
    shape_t shape = begin("records", 48ul * count, 0);
    MPI_Datatype fields;
    MPI_Type_create_struct(3, (int[]){3, 1, 2}, (MPI_Aint[]){0, 36, 8}, (MPI_Datatype[]){MPI_CHAR, MPI_INT, MPI_DOUBLE}, &fields);
    MPI_Type_create_resized(fields, 0, 48, &shape.type);
    MPI_Type_free(&fields);
    shape.count = count;
    for (ptrdiff_t i = 0; i < count; i++) add(&shape, 48 * i, 3), add(&shape, 48 * i + 36, 4), add(&shape, 48 * i + 8, 16);
    return shape;
}

static shape_t transposed(int side)
{
    shape_t shape = begin("transposed", 8ul * side * side, 0);
    MPI_Datatype column;
    MPI_Type_vector(side, 1, side, MPI_DOUBLE, &column);
    MPI_Type_create_resized(column, 0, 8, &shape.type);
    MPI_Type_free(&column);
    shape.count = side;
    shape.strided = false;
    for (ptrdiff_t i = 0; i < side * side; i++) add(&shape, 8 * (i % side * side + i / side), 8);
    return shape;
}

static shape_t indexed(void)
{
    enum { BLOCKS = 1500 };
    int lens[BLOCKS], offsets[BLOCKS];
    shape_t shape = begin("indexed", 4 * 64 * BLOCKS, 0);
    for (int i = 0; i < BLOCKS; i++) {
        lens[i] = i * 7 % 41;
        offsets[i] = 64 * (i * 611 % BLOCKS) + i % 13;
        add(&shape, 4 * offsets[i], 4 * lens[i]);
    }
    MPI_Type_indexed(BLOCKS, lens, offsets, MPI_INT, &shape.type);
    shape.strided = false;
    return shape;
}

static void each_shape(void (*visit)(const shape_t *))
{
    shape_t shapes[] = {
        vector("short column", 5, 8, 24),
        vector("long column", 90000, 8, 24),
        vector("rows", 700, 1500, 2048),
        vector("long rows", 3, 700 * KIB, 701 * KIB),
        vector("backwards", 50000, 12, -20),
        vector("overlapping", 3000, 40, 24),
        subarray("face", 66, 64, 64, 1),
        subarray("interior", 50, 48, 47, 46),
        records(30000),
        transposed(150),
        indexed(),
    };
    EACH(shape, shapes) {
        MPI_Type_commit(&shape->type);
        visit(shape);
        MPI_Type_free(&shape->type);
        free(shape->places);
    }
}

typedef enum { PACKED, TYPED, FROM_BOTTOM } form_t;

/* Starts one end of a message. */
static memory_t start(const shape_t *shape, bool is_send, int other, kind_t kind, form_t form, MPI_Request *request)
{
    memory_t memory = allocate(kind, form == PACKED ? shape->len : shape->span);
    MPI_Datatype type = form == PACKED ? MPI_BYTE : shape->type;
    int count = form == PACKED ? (int)shape->len : shape->count;
    void *buffer = memory.start + (form == PACKED ? 0 : shape->origin);
    if (form == FROM_BOTTOM) {
        MPI_Type_create_hindexed(1, &count, &(MPI_Aint){(MPI_Aint)buffer}, shape->type, &type);
        MPI_Type_commit(&type);
        buffer = MPI_BOTTOM, count = 1;
    }
    if (is_send) fill(memory, 1);
    if (is_send) MPI_Isend(buffer, count, type, other, 0, MPI_COMM_WORLD, request);
    else MPI_Irecv(buffer, count, type, other, 0, MPI_COMM_WORLD, request);
    if (form == FROM_BOTTOM) MPI_Type_free(&type);
    return memory;
}

static void pass(const shape_t *shape, const kind_t kinds[2], form_t from, form_t to, bool to_self)
{
    if (shape->only_sent && to != PACKED) return;
    snprintf(doing, sizeof doing, "%s, from kind %d in form %d to kind %d in form %d", shape->name, kinds[0], from, kinds[1], to);
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    memory_t source = {0}, target = {0};
    if (to_self || !sends) target = start(shape, false, to_self ? rank : peer, kinds[1], to, &requests[1]);
    if (to_self || sends) source = start(shape, true, to_self ? rank : peer, kinds[0], from, &requests[0]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    release(source);
    char *sent = content(1, shape->span + shape->len), *expected = content(0, target.len);
    for (size_t i = 0; i < shape->len && target.start; i++)
        expected[to == PACKED ? i : shape->places[i]] = sent[from == PACKED ? i : shape->places[i]];
    if (target.start) expect_bytes(target, expected);
    release(target);
    free(sent);
    free(expected);
}

static void between_ranks(const shape_t *shape)
{
    for (int i = 0; i < 3; i++) pass(shape, pairings[i], TYPED, TYPED, false);
    pass(shape, pairings[0], TYPED, PACKED, false);
    pass(shape, pairings[0], PACKED, TYPED, false);
}

static void in_other_ways(const shape_t *shape)
{
    pass(shape, pairings[0], FROM_BOTTOM, FROM_BOTTOM, false);
    pass(shape, (kind_t[]){MANAGED, MANAGED}, TYPED, TYPED, false);
    for (int i = 0; i < 3; i++) pass(shape, pairings[i], TYPED, i == 1 ? PACKED : TYPED, true);
}

static void count_copies(const shape_t *shape)
{
    /* Up to three entries in four chunks, each of which may begin and end inside an element. */
    enum { MOST = 3 * 4 * 3 };
    long long before = counter("gpu_copies");
    pass(shape, pairings[0], TYPED, TYPED, false);
    long long copies = counter("gpu_copies") - before;
    CHECK(!shape->strided || (copies > 0 && copies <= MOST), "it took %lld copies", copies);
}

/* A message may end anywhere in the receiver's type, and a persistent or buffered one must use the type afresh. */
static void short_persistent_and_buffered(const shape_t *shape)
{
    if (shape->only_sent) return;
    snprintf(doing, sizeof doing, "%s", shape->name);
    memory_t memory = allocate(DEVICE, shape->span);
    int room = shape->len + MPI_BSEND_OVERHEAD + KIB;
    void *attached = malloc(room);
    MPI_Request request;
    MPI_Buffer_attach(attached, room);
    MPI_Recv_init(memory.start + shape->origin, shape->count, shape->type, peer, 0, MPI_COMM_WORLD, &request);
    for (int round = 1; round <= 3; round++) {
        size_t len = round == 3 ? shape->len : shape->len * round / 3 + 1;
        char *sent = content(round, shape->span), *expected = content(0, shape->span);
        fill(memory, sends ? round : 0);
        if (sends && round < 3) MPI_Send(memory.start, len, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
        if (sends && round == 3) MPI_Bsend(memory.start + shape->origin, shape->count, shape->type, peer, 0, MPI_COMM_WORLD);
        if (!sends) MPI_Start(&request), MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (size_t i = 0; i < len; i++) expected[shape->places[i]] = sent[round < 3 ? i : shape->places[i]];
        if (!sends) expect_bytes(memory, expected);
        free(sent);
        free(expected);
    }
    MPI_Request_free(&request);
    release(memory);
    MPI_Buffer_detach(&attached, &room);
    free(attached);
}

/* Open MPI describes two equal blocks as one strided entry, even if they lie in different allocations. */
static void two_allocations(void)
{
    enum { LEN = 1000 };
    memory_t parts[] = {allocate(DEVICE, LEN), allocate(DEVICE, LEN)};
    MPI_Datatype both;
    MPI_Type_create_hindexed_block(2, LEN, (MPI_Aint[]){(MPI_Aint)parts[0].start, (MPI_Aint)parts[1].start}, MPI_BYTE, &both);
    MPI_Type_commit(&both);
    if (sends) EACH(part, parts) fill(*part, 1 + (part - parts));
    if (sends) MPI_Send(MPI_BOTTOM, 1, both, peer, 0, MPI_COMM_WORLD);
    else MPI_Recv(MPI_BOTTOM, 1, both, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    EACH(part, parts) expect(*part, 0, LEN, 1 + (part - parts)), release(*part);
    MPI_Type_free(&both);
}

static void types(void)
{
    each_shape(between_ranks);
}

static void more_types(void)
{
    each_shape(in_other_ways);
    two_allocations();
    each_shape(short_persistent_and_buffered);
}

static void strides(void)
{
    each_shape(count_copies);
}

const case_t type_cases[] = {{"mpi_types", types}, {"own_types", more_types}, {"strides", strides}, {NULL, NULL}};
