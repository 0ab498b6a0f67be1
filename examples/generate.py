"""Generates tokens greedily with a decoder that `shard` split with cut=tensor. Each MPI process runs one rank.

usage: mpirun -np DEVICES python generate.py DIRECTORY TOKEN_COUNT PROMPT_TOKEN...

DIRECTORY holds the unpacked `ranks` export. The inputs and outputs have the names that Hugging Face Optimum gives them.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from numpy.typing import NDArray

CACHE_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def open_session(model_path: Path) -> onnxruntime.InferenceSession:
    command = shutil.which("passbook") or sys.exit("passbook is not in $PATH")
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(Path(command).resolve().with_name("libpassbook_ort.so")))
    options.intra_op_num_threads = max(len(os.sched_getaffinity(0)) // int(os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"]), 1)
    return onnxruntime.InferenceSession(str(model_path), options)


def generate_tokens(session: onnxruntime.InferenceSession, prompt: list[int], token_count: int) -> Iterator[int]:
    # The rank's file declares only its own heads, in the shape [batch, heads, past, head_size].
    caches: dict[str, NDArray[np.generic]] = {
        port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), CACHE_DTYPES[port.type])
        for port in session.get_inputs()
        if port.name.startswith("past_key_values")
    }
    output_names = ["logits", *(name.replace("past_key_values", "present") for name in caches)]
    new_tokens, length = prompt, len(prompt)
    for _ in range(token_count):
        inputs = caches | {
            "input_ids": np.array([new_tokens], np.int64),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - len(new_tokens), length, dtype=np.int64)[None],
        }
        logits, *presents = session.run(output_names, {port.name: inputs[port.name] for port in session.get_inputs()})
        caches = dict(zip(caches, presents))
        # Every rank has the same logits, so all choose the same token.
        new_tokens, length = [int(logits[0, -1].argmax())], length + 1
        yield new_tokens[0]


def main() -> None:
    if len(sys.argv) < 4 or "OMPI_COMM_WORLD_RANK" not in os.environ:
        sys.exit(__doc__)
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    session = open_session(Path(sys.argv[1], f"rank{rank}.onnx"))
    tokens = list(generate_tokens(session, [int(token) for token in sys.argv[3:]], int(sys.argv[2])))
    if rank == 0:
        print(*tokens)


if __name__ == "__main__":
    main()
