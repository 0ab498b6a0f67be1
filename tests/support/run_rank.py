"""Runs one rank of an export in a stock ONNX Runtime. usage: run_rank.py LIBRARY TASKS

TASKS is a JSON array with an object for each rank: "model" and "inputs" are paths, "runs" is the number of runs (1),
and "ending" is what the process does next: "raise", "sleep", or by default print its best time and its peak memory.
"""

import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
task = json.loads(sys.argv[2])[rank]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 4
options.register_custom_ops_library(sys.argv[1])
session = onnxruntime.InferenceSession(task["model"], options)
arrays = np.load(task["inputs"])
feed = {port.name: arrays[port.name] for port in session.get_inputs()}
if (manifest := Path(task["model"]).with_name("manifest.json")).exists():
    for name, part in json.loads(manifest.read_text())["ranks"][rank].get("slices", {}).items():
        if name in feed:
            feed[name] = feed[name].take(range(part["start"], part["stop"]), part["axis"])

durations = []
for _ in range(task.get("runs", 1)):
    start = time.perf_counter()
    session.run(None, feed)
    durations.append(time.perf_counter() - start)
if task.get("ending") == "raise":
    raise RuntimeError("the application failed")
if task.get("ending") == "sleep":
    time.sleep(3600)
peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
sys.stdout.write(json.dumps({"rank": rank, "ms": 1000 * min(durations, default=0), "peakMegabytes": peak_megabytes}) + "\n")
