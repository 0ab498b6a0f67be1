"""Runs models in a stock ONNX Runtime, which Node.js cannot give a custom-operator library.

Standard input is a JSON array of tasks, each with "model", "feeds", and optionally "library", "threads", "optimize" and
"runs". A tensor is {"type", "dims", "data"}, with its data in base64. Standard output has, for each task, a result
for each feed: {"outputs"} or {"error"}, or with "runs" the best time of that many as {"ms"}.
"""

import base64
import json
import sys
import time
from typing import Any

import numpy as np
import onnxruntime


def create_session(task: dict[str, Any]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = task.get("threads", 1), 4
    if not task.get("optimize"):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Each tensor is then an allocation of its own, whose bounds AddressSanitizer knows.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    if "library" in task:
        options.register_custom_ops_library(task["library"])
    return onnxruntime.InferenceSession(task["model"], options)


def run_feed(session: onnxruntime.InferenceSession, feed: dict[str, Any], run_count: int) -> dict[str, Any]:
    arrays = {
        name: np.frombuffer(base64.b64decode(tensor["data"]), tensor["type"]).reshape(tensor["dims"]).copy()
        for name, tensor in feed.items()
    }
    durations = []
    for _ in range(run_count):
        start = time.perf_counter()
        session.run(None, arrays)
        durations.append(time.perf_counter() - start)
    if durations:
        return {"ms": 1000 * min(durations)}
    try:
        results = session.run(None, arrays)
    except Exception as error:
        return {"error": str(error)}
    return {
        "outputs": {
            port.name: {"type": str(array.dtype), "dims": array.shape, "data": base64.b64encode(array.tobytes()).decode()}
            for port, array in zip(session.get_outputs(), results)
        }
    }


def run_task(task: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        session = create_session(task)
    except Exception as error:
        return [{"error": str(error)}]
    return [run_feed(session, feed, task.get("runs", 0)) for feed in task["feeds"]]


json.dump([run_task(task) for task in json.load(sys.stdin)], sys.stdout)
