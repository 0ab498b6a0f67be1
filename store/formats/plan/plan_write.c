// Writes the plan format. Each value is assigned a slot in one table. A capture aliases the slot of the
// captured value, and loop variables alias the loop's outputs, so the instructions of a control frame only
// move values between slots.
#include "codec/json/encode.h"
#include "formats/json/json_graph.h"
#include "formats/plan/plan_export.h"
#include "ir/plan/plan.h"

#include <stdckdint.h>

static const char *const stage_names[STAGE_COUNT] = {"init", "main", "deinit"};

typedef struct {
    JsonEncoder json;
    Plan plan;
    Nodes nodes;          // of all scopes
    int64_t *first_slots; // by node id: the slot of output 0
} PlanWriter;

static void write_slot(const PlanWriter *writer, const Value *value) {
    value = plan_resolve_alias(value);
    if (value)
        json_write_integer(writer->json.out, writer->first_slots[value->node->id] + value->port);
    else
        json_write_string(writer->json.out, nullptr);
}

// Fills `nodes` and `first_slots`, and returns the slot count.
static int64_t assign_slots(PlanWriter *writer) {
    int64_t count = 0;
    EACH (scope, writer->plan.scopes) {
        EACH (entry, (*scope)->members) {
            Node *node = *entry;
            PUSH(writer->json.scratch, writer->nodes, node);
            writer->first_slots[node->id] = count;
            if (node->output_count && plan_resolve_alias(node->outputs) == node->outputs)
                count += node->output_count;
        }
    }
    return count;
}

// An instruction of a control frame uses the operands and results of the control-flow node, which is never
// executed itself.
static void write_operands_and_results(const PlanWriter *writer, const Node *instruction) {
    const Node *consumer = instruction, *producer = instruction, *control = instruction->scope->owner;
    const ControlFrame *frame = writer->plan.frames[control->id];
    uint64_t branch = (uint64_t)attrs_get_int(instruction->annotations, ANNOTATION_BRANCH, -1);
    OpCode opcode = node_get_opcode(instruction);
    if (frame && (opcode == PB_SwitchNotify || opcode == PB_Enter)) consumer = control;
    if (frame && opcode == PB_BranchDone && branch < frame->branches.count)
        consumer = frame->branches.items[branch].body->output;
    if (frame && (opcode == PB_Enter || opcode == PB_BranchDone)) producer = control;
    json_write_open_field(writer->json.out, "operands", '[');
    for (uint32_t i = 0; i < consumer->operand_count; i++) write_slot(writer, node_get_operand(consumer, i));
    json_write_close(writer->json.out, ']');
    json_write_open_field(writer->json.out, "results", '[');
    for (uint32_t i = 0; i < producer->output_count; i++) write_slot(writer, &producer->outputs[i]);
    json_write_close(writer->json.out, ']');
}

static void write_attr_field(const PlanWriter *writer, const char *key, const Attr *attr) {
    if (!attr) return;
    json_write_key(writer->json.out, key);
    json_encode_attr_value(&writer->json, attr);
}

static void open_row(const PlanWriter *writer) {
    json_write_newline(writer->json.out, 1);
    json_write_open(writer->json.out, '{');
}

static void write_instruction_row(const PlanWriter *writer, const Node *instruction) {
    cancellation_check();
    Buffer *out = writer->json.out;
    open_row(writer);
    json_write_string_field(out, "kernel", instruction->op->name);
    json_write_string_field(out, "name", instruction->name->string);
    json_write_string_field(out, "stage", stage_names[plan_get_stage(&writer->plan, instruction->scope)]);
    EACH (annotation, *instruction->annotations) write_attr_field(writer, annotation->name, annotation);
    if (!attrs_find(instruction->annotations, ANNOTATION_STREAM))
        json_write_string_field(out, "stream", nullptr);
    write_operands_and_results(writer, instruction);
    json_encode_attrs_field(&writer->json, "attrs", instruction->attrs);
    if (instruction->bodies) json_write_open_field(out, "graphs", '[');
    for (Scope *body = instruction->bodies; body; body = body->next_body) {
        json_graph_write_scope(&writer->json, body, 2);
        json_write_string_field(out, "slot", body->info->attribute_name);
        json_write_close(out, '}');
    }
    if (instruction->bodies) json_write_close(out, ']');
    json_write_close(out, '}');
}

static void open_slot_row(const PlanWriter *writer, const Value *value, const char *name) {
    open_row(writer);
    json_write_key(writer->json.out, "slot");
    write_slot(writer, value);
    json_write_string_field(writer->json.out, "name", name);
}

static void write_feed_row(const PlanWriter *writer, const Node *node) {
    const char *feed = attrs_get_string(node->annotations, ANNOTATION_FEED, nullptr);
    if (!feed || !node->output_count) return;
    open_slot_row(writer, node->outputs, feed);
    json_write_string_field(writer->json.out, "stage",
                            stage_names[plan_get_stage(&writer->plan, node->scope)]);
    json_write_close(writer->json.out, '}');
}

