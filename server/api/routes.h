// The handlers of the route table in routes.c, grouped by the file that defines them. A handler writes its
// response into `handler->out` or sets a body, or fails with `handler->error` set.
#pragma once

#include "api/handler.h"

// api_description.c

// Returns the OpenAPI document.
[[nodiscard]] bool api_handle_openapi(HandlerContext *handler);
// Lists the passes and their parameters.
[[nodiscard]] bool api_handle_pass_list(HandlerContext *handler);

// server_status.c

// Reports whether the server accepts work.
[[nodiscard]] bool api_handle_health(HandlerContext *handler);
// Reports the actor and access level of the client.
[[nodiscard]] bool api_handle_session(HandlerContext *handler);
// Returns a run, with its progress if it is running.
[[nodiscard]] bool api_handle_run(HandlerContext *handler);
// Requests the cancellation of a run.
[[nodiscard]] bool api_handle_cancel(HandlerContext *handler);
// Returns metrics in the Prometheus text format.
[[nodiscard]] bool api_handle_metrics(HandlerContext *handler);

// paged_lists.c

// Lists the graphs.
[[nodiscard]] bool api_handle_graph_list(HandlerContext *handler);
// Lists the versions of a graph.
[[nodiscard]] bool api_handle_history(HandlerContext *handler);
// Lists the runs.
[[nodiscard]] bool api_handle_run_list(HandlerContext *handler);

// graph_writes.c

// Imports the request body as a new graph or version.
[[nodiscard]] bool api_handle_submit(HandlerContext *handler);
// Adds a version that equals an earlier one.
[[nodiscard]] bool api_handle_revert(HandlerContext *handler);
// Creates a graph from a version of another.
[[nodiscard]] bool api_handle_fork(HandlerContext *handler);
// Deletes a graph.
[[nodiscard]] bool api_handle_delete(HandlerContext *handler);

// run_passes.c

// Runs passes as one transaction.
[[nodiscard]] bool api_handle_passes(HandlerContext *handler);

// export_version.c

// Exports a version as a file.
[[nodiscard]] bool api_handle_export(HandlerContext *handler);

// diff_versions.c

// Returns the difference between two versions.
[[nodiscard]] bool api_handle_diff(HandlerContext *handler);

// inspect_graph.c

// Returns the interface and totals of a version.
[[nodiscard]] bool api_handle_summary(HandlerContext *handler);
// Describes the node with a given id, and its changes.
[[nodiscard]] bool api_handle_node(HandlerContext *handler);
// As api_handle_node, for a node with a given name.
[[nodiscard]] bool api_handle_blame(HandlerContext *handler);

// graph_outline.c

// Returns the scopes, nodes and edges of a version.
[[nodiscard]] bool api_handle_outline(HandlerContext *handler);

// tensor_statistics.c

// Returns the statistics of the tensors in a node's attributes.
[[nodiscard]] bool api_handle_statistics(HandlerContext *handler);

// integrity_check.c

// Verifies the database or one graph, and optionally replays the passes.
[[nodiscard]] bool api_handle_check(HandlerContext *handler);

// compare_versions.c

// Executes two versions, and compares their outputs.
[[nodiscard]] bool api_handle_compare(HandlerContext *handler);
// Finds the first version whose outputs differ.
[[nodiscard]] bool api_handle_bisect(HandlerContext *handler);

// profile_version.c

// Runs a version on inputs, and stores what it measured.
[[nodiscard]] bool api_handle_profile(HandlerContext *handler);

// pipelines.c

// Lists the pipelines.
[[nodiscard]] bool api_handle_pipeline_list(HandlerContext *handler);
// Stores the next version of a pipeline.
[[nodiscard]] bool api_handle_pipeline_save(HandlerContext *handler);
// Returns one version of a pipeline.
[[nodiscard]] bool api_handle_pipeline_get(HandlerContext *handler);
// Adds a version that retires the name of a pipeline.
[[nodiscard]] bool api_handle_pipeline_retire(HandlerContext *handler);
// Lists the versions of a pipeline.
[[nodiscard]] bool api_handle_pipeline_history(HandlerContext *handler);

// user_sql.c

// Executes a read-only query.
[[nodiscard]] bool api_handle_sql(HandlerContext *handler);

// page_files.c

// Serves a file of the browser page.
[[nodiscard]] bool api_handle_page_file(HandlerContext *handler);

// garbage_collection.c

// Deletes the unreferenced weights.
[[nodiscard]] bool api_handle_gc(HandlerContext *handler);
