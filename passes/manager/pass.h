// The interface of a pass. A pass exports one Pass descriptor, which passes.def lists. Its `run` function
// edits a graph in memory through ir/edit.h, and depends on neither SQL, HTTP nor files.
#pragma once

#include "base/json_read.h"
#include "ir/delta.h"
#include "ir/edit.h"

typedef enum {
    PARAM_BOOL,
    PARAM_INTEGER,
    PARAM_STRING,
    PARAM_LIST,
    PARAM_OBJECT,
    PARAM_NODES,  // a selection, which the pass receives as a list of ids
    PARAM_NUMBER, // greater than 0
} ParamKind;

// The declaration of one parameter of a pass.
typedef struct {
    const char *name;           // its key in "params"
    ParamKind kind;             // its JSON type
    const char *summary;        // the help text
    const char *default_value;  // as JSON text; nullptr if there is none
    bool required;              // a request must set it
    int64_t min, max;           // the inclusive range of an integer
    const char *const *choices; // the allowed values of a string or of a list's items; ends with nullptr
} Param;

// The parameter of a pass that calls pass_should_keep_node(). The server runs the search that it requests.
#define MAX_ERROR_PARAM                                                                               \
    {.name = "max_error",                                                                             \
     .kind = PARAM_NUMBER,                                                                            \
     .summary = "The largest relative L2 error of an output on the profile's inputs. Nodes are left " \
                "unconverted until it is met."}

// The argument of a running pass.
typedef struct {
    Graph *graph;                       // the graph to edit
    Arena *arena;                       // freed when the pass ends
    const json_t *params;               // validated, with defaults filled in
    json_t *stats;                      // see pass_set_stat()
    json_t *remarks;                    // see pass_emit_remark()
    json_t *failed_nodes;               // see pass_report_failed_node()
    Error *error;                       // set by a pass that fails
    const struct SqlSelector *selector; // for selections inside a parameter
    bool dry_run;                       // nothing will be stored, so a pass may report more details
    unsigned analyses;                  // Pass.analyses
    struct Measurements *measurements;  // read through manager/measurements.h; may be nullptr
} PassRun;

// The analyses whose results a pass can depend on, as bits of a set.
typedef enum {
    ANALYSIS_SHAPES = 1, // dtypes, shapes and values; the pass also takes the parameter assume_equal_symbols
    ANALYSIS_LOAD_CHECKS = 2, // shapes, only to keep the result loadable: see rewrite/failing_nodes.h
} AnalysisFlag;

// The descriptor of a pass.
typedef struct {
    const char *name;          // the name in requests
    const char *summary;       // the help text
    const Param *params;       // ends with an entry without a name; may be nullptr
    bool (*run)(PassRun *run); // returns false after setting `run->error`
    bool is_exact;             // keeps the model's function, so that a profile's inputs remain valid after it
    bool accepts_plans;        // unless set, the runner rejects an execution graph

    // Checks the constraints that `params` cannot express and that need no graph. May be nullptr.
    bool (*check_params)(const json_t *params, Arena *arena, Error *error);
    bool can_undo_failure; // a failure leaves a graph whose logged edits can be undone
    // The run time is proportional to the size of the change, so a report omits the totals of a large graph.
    bool is_incremental;
    unsigned analyses; // the AnalysisFlag bits of the analyses that `run` uses
    // Returns the MeasurementFlag bits that `run` needs with `params`: see manager/measurements.h. May be
    // nullptr.
    unsigned (*get_measurement_needs)(const json_t *params);
} Pass;

// Each of these returns the parameter `name`, or false or 0 if it is absent.
bool pass_get_bool(const PassRun *run, const char *name);
int64_t pass_get_integer(const PassRun *run, const char *name);
double pass_get_number(const PassRun *run, const char *name);
// Returns the nodes that the PARAM_NODES parameter `name` selects and that still exist.
Nodes pass_get_nodes(const PassRun *run, const char *name);

// Starts a shape analysis of the graph in `arena`, for a pass that declares an analysis.
struct Analysis *pass_begin_analysis(const PassRun *run, Arena *arena);

// Sets the statistic `name` in the report of the run.
void pass_set_stat(PassRun *run, const char *name, int64_t value);
// Reports why the pass skipped a `node` that the user might expect it to change. Remarks beyond a limit are
// only counted.
void pass_emit_remark(PassRun *run, const Node *node, const char *format, ...) PRINTF_LIKE(3);
// Lists a node as a cause of the pass's failure. Unlike the error message, that list has no size limit.
void pass_report_failed_node(PassRun *run, uint32_t id, const char *name, const char *op_name,
                             const char *reason);
