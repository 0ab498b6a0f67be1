#include "rewrite/scan_ranks.h"

#include "ir/order.h"

// Returns the declaration that an export writes for the output `port`.
static const ValueInfo *get_declaration(const Input *port) {
    return port->info ? port->info : &port->value->info;
}

static bool has_undeclared_rank(const Input *port) {
    const Type *type = get_declaration(port)->type;
    return !type || (type->kind == TYPE_TENSOR && type->rank < 0);
}

static void declare_rank(Graph *graph, Input *port) {
    const AbstractValue *inferred = abstract_value_get(port->value);
    if (inferred->kind != TYPE_TENSOR || !inferred->dtype || inferred->rank < 0) return;
    ValueInfo info = *get_declaration(port);
    Type type = {.kind = TYPE_TENSOR,
                 .dtype = inferred->dtype,
                 .rank = inferred->rank,
                 .dims = NEW_ARRAY(graph->arena, Dim, inferred->rank),
                 .passthrough_fields = info.type ? info.type->passthrough_fields : (Bytes){}};
    info.type = CLONE(graph->arena, &type, 1);
    if (port->info)
        input_set_info(port, CLONE(graph->arena, &info, 1));
    else
        value_set_info(port->value, info);
}

// Functions are analysed apart from any call, because a declaration must hold for all of them.
static Analysis *analyse_graph(PassRun *run) {
    Analysis *analysis = pass_begin_analysis(run, run->arena);
    analysis_infer_scope(analysis, run->graph->root);
    Scopes functions = graph_list_functions(run->graph, run->arena);
    EACH (function, functions) {
        analysis_clear_scope(analysis, *function);
        analysis_infer_scope(analysis, *function);
    }
    return analysis;
}

void scan_ranks_declare(PassRun *run, Analysis *analysis) {
    edit_log_set_rule(run->graph, "scan-output-rank", true);
    EACH (entry, run->graph->scopes) {
        const Scope *body = *entry;
        if (!body || !body->owner || node_get_opcode(body->owner) != OP_Scan) continue;
        for (uint32_t i = 0; i < body->output->operand_count; i++) {
            if (!has_undeclared_rank(&body->output->inputs[i])) continue;
            if (!analysis) analysis = analyse_graph(run);
            declare_rank(run->graph, &body->output->inputs[i]);
        }
    }
}
