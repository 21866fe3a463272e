/* Two ranks: what MPI has completed needs no further call, and what has happened shows at the first. */
#include "hazards.h"

enum { FLOOD_TAG = 1, TAG = 2, FLOOD = 3000 };

static int out[LONG], in[LONG];
static char room[sizeof out + MPI_BSEND_OVERHEAD];

/* Rank 1 fills the way to rank 0 with freed sends, which leave no room for its answer. Then it stays outside MPI until
 * rank 0's send is over. Rank 0 stays outside MPI until rank 1's receive is over. */
static void an_answer_behind_a_flood(void)
{
    MPI_Request request;
    pass_round(WORLD, 0);
    if (rank == 0) {
        MPI_Issend(out, 1, MPI_INT, 1, TAG, WORLD, &request);
        raise_signal("sent");
        await_signal("received");
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        raise_signal("answered");
        for (int i = 0; i < FLOOD; i++) MPI_Recv(in, 1000, MPI_INT, 1, FLOOD_TAG, WORLD, MPI_STATUS_IGNORE);
    } else {
        static MPI_Request flood[FLOOD];
        await_signal("sent");
        for (int i = 0; i < FLOOD; i++) MPI_Isend(out, i % 2 ? 1000 : 1, MPI_INT, 0, FLOOD_TAG, WORLD, &flood[i]);
        MPI_Recv(in, 1, MPI_INT, 0, TAG, WORLD, MPI_STATUS_IGNORE);
        raise_signal("received");
        await_signal("answered");
        MPI_Waitall(FLOOD, flood, MPI_STATUSES_IGNORE);
    }
}

/* The same where the receive is posted first, so that the message ends it as it arrives. */
static void an_answer_to_a_posted_receive(void)
{
    static MPI_Request flood[FLOOD];
    MPI_Request request;
    pass_round(WORLD, 0);
    if (rank == 0) {
        raise_signal("outside");
        await_signal("flooded");
        MPI_Issend(out, 1, MPI_INT, 1, TAG, WORLD, &request);
        await_signal("matched");
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        raise_signal("heard");
        for (int i = 0; i < FLOOD; i++) MPI_Recv(in, 1, MPI_INT, 1, FLOOD_TAG, WORLD, MPI_STATUS_IGNORE);
    } else {
        await_signal("outside");
        MPI_Irecv(in, 1, MPI_INT, 0, TAG, WORLD, &request);
        for (int i = 0; i < FLOOD; i++) MPI_Isend(out, 1, MPI_INT, 0, FLOOD_TAG, WORLD, &flood[i]);
        raise_signal("flooded");
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        raise_signal("matched");
        await_signal("heard");
        MPI_Waitall(FLOOD, flood, MPI_STATUSES_IGNORE);
    }
}

static int query(void *queries, MPI_Status *status)
{
    ++*(int *)queries;
    MPI_Status_set_elements(status, MPI_INT, 7);
    status->MPI_ERROR = MPI_SUCCESS;
    return MPI_Status_set_cancelled(status, 0);
}

static int release(void *queries) { return queries ? MPI_SUCCESS : MPI_ERR_ARG; }
static int withdraw(void *queries, int complete) { return complete ? release(queries) : MPI_ERR_PENDING; }

/* A null request, an inactive one, a persistent receive, a plain one, and then one that is truncated or generalized. */
static void a_wait_for_every_kind_of_request(void)
{
    enum { KINDS = 5 };
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    for (int truncated = 0; truncated < 2; truncated++) {
        MPI_Request requests[KINDS] = {MPI_REQUEST_NULL};
        MPI_Status statuses[KINDS];
        int queries = 0, count;
        memset(statuses, 0x55, sizeof statuses);
        MPI_Recv_init(in, 1, MPI_INT, rank, TAG, comm, &requests[1]);
        MPI_Recv_init(in, 9, MPI_INT, rank, 2, comm, &requests[2]);
        MPI_Start(&requests[2]);
        MPI_Irecv(in + 9, 9, MPI_INT, rank, 3, comm, &requests[3]);
        if (truncated) MPI_Irecv(in + 18, 1, MPI_INT, rank, 4, comm, &requests[4]);
        else MPI_Grequest_start(query, release, withdraw, &queries, &requests[4]), MPI_Grequest_complete(requests[4]);
        for (int tag = 2; tag < 4 + truncated; tag++) MPI_Send(out, tag, MPI_INT, rank, tag, comm);

        CHECK(MPI_Waitall(KINDS, requests, statuses) == (truncated ? MPI_ERR_IN_STATUS : MPI_SUCCESS));
        for (int i = 0; i < 4; i++) {
            MPI_Get_count(&statuses[i], MPI_INT, &count);
            CHECK(statuses[i].MPI_TAG == (i < 2 ? MPI_ANY_TAG : i) && count == (i < 2 ? 0 : i));
            CHECK(statuses[i].MPI_ERROR == MPI_SUCCESS && (requests[i] == MPI_REQUEST_NULL) == (i == 0 || i == 3));
        }
        CHECK(truncated ? statuses[4].MPI_ERROR == MPI_ERR_TRUNCATE : queries == 1);
        MPI_Request_free(&requests[1]);
        MPI_Request_free(&requests[2]);
    }
    MPI_Comm_free(&comm);
}

