// Checks that each buffer is written before it is read and is released once, after every use, and that
// buffers which share workspace bytes have disjoint lifetimes.
#include "backend/occupancy.h"
#include "backend/schedule/checker.h"
#include "ir/order.h"

#include <inttypes.h>

// Offsets and sizes are clamped to this, so that their sum cannot overflow.
constexpr int64_t MAX_EXTENT_BYTES = INT64_MAX / 2;

// The uses of one buffer in a scope.
typedef struct {
    const Value *address;
    const Node *writer;     // nullptr if nothing writes it
    Nodes users, releasers; // sorted by id
} BufferUsage;

static const char *get_tensor_name(const Value *address) {
    return attrs_get_string(address->node->annotations, ANNOTATION_TENSOR, address->name->string);
}

// A transfer of ownership counts as a release.
static bool is_release(const Input *use) {
    OpCode opcode = node_get_opcode(use->user);
    if (opcode == PB_PushSlice) return input_get_index(use) != 1;
    if (opcode == PB_While) return !use->capture;
    return opcode == PB_Free || opcode == PB_UnloadOperator || opcode == OP_NetOutput || opcode == PB_DeInit;
}

static bool is_write(const Input *use) {
    uint32_t index = input_get_index(use), operand_count = use->user->operand_count;
    return index < operand_count &&
           operand_count - index <= attrs_get_int(use->user->annotations, ANNOTATION_WRITES, 0);
}

static BufferUsage find_usage(PlanChecker *checker, const Value *address) {
    BufferUsage usage = {.address = address};
    VEC(const Value *) aliases = {};
    PUSH(checker->arena, aliases, address);
    while (aliases.count) {
        const Value *alias = POP(aliases);
        EACH_USE (use, alias) {
            Node *user = use->user;
            if (node_get_opcode(user) == PB_AccessMemCrossStream)
                PUSH(checker->arena, aliases, user->outputs);
            else
                PUSH(checker->arena, *(is_release(use) ? &usage.releasers : &usage.users), user);
            if (is_write(use) && !usage.writer) usage.writer = user;
        }
    }
    nodes_sort_by_id(&usage.users);
    nodes_sort_by_id(&usage.releasers);
    return usage;
}

static bool check_order(PlanChecker *checker, const Node *before, Node *after, const char *violation,
                        const char *access_kind, const Value *address) {
    if (before == after) return true;
    if (!precedence_is_before(&checker->precedence, before, after))
        return fail_check(
            checker, "%s: " INSTRUCTION_FORMAT " can run before " INSTRUCTION_FORMAT ", which %s \"%.200s\"",
            violation, node_get_label(after), node_get_label(before), access_kind, get_tensor_name(address));
    return plan_checker_finishes_before(checker, before, after) ||
           fail_check(checker,
                      "race: no event puts " INSTRUCTION_FORMAT " on stream %d after " INSTRUCTION_FORMAT
                      " on stream %d, which %s \"%.200s\"",
                      node_get_label(after), plan_get_stream(after), node_get_label(before),
                      plan_get_stream(before), access_kind, get_tensor_name(address));
}

static bool check_reads(PlanChecker *checker, const BufferUsage *usage) {
    const Node *producer = usage->address->node;
    bool is_uninitialised =
        node_get_opcode(producer) == PB_Alloc || node_get_opcode(producer) == PB_OutputBuffer;
    const Node *writer = is_uninitialised                                  ? usage->writer
                         : plan_is_control_flow(node_get_opcode(producer)) ? producer
                                                                           : nullptr;
    const Nodes *lists[] = {&usage->users, &usage->releasers};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        EACH (consumer, *lists[i]) {
            OpCode opcode = node_get_opcode(*consumer);
            if (opcode == PB_Free) continue;
            if (is_uninitialised && !writer)
                return fail_check(checker,
                                  "read before write: " INSTRUCTION_FORMAT
                                  " reads \"%.200s\", which nothing writes",
                                  node_get_label(*consumer), get_tensor_name(usage->address));
            TRY(!writer || opcode == OP_NetOutput ||
                check_order(checker, writer, *consumer, "read before write", "writes", usage->address));
        }
    }
    return !is_uninitialised || !writer ||
           check_order(checker, producer, (Node *)writer, "read before write", "allocates", usage->address);
}

static bool check_release(PlanChecker *checker, const BufferUsage *usage) {
    const Value *address = usage->address;
    Nodes releasers = usage->releasers;
    if (!releasers.count)
        return fail_check(checker, "leak: nothing releases \"%.200s\" of " INSTRUCTION_FORMAT,
                          get_tensor_name(address), node_get_label(address->node));
    Node *releaser = checker->frees[address->node->id] = releasers.items[0];
    OpCode opcode = node_get_opcode(releaser);
    if (releasers.count > 1)
        return fail_check(
            checker,
            "use after free: both " INSTRUCTION_FORMAT " and " INSTRUCTION_FORMAT " release \"%.200s\"",
            node_get_label(releaser), node_get_label(releasers.items[1]), get_tensor_name(address));
    if (opcode != PB_Free && attrs_find(address->node->annotations, ANNOTATION_OFFSET))
        return fail_check(checker,
                          "use after free: " INSTRUCTION_FORMAT
                          " transfers ownership of \"%.200s\", which is in the arena",
                          node_get_label(releaser), get_tensor_name(address));
    // A buffer that leaves the scope stays valid until the scope ends.
    if (opcode == OP_NetOutput || opcode == PB_PushSlice) return true;
    EACH (user, usage->users) TRY(check_order(checker, *user, releaser, "use after free", "uses", address));
    return true;
}