static void write_constant_row(const PlanWriter *writer, const Node *node) {
    if (node_get_opcode(node) != OP_Const) return;
    open_slot_row(writer, node->outputs, node->name->string);
    write_attr_field(writer, "shape_of", attrs_find(node->annotations, ANNOTATION_DTYPE));
    write_attr_field(writer, "value", attrs_find(node->attrs, "value"));
    json_write_close(writer->json.out, '}');
}

static void write_input_row(const PlanWriter *writer, const Node *node) {
    const Node *main = writer->plan.stages[STAGE_MAIN];
    if (node_get_opcode(node) != OP_Data || node->outer || node->scope != main->bodies) return;
    const Value *input = node_get_operand(main, (size_t)attrs_get_int(node->attrs, "index", 0));
    if (!input) return;
    open_slot_row(writer, node->outputs, input->name->string);
    json_encode_value_info_fields(&writer->json, &input->info);
    write_attr_field(writer, "default", attrs_find(input->node->attrs, "default"));
    json_write_close(writer->json.out, '}');
}

static void write_output_rows(const PlanWriter *writer, const Node *node) {
    const Node *output = writer->plan.graph->root->output;
    for (uint32_t i = 0; node == writer->plan.stages[STAGE_MAIN]->bodies->output && i < node->operand_count;
         i++) {
        const Value *result = node_get_operand(node, i);
        const Input *declared = i < output->operand_count ? &output->inputs[i] : nullptr;
        open_slot_row(writer, result,
                      attrs_get_string(result->node->annotations, ANNOTATION_TENSOR, result->name->string));
        if (declared)
            json_encode_value_info_fields(&writer->json,
                                          declared->info ? declared->info : &declared->value->info);
        json_write_close(writer->json.out, '}');
    }
}

static void write_buffer_row(const PlanWriter *writer, const Node *node) {
    if (node_get_opcode(node) != PB_Alloc || !attrs_find(node->annotations, ANNOTATION_OFFSET)) return;
    open_row(writer);
    json_write_string_field(writer->json.out, ANNOTATION_TENSOR,
                            attrs_get_string(node->annotations, ANNOTATION_TENSOR, node->name->string));
    write_attr_field(writer, ANNOTATION_OFFSET, attrs_find(node->annotations, ANNOTATION_OFFSET));
    write_attr_field(writer, ANNOTATION_BYTES, attrs_find(node->annotations, ANNOTATION_BYTES));
    write_attr_field(writer, "alloc", attrs_find(node->annotations, ANNOTATION_ID));
    json_write_close(writer->json.out, '}');
}

static void write_table(const PlanWriter *writer, const char *key, Nodes nodes,
                        void (*write_rows)(const PlanWriter *, const Node *)) {
    json_write_newline(writer->json.out, 0);
    json_write_open_field(writer->json.out, key, '[');
    EACH (node, nodes) write_rows(writer, *node);
    json_write_close(writer->json.out, ']');
}

static void write_totals(const PlanWriter *writer) {
    int64_t workspace_size = 0, stream_count = 1, event_count = 0, end;
    EACH (instruction, writer->plan.instructions) {
        const Attrs *annotations = (*instruction)->annotations;
        int64_t offset = attrs_get_int(annotations, ANNOTATION_OFFSET, -1),
                event = attrs_get_int(annotations, ANNOTATION_EVENT, -1);
        if (offset >= 0 && !ckd_add(&end, offset, attrs_get_int(annotations, ANNOTATION_BYTES, 0)))
            workspace_size = MAX(workspace_size, end);
        stream_count = MAX(stream_count, plan_get_stream(*instruction) + 1);
        if (event >= event_count && event < INT64_MAX) event_count = event + 1;
    }
    json_write_integer_field(writer->json.out, "arena_bytes", workspace_size);
    json_write_integer_field(writer->json.out, "streams", stream_count);
    json_write_integer_field(writer->json.out, "events", event_count);
}

bool plan_export_tables(Graph *graph, Rope *out, Error *error) {
    PlanWriter writer = {
        .json = {.out = out->buffer, .weights = &graph->weights, .scratch = out->arena, .payloads = out},
        .first_slots = NEW_ARRAY(out->arena, int64_t, graph->nodes.count)};
    TRY(plan_open_scheduled(graph, out->arena, &writer.plan, error));
    json_write_open(out->buffer, '{');
    json_write_integer_field(out->buffer, "slots", assign_slots(&writer));
    write_totals(&writer);
    json_encode_scope_fields(&writer.json, graph->root->info, false);
    json_write_newline(out->buffer, 0);
    json_write_open_field(out->buffer, "start", '{');
    for (int stage = 0; stage < STAGE_COUNT; stage++)
        write_attr_field(&writer, stage_names[stage],
                         attrs_find(writer.plan.stages[stage]->annotations, ANNOTATION_START));
    json_write_close(out->buffer, '}');
    write_table(&writer, "feeds", writer.nodes, write_feed_row);
    write_table(&writer, "inputs", writer.nodes, write_input_row);
    write_table(&writer, "outputs", writer.nodes, write_output_rows);
    write_table(&writer, "buffers", writer.plan.instructions, write_buffer_row);
    write_table(&writer, "kernels", writer.plan.instructions, write_instruction_row);
    write_table(&writer, "constants", writer.nodes, write_constant_row);
    json_write_close(out->buffer, '}');
    buffer_append_char(out->buffer, '\n');
    return true;
}