/* Into a strided buffer, so that the receiver cannot read the message itself. */
static void a_buffered_send_goes_by_itself(void)
{
    if (rank == 0) {
        for (int i = 0; i < LONG; i++) out[i] = i;
        MPI_Buffer_attach(room, sizeof room);
        MPI_Bsend(out, LONG / 2, MPI_INT, 1, TAG, WORLD);
        await_signal("delivered");
        MPI_Buffer_detach(&(void *){NULL}, &(int){0});
    } else {
        MPI_Datatype every_other;
        MPI_Type_vector(LONG / 2, 1, 2, MPI_INT, &every_other);
        MPI_Type_commit(&every_other);
        MPI_Recv(in, 1, every_other, 0, TAG, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < LONG / 2; i++) CHECK(in[2 * i] == i);
        raise_signal("delivered");
        MPI_Type_free(&every_other);
    }
}

/* The attached buffer holds one message, and the receiver has said that it has the first. */
static void a_buffer_is_free_once_its_message_is_received(void)
{
    if (rank == 0) MPI_Buffer_attach(room, sizeof room);
    for (int round = 0; round < 20; round++) {
        MPI_Request acknowledged, other;
        if (rank == 0) {
            MPI_Irecv(in, 1, MPI_INT, 1, TAG, WORLD, &acknowledged);
            MPI_Bsend(out, LONG, MPI_INT, 1, TAG, WORLD);
            usleep(round % 2 * 20000);
            MPI_Isend(out, LONG, MPI_INT, 1, FLOOD_TAG, WORLD, &other);
            MPI_Wait(&acknowledged, MPI_STATUS_IGNORE);
            MPI_Bsend(out, LONG, MPI_INT, 1, TAG, WORLD);
            MPI_Wait(&other, MPI_STATUS_IGNORE);
        } else {
            MPI_Recv(in, LONG, MPI_INT, 0, TAG, WORLD, MPI_STATUS_IGNORE);
            MPI_Send(out, 1, MPI_INT, 0, TAG, WORLD);
            MPI_Recv(in, LONG, MPI_INT, 0, FLOOD_TAG, WORLD, MPI_STATUS_IGNORE);
            MPI_Recv(in, LONG, MPI_INT, 0, TAG, WORLD, MPI_STATUS_IGNORE);
        }
        MPI_Barrier(WORLD);
    }
    if (rank == 0) MPI_Buffer_detach(&(void *){NULL}, &(int){0});
}

/* MPI_Testsome looks before it makes progress. */
static void expect_over(MPI_Request *request)
{
    int over, index;
    MPI_Testsome(1, request, &over, &index, MPI_STATUSES_IGNORE);
    CHECK(over == 1);
}

static void a_message_to_self_ends_both_its_sides(void)
{
    for (int count = 1; count <= LONG; count *= 8) {
        MPI_Request request;
        MPI_Irecv(in, count, MPI_INT, 0, TAG, MPI_COMM_SELF, &request);
        MPI_Ssend(out, count, MPI_INT, 0, TAG, MPI_COMM_SELF);
        expect_over(&request);
        MPI_Irecv(in, count, MPI_INT, 0, TAG, MPI_COMM_SELF, &request);
        MPI_Send(out, count, MPI_INT, 0, TAG, MPI_COMM_SELF);
        expect_over(&request);
        MPI_Issend(out, count, MPI_INT, 0, TAG, MPI_COMM_SELF, &request);
        MPI_Recv(in, count, MPI_INT, 0, TAG, MPI_COMM_SELF, MPI_STATUS_IGNORE);
        expect_over(&request);
    }
}

/* The lane has been quiet for long, and the message lies behind others. */
static void one_probe_sees_an_old_message(void)
{
    enum { AHEAD = 100 };
    int found;
    for (int i = 0; i < 20; i++) pass_round(WORLD, 0);
    if (rank == 0) {
        for (int i = 0; i < 100000; i++) MPI_Iprobe(1, TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        raise_signal("quiet");
        await_signal("old");
        usleep(200000);
        MPI_Iprobe(1, TAG, WORLD, &found, MPI_STATUS_IGNORE);
        CHECK(found);
        for (int i = 0; i <= AHEAD; i++) MPI_Recv(in, 1, MPI_INT, 1, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
    } else {
        await_signal("quiet");
        for (int i = 0; i <= AHEAD; i++) MPI_Send(out, 1, MPI_INT, 0, i < AHEAD ? FLOOD_TAG : TAG, WORLD);
        raise_signal("old");
    }
    MPI_Barrier(WORLD);
}

/* For coll/adapt with short segments. The receiver comes late, so that its receives too are complete at once. */
static void a_broadcast_of_many_segments(void)
{
    enum { INTS = 32 << 20 };
    int *values = numbers(INTS, rank), *sums = numbers(INTS, 0);
    if (rank == 1) {
        for (int i = 0; i < 2000; i++) MPI_Iprobe(0, TAG, WORLD, &(int){0}, MPI_STATUS_IGNORE), usleep(100);
    }
    MPI_Bcast(values, INTS, MPI_INT, 0, WORLD);
    MPI_Reduce(values, sums, INTS, MPI_INT, MPI_SUM, 0, WORLD);
    for (int i = 0; i < INTS; i++) CHECK(values[i] == i && (rank == 1 || sums[i] == 2 * i));
}

int main(int count, char **names)
{
    const case_t cases[] = {
        CASE(an_answer_behind_a_flood),
        CASE(an_answer_to_a_posted_receive),
        CASE(a_buffered_send_goes_by_itself),
        CASE(a_buffer_is_free_once_its_message_is_received),
        CASE(a_message_to_self_ends_both_its_sides),
        CASE(one_probe_sees_an_old_message),
        CASE(a_wait_for_every_kind_of_request),
        CASE(a_broadcast_of_many_segments),
    };
    return run_cases(count, names, cases, COUNT(cases), NULL);
}