static bool check_buffer(PlanChecker *checker, const Value *address, bool is_owned) {
    cancellation_check();
    BufferUsage usage = find_usage(checker, address);
    checker->buffer_count++;
    return check_reads(checker, &usage) && (!is_owned || check_release(checker, &usage));
}

static bool is_acquisition(const Node *node) {
    OpCode opcode = node_get_opcode(node);
    return opcode == PB_Alloc || opcode == PB_LoadWeight || opcode == PB_LoadOperator ||
           opcode == PB_NewSlices || opcode == PB_PushSlice ||
           (node->outer && node_get_opcode(node->scope->owner) == PB_DeInit);
}

static bool check_outputs(PlanChecker *checker, const Node *node) {
    if (is_acquisition(node) || node_get_opcode(node) == PB_OutputBuffer)
        return check_buffer(checker, node->outputs, is_acquisition(node));
    const Attr *owned = attrs_find_list(node->annotations, ANNOTATION_OWNS, ATTR_INT);
    for (size_t i = 0; owned && i < owned->count; i++)
        TRY((uint64_t)owned->ints[i] >= node->output_count ||
            check_buffer(checker, &node->outputs[owned->ints[i]], true));
    return true;
}

static bool check_free(PlanChecker *checker, const Node *free) {
    const Node *producer = node_get_operand(free, 0)->node;
    return is_acquisition(producer) || attrs_find(producer->annotations, ANNOTATION_OWNS) ||
           fail_check(checker,
                      "use after free: " INSTRUCTION_FORMAT " frees \"%.200s\", which its scope does not own",
                      node_get_label(free), get_tensor_name(node_get_operand(free, 0)));
}

// An in-place launch must be the last user of its input, and the first user of its output.
static bool check_overwrite(PlanChecker *checker, Node *launch) {
    const Node *input, *output;
    TRY(plan_checker_check_in_place(checker, launch, &input, &output));
    BufferUsage input_usage = find_usage(checker, input->outputs),
                output_usage = find_usage(checker, output->outputs);
    EACH (user, input_usage.users)
        TRY(check_order(checker, *user, launch, "in place", "uses", input->outputs));
    EACH (user, output_usage.users)
        TRY(check_order(checker, launch, *user, "read before write", "writes", output->outputs));
    checker->overwritten[output->id] = input;
    return true;
}

static bool check_capacity(PlanChecker *checker, const Node *owner, ByteRange extent) {
    int64_t capacity =
        attrs_get_int(checker->plan.stages[STAGE_MAIN]->annotations, ANNOTATION_CAPACITY, INT64_MAX);
    return extent.end <= capacity || fail_check(checker,
                                                "capacity: " INSTRUCTION_FORMAT " ends at byte %" PRId64
                                                " of the arena, whose capacity is %" PRId64,
                                                node_get_label(owner), extent.end, capacity);
}

static ByteRange get_extent(const PlanChecker *checker, const Node *node) {
    int64_t offset = attrs_get_int(node->annotations, ANNOTATION_OFFSET, -1),
            bytes = attrs_get_int(node->annotations, ANNOTATION_BYTES, 0);
    if (node_get_opcode(node) != PB_Alloc || offset < 0 || bytes <= 0) return checker->extents[node->id];
    return (ByteRange){.start = MIN(offset, MAX_EXTENT_BYTES),
                       .end = MIN(offset, MAX_EXTENT_BYTES) + MIN(bytes, MAX_EXTENT_BYTES)};
}

static bool check_workspace(PlanChecker *checker) {
    Occupancy *occupancy = occupancy_new(checker->scratch);
    ByteRange *scope_extent = &checker->extents[checker->scope->owner->id];
    EACH (owner, checker->sorted) {
        cancellation_check();
        ByteRange extent = get_extent(checker, *owner);
        if (!extent.end) continue;
        TRY(check_capacity(checker, *owner, extent));
        *scope_extent =
            (ByteRange){.start = scope_extent->end ? MIN(scope_extent->start, extent.start) : extent.start,
                        .end = MAX(scope_extent->end, extent.end)};
        occupancy_assign_range(occupancy, extent.start, extent.end, *owner);
        EACH (evicted, occupancy->evicted) {
            if (*evicted == checker->overwritten[(*owner)->id]) continue;
            const Node *earlier = *evicted, *releaser = node_get_opcode(earlier) == PB_Alloc
                                                            ? checker->frees[earlier->id]
                                                            : earlier;
            bool is_ordered = precedence_is_before(&checker->precedence, releaser, *owner);
            if (!is_ordered || !plan_checker_finishes_before(checker, releaser, *owner))
                return fail_check(checker,
                                  "%s: " INSTRUCTION_FORMAT " can reuse the memory of " INSTRUCTION_FORMAT
                                  " before " INSTRUCTION_FORMAT " has run",
                                  is_ordered ? "race" : "use after free", node_get_label(*owner),
                                  node_get_label(earlier), node_get_label(releaser));
        }
    }
    return true;
}

bool plan_checker_check_memory(PlanChecker *checker) {
    EACH (node, checker->sorted)
        TRY(check_outputs(checker, *node) &&
            (node_get_opcode(*node) != PB_Free || check_free(checker, *node)));
    if (!checker->scope->owner) return true;
    EACH (node, checker->sorted)
        TRY(!attrs_find((*node)->annotations, ANNOTATION_IN_PLACE) || check_overwrite(checker, *node));
    TRY(check_workspace(checker));
    arena_clear(checker->scratch);
    return true;
}
