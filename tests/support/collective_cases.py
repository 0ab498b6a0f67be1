"""Checks the operators of libpassbook_ort.so against NumPy, on one rank. usage: collective_cases.py LIBRARY CASE"""

import os
import sys
from functools import reduce

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

RANK, RANK_COUNT = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*INTEGER_DTYPES, "float16", "float32", "float64", "bool"]


def run_operator(op_type, x, vectors=(), cast_to=None, export_id="0" * 32, **attributes):
    """Runs one node. With `cast_to`, the node gets that element type, which NumPy lacks."""
    outer_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    constants = [np.array(vector, np.int64) for vector in vectors] + [np.array(0, np.float32)]
    initializers = [numpy_helper.from_array(value, f"c{index}") for index, value in enumerate(constants)]
    results = [] if op_type == "Send" else ["result"]
    node = helper.make_node(op_type, ["operand", *(value.name for value in initializers)], [*results, "token"], "node",
                            domain="passbook", rank=RANK, rank_count=RANK_COUNT, export_id=export_id, ordinal=0, **attributes)

    def convert(source, target, to):
        return helper.make_node("Cast", [source], [target], to=to) if cast_to else helper.make_node("Identity", [source], [target])

    def declare(name, element_type):
        return helper.make_tensor_value_info(name, element_type, None)

    nodes = [convert("x", "operand", cast_to), node, *(convert(name, "y", outer_type) for name in results)]
    outputs = [*(declare("y", outer_type) for _ in results), declare("token", TensorProto.FLOAT)]
    graph = helper.make_graph(nodes, "g", [declare("x", outer_type)], outputs, initializers,
                              value_info=[declare(name, cast_to or outer_type) for name in results])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("passbook", 1)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.register_custom_ops_library(sys.argv[1])
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def make_array(seed, shape, dtype):
    random = np.random.default_rng(seed)
    if dtype == "object":
        return np.array(["é" * size + "x" * (size % 3) for size in random.integers(0, 9, shape).flat], object).reshape(shape)
    if dtype in INTEGER_DTYPES:  # the whole range, so that sums and products wrap
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    return random.integers(*((0, 2) if dtype == "bool" else (-6, 7)), shape).astype(dtype)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def check_reductions():
    for dtype in DTYPES:
        parts = [make_array(rank, (3, 67), dtype) for rank in range(RANK_COUNT)]
        for name, function in {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}.items():
            assert_equal(run_operator("AllReduce", parts[RANK], reduction=name), reduce(function, parts))
    one_nan = np.where(np.arange(RANK_COUNT) == RANK, np.nan, 1).astype(np.float32)
    for name in ("max", "min"):
        assert np.isnan(run_operator("AllReduce", one_nan, reduction=name)).all()
    # Adding 1 to the first rank's value is lost unless the sum is accumulated in float32.
    for cast_to, large in ((TensorProto.FLOAT16, 2048), (TensorProto.BFLOAT16, 256)):
        actual = run_operator("AllReduce", np.array(1 if RANK else large, np.float32), cast_to=cast_to, reduction="sum")
        assert actual == large + RANK_COUNT - 1
    assert run_operator("AllReduce", np.zeros((0, 2), np.float32), reduction="sum").shape == (0, 2)


def check_row_exchanges():
    for seed, dtype in enumerate([*DTYPES, "object"] * 3):
        random = np.random.default_rng(seed)
        shape, axis = random.integers(0 if seed % 7 == 0 else 1, 7, 3), seed % 3
        whole = make_array(seed, shape, dtype)
        bounds = [0, *sorted(random.integers(0, shape[axis] + 1, RANK_COUNT - 1)), shape[axis]]
        own_rows = range(bounds[RANK], bounds[RANK + 1])
        x = whole.take(own_rows or range(min(shape[axis], 1)), axis)  # a rank without rows holds a padding row
        assert_equal(run_operator("AllGather", x, [bounds], axis=axis), whole)
        pads = [int(pad) for pad in random.integers(0, 3, 2)]
        padded = np.pad(whole, [pads if i == axis else (0, 0) for i in range(3)], constant_values="" if dtype == "object" else 0)
        starts, stops = np.sort(random.integers(0, padded.shape[axis] + 1, (2, RANK_COUNT)), 0)
        actual = run_operator("HaloExchange", x, [bounds, starts, stops], axis=axis, pad_before=pads[0], pad_after=pads[1])
        assert_equal(actual, padded.take(np.arange(starts[RANK], stops[RANK]), axis))


def check_transfers():
    narrow_types = (TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.INT4)
    cases = [((3, 5), dtype, None) for dtype in [*DTYPES, "object"]] + [((3, 5), "float32", to) for to in narrow_types]
    for shape, dtype, cast_to in [*cases, ((), "int64", None), ((2, 0), "float32", None), ((600, 1000), "float32", None)]:
        expected, own = (np.asarray(make_array(rank, shape, dtype)) for rank in (0, RANK))
        assert_equal(run_operator("RankBroadcast", own, cast_to=cast_to), expected)
        if RANK > 0:
            own = run_operator("Recv", np.empty(0, dtype), cast_to=cast_to, peer=RANK - 1)
        if RANK < RANK_COUNT - 1:
            run_operator("Send", own, cast_to=cast_to, peer=RANK + 1)
        assert_equal(own, expected)


x = np.ones(2, np.float32)
match sys.argv[2]:
    case "operators":
        check_reductions()
        check_row_exchanges()
        check_transfers()
        print("checked")
    case "shapes":
        run_operator("AllReduce", np.ones((2, 3) if RANK else (3, 2), np.float32), reduction="sum")
    case "cycle":
        run_operator("Recv", x, export_id=str(min(RANK, 1)) * 32, peer=(RANK + 1) % RANK_COUNT)
    case "bounds":
        run_operator("AllGather", x, [[0, 2, 5]], axis=0)
