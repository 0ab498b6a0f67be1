// Random graphs for edge cases: old opsets, sequences, Scan, Clip, normalisations, int32 size arithmetic, extreme
// constants, one symbol for sizes that differ, and bodies that would fail if they were executed.
// ONNX Runtime rejects some of these graphs, and some feeds of the others, so a test first runs the original.
import { makeGraph, makeIfNode, makeNode, makeScalar, makeTensor, Random } from './graphs.mjs';
import { GraphBuilder, isStatic, pickTensorOfSameShape, replaceAxis, steps } from './random-graph.mjs';
import { createFeed } from './runtime.mjs';

const [FLOAT32, INT32, INT64, FLOAT16, FLOAT64] = [1, 6, 7, 10, 11];
const OPSETS = [7, 8, 9, 10, 11, 12, 13, 17, 18, 21, 23];
const FLOAT32_MAX = 3.4028234663852886e38;

class EdgeBuilder extends GraphBuilder {
  steps = edgeSteps;

  addScalar(value, dtype) {
    return this.addNode((name) => makeScalar(name, value, dtype));
  }

  createBody(...tensors) {
    return new EdgeBuilder(this.random, this.opset, [...this.tensors, ...tensors], this.counter);
  }

  // Returns `x` through a Reshape to its own shape, which hides its sizes from ONNX Runtime's inference.
  hideSizes(x) {
    const sizes = x.shape.map((_, axis) => this.addAxisSize(x, axis));
    return this.addOp('Reshape', [x.name, this.addOp('Concat', sizes, { axis: 0 })]);
  }

  // Returns a tensor equal to `values` that is computed from the size of the input "fixed", which is 2.
  computeInts(values) {
    const two = this.addAxisSize({ name: 'fixed' }, 0);
    return this.addOp('Div', [this.addOp('Mul', [this.addInt64Constant(values), two]), two]);
  }
}

// Returns a step that applies only from `minOpset` on.
const requireOpset = (minOpset, applyStep) => (b, x, depth) =>
  b.opset >= minOpset ? applyStep(b, x, depth) : undefined;

function addClip(b, input, min, max) {
  if (b.opset < 11)
    return b.addOp('Clip', [input], { min: { type: 'float', value: min }, max: { type: 'float', value: max } });
  return b.addOp('Clip', [input, b.random.nextBoolean(0.2) ? '' : b.addScalar(min), b.addScalar(max)]);
}

function addNormalisation(b, x) {
  const width = x.shape.at(-1);
  if (!isStatic(width)) return;
  const addMean = (input) => b.addListOperator('ReduceMean', input, 'axes', 18, [x.shape.length - 1]);
  const centred = b.random.nextBoolean(0.7) ? b.addOp('Sub', [x.name, addMean(x.name)]) : x.name;
  const square = b.random.nextBoolean(0.7)
    ? b.addOp('Pow', [centred, b.addScalar(2)])
    : b.addOp('Mul', [centred, centred]);
  let result = b.addOp('Div', [centred, b.addOp('Sqrt', [b.addOp('Add', [addMean(square), b.addScalar(0.1)])])]);
  for (const op of ['Mul', 'Add'])
    if (b.random.nextBoolean(0.7)) result = b.addOp(op, [result, b.addFloatConstant([width])]);
  return [result, x.shape];
}

// The product overflows int32 from a size of 2 or 3 on.
function addInt32SizeArithmetic(b, x) {
  const size = b.addOp('Cast', [b.addAxisSize(x, b.pickAxis(x.shape)[0])], { to: INT32 });
  const product = b.addOp('Mul', [size, b.addScalar(b.random.pickItem([2, 2 ** 30, 10 ** 9]), 'int32')]);
  const widened = b.addOp('Cast', [b.addOp('Add', [product, b.addScalar(1, 'int32')])], { to: INT64 });
  const isNegative = b.addOp('Less', [widened, b.addScalar(0, 'int64')]);
  return [b.addOp('Where', [isNegative, b.addOp('Neg', [x.name]), x.name]), x.shape];
}

function addUnbind(b, x) {
  const [axis, axisAttribute] = b.pickAxis(x.shape);
  if (x.shape.length < 2) return;
  const keepdims = b.random.nextInteger(0, 1);
  const split = b.random.nextBoolean(0.5) ? [b.addScalar(1, 'int64')] : [];
  const sequence = b.addOp('SplitToSequence', [x.name, ...split], { axis: axisAttribute, keepdims });
  const item = b.addOp('SequenceAt', [sequence, b.addScalar(b.random.pickItem([0, -1]), 'int64')]);
  return [item, keepdims ? replaceAxis(x.shape, axis, 1) : replaceAxis(x.shape, axis)];
}

// Returns `x` and a tensor of its shape, stacked on a new first axis.
function addStack(b, x) {
  const sequence = b.addOp('SequenceInsert', [
    b.addOp('SequenceConstruct', [x.name]),
    pickTensorOfSameShape(b, x).name,
  ]);
  return b.addOp('ConcatFromSequence', [sequence], { axis: 0, new_axis: 1 });
}

// The body declares no rank, and ONNX Runtime infers one only from its Reshape.
function addScan(b, x, depth) {
  if (depth === 0 || x.shape.length > 3) return;
  const row = { name: `row${b.counter.next++}`, shape: x.shape };
  const body = b.createBody(row);
  const target = x.shape.map((size) => (isStatic(size) ? size : 0));
  body.tensors.push({ name: body.addOp('Reshape', [row.name, body.addInt64Constant(target)]), shape: x.shape });
  body.addRandomNodes(2, depth - 1);
  const last = body.tensors.at(-1);
  if (last.shape.length > 4) return;
  const result = body.addOp('Tanh', [last.name]);
  const graphs = { body: makeGraph([makeTensor(row.name)], body.nodes, [makeTensor(result)]) };
  const rows = addStack(b, x);
  return [b.addNode((name) => makeNode(name, 'Scan', [rows], { num_scan_inputs: 1 }, { graphs })), [2, ...last.shape]];
}

// Each adds a node that is invalid for most shapes of `input`. `makeIntList` adds a tensor of integers.
const mismatchedOperators = [
  (b, input, makeIntList) => b.addOp('Reshape', [input, makeIntList([7, -1])]),
  (b, input, makeIntList) => b.addOp('Reshape', [input, makeIntList([0, 0, 0, 0, 1])]),
  (b, input, makeIntList) => b.addOp('Expand', [input, makeIntList([7])]),
  (b, input, makeIntList) => b.addOp('Tile', [input, makeIntList([1, 2])]),
  (b, input, makeIntList) => b.addOp('Add', [input, b.addOp('ConstantOfShape', [makeIntList([7])])]),
  (b, input) => b.addOp('Mul', [input, b.addFloatConstant([7])]),
  (b, input) => b.addOp('MatMul', [input, b.addFloatConstant([7, 2])]),
  (b, input) => b.addOp('Gemm', [input, b.addFloatConstant([4, 2]), b.addFloatConstant([2])]),
  (b, input) => b.addOp('Concat', [input, b.addFloatConstant([1, 7, 7])], { axis: 0 }),
  (b, input) => b.addOp('Transpose', [input], { perm: [3, 2, 1, 0] }),
  (b, input) => b.addOp('Softmax', [input], { axis: 3 }),
  (b, input) => b.addOp('Flatten', [input], { axis: 4 }),
  (b, input) => b.addOp('Conv', [input, b.addFloatConstant([2, 7, 1, 1])]),
  (b, input) => b.addOp('MaxPool', [input], { kernel_shape: [1, 1] }),
  (b, input) => b.addListOperator('Squeeze', input, 'axes', 13, [1]),
  (b, input) => b.addListOperator('Unsqueeze', input, 'axes', 13, [4]),
  (b, input) => b.addListOperator('ReduceMax', input, 'axes', 18, [3]),
  (b, input) => b.addListOperator('Split', input, 'split', 13, [7], { axis: 0 }),
  (b, input, makeIntList) => b.addOp('Gather', [input, makeIntList([7])], { axis: 1 }),
  (b, input, makeIntList) => b.addOp('Slice', [input, makeIntList([0]), makeIntList([1]), makeIntList([3])]),
  (b, input, makeIntList) => b.addOp('Pad', [input, makeIntList([0, 1, 0, 1])]),
  (b, input) =>
    b.addOp('Cast', [b.addOp('Gather', [b.addOp('Shape', [input]), b.addInt64Constant([3])])], { to: FLOAT32 }),
  (b, input) => b.addOp('Einsum', [input], { equation: 'ij->ji' }),
  (b, input) => b.addOp('DepthToSpace', [input], { blocksize: 2 }),
  (b, input) => b.addOp('BatchNormalization', [input, ...[0, 1, 2, 3].map(() => b.addFloatConstant([7]))]),
  (b, input) => b.addOp('InstanceNormalization', [input, b.addFloatConstant([7]), b.addFloatConstant([7])]),
  (b, input) => b.addOp('ConvTranspose', [input, b.addFloatConstant([7, 2, 1])]),
  (b, input) =>
    b.addOp('GRU', [input, b.addFloatConstant([1, 3, 7]), b.addFloatConstant([1, 3, 1])], { hidden_size: 1 }),
  (b, input) => b.addOp('Det', [input]),
  (b, input) => b.addOp('Resize', [input, b.addFloatConstant([0]), b.addFloatConstant([2], 1, 2)]),
  (b, input) => b.addOp('Where', ['flag', input, b.addFloatConstant([7])]),
  (b, input, makeIntList) => b.addOp('GatherND', [input, makeIntList([0, 0, 0, 0])]),
  (b, input, makeIntList) =>
    b.addOp('Slice', [input, makeIntList([0]), makeIntList([1]), makeIntList([0]), makeIntList([0])]),
  (b, input, makeIntList) => b.addOp('Reshape', [input, makeIntList([-1, -1])]),
  (b, _, makeIntList) => b.addOp('ConstantOfShape', [makeIntList([-2])]),
  (b, input, makeIntList) => b.addOp('TopK', [input, makeIntList([7])], {}),
];

// Returns a builder whose last node, a scalar, depends on a mismatched operator.
function createFailingBody(b, x) {
  const hidden = b.hideSizes(x);
  const body = b.createBody();
  const makeIntList = (values) => b.random.pickItem([b, body]).computeInts(values);
  const result = b.random.pickItem(mismatchedOperators)(body, hidden, makeIntList);
  if (body.nodes.at(-1).op === 'TopK') body.nodes.at(-1).outputs = [result, `${result}.indices`];
  body.addOp('ReduceSum', [result], { keepdims: 0 });
  return body;
}

// The input "never" is always fed false.
function addUntakenBranch(b, x, depth) {
  if (depth === 0) return;
  const [failing, taken] = [createFailingBody(b, x), b.createBody()];
  taken.addOp('Neg', [taken.addScalar(0.5)]);
  const bodies = [failing, taken].map(({ nodes }) => makeGraph([], nodes, [makeTensor(nodes.at(-1).name, [])]));
  return [b.addOp('Add', [x.name, b.addNode((name) => makeIfNode(name, 'never', ...bodies))]), x.shape];
}

function addEmptyLoop(b, x, depth) {
  if (depth === 0) return;
  const body = createFailingBody(b, x);
  const sum = body.nodes.at(-1).name;
  const inputs = [
    makeTensor(`${sum}.i`, [], 'int64'),
    makeTensor(`${sum}.condition`, [], 'bool'),
    makeTensor(`${sum}.state`, []),
  ];
  const outputs = [makeTensor(body.addOp('Identity', [inputs[1].name]), [], 'bool'), makeTensor(sum, [])];
  const graphs = { body: makeGraph(inputs, body.nodes, outputs) };
  const operands = [b.addScalar(2, 'int64'), 'never', b.addScalar(0.5)];
  return [b.addOp('Add', [x.name, b.addNode((name) => makeNode(name, 'Loop', operands, {}, { graphs }))]), x.shape];
}

// PyTorch's export of squeeze(-1), followed by a view that is valid only for the branch that does not squeeze.
function addConditionalSqueeze(b, x, depth) {
  const rank = x.shape.length;
  if (depth === 0 || rank < 2 || rank > 4 || isStatic(x.shape.at(-1))) return;
  const [squeezing, copying] = [b.createBody(), b.createBody()];
  squeezing.addListOperator('Squeeze', x.name, 'axes', 13, [rank - 1]);
  copying.addOp('Identity', [x.name]);
  const bodies = [squeezing, copying].map(({ nodes }) => makeGraph([], nodes, [makeTensor(nodes.at(-1).name)]));
  const chosen = b.addNode((name) => makeIfNode(name, 'never', ...bodies));
  const view = b.random.nextBoolean(0.5)
    ? b.addOp('Reshape', [chosen, b.addInt64Constant([...Array(rank).fill(0), 1])])
    : b.addListOperator('Unsqueeze', chosen, 'axes', 13, [rank]);
  return [view, [...x.shape, 1]];
}

const edgeSteps = {
  ...steps,
  // In a Reshape's target, a size that moves to another axis would copy that axis if it were 0.
  mergeAxes: (b, x) => (x.shape.slice(1).every(isStatic) ? steps.mergeAxes(b, x) : undefined),
  splitAxis: (b, x) => (x.shape.slice(1).every(isStatic) ? steps.splitAxis(b, x) : undefined),
  // ONNX Runtime does not reduce a negative axis of an empty tensor.
  addReduction: (b, x) => {
    const [axis] = b.pickAxis(x.shape);
    return [b.addListOperator('ReduceMean', x.name, 'axes', 18, [axis]), replaceAxis(x.shape, axis, 1)];
  },
  addExpand: requireOpset(8, steps.addExpand),
  addSlice: requireOpset(10, steps.addSlice),
  reverseAxis: requireOpset(10, steps.reverseAxis),
  addConv: requireOpset(11, steps.addConv),
  addBranch: requireOpset(9, steps.addBranch),
  sliceByAttributes: (b, x) => {
    if (b.opset < 10) return [b.addOp('Slice', [x.name], { starts: [0], ends: [99], axes: [0] }), x.shape];
  },
  addClip: (b, x) => {
    const [min, max] = b.random.pickItem([
      [-2, -1],
      [-1, 1],
      [0, 6],
      [0.5, 1],
    ]);
    return [addClip(b, b.addOp('Relu', [x.name]), min, max), x.shape];
  },
  scaleTwice: (b, x) => {
    const addScaling = (input) =>
      b.addOp(b.random.pickItem(['Mul', 'Div']), [input, b.addScalar(b.random.pickItem([3, 0.125, 4, 0.3, -1]))]);
    return [addScaling(addScaling(x.name)), x.shape];
  },
  roundByShifting: (b, x) => {
    if (!isStatic(x.shape.at(-1))) return;
    const [[product, shape], shift] = [steps.addDenseLayer(b, x), b.addScalar(1.5 * 2 ** 23)];
    return [b.addOp('Sub', [b.addOp('Add', [product, shift]), shift]), shape];
  },
  castThroughHalf: (b, x) => {
    const chain = [b.random.pickItem([FLOAT64, FLOAT16]), FLOAT16, FLOAT32];
    return [b.addOp('Neg', [chain.reduce((input, to) => b.addOp('Cast', [input], { to }), x.name)]), x.shape];
  },
  addSoftmax: (b, x) => [b.addOp('Softmax', [x.name], { axis: b.pickAxis(x.shape)[1] }), x.shape],
  addOtherSize: (b, x) => {
    const other = b.random.pickItem(b.tensors);
    return [
      b.addOp('Add', [x.name, b.addOp('Cast', [b.addAxisSize(other, b.pickAxis(other.shape)[0])], { to: FLOAT32 })]),
      x.shape,
    ];
  },
  addNormalisation,
  addInt32SizeArithmetic: requireOpset(9, addInt32SizeArithmetic),
  addUnbind: requireOpset(11, addUnbind),
  addStack: requireOpset(11, (b, x) => (x.shape.length < 4 ? [addStack(b, x), [2, ...x.shape]] : undefined)),
  addScan: requireOpset(11, addScan),
  addConditionalSqueeze: requireOpset(11, addConditionalSqueeze),
  addFailingBody: requireOpset(11, (b, x, depth) => b.random.pickItem([addUntakenBranch, addEmptyLoop])(b, x, depth)),
};

// The three sizes that the inputs call "n" are independent, and the feeds give them different values.
// `stepNames` restricts the steps; one of them must apply to any tensor at any opset of `opsets`.
export function createEdgeGraph(seed, { stepCount = 8, stepNames = Object.keys(edgeSteps), opsets = OPSETS } = {}) {
  const random = new Random(seed);
  const opset = random.pickItem(opsets);
  const sources = [
    { name: 'x', shape: [random.pickItem(['x.0', 2]), 4, random.pickItem(['x.2', 3])] },
    { name: 'z', shape: ['z.0', 2, 4] },
  ];
  const builder = new EdgeBuilder(random, opset, random.shuffleItems(sources));
  builder.steps = stepNames.map((name) => edgeSteps[name]);
  builder.addRandomNodes(stepCount, 2);
  const results = builder.tensors.slice(sources.length);
  const outputs = [...new Set([results.at(-1), random.pickItem(results)])].map(({ name }) => name);
  if (random.nextBoolean(0.3)) outputs.push(builder.addOp('Shape', [random.pickItem(results).name]));
  const inputs = [
    ...sources.map(({ name, shape }) =>
      makeTensor(
        name,
        shape.map((size) => (isStatic(size) ? size : 'n')),
      ),
    ),
    makeTensor('fixed', [2]),
    makeTensor('flag', [], 'bool'),
    makeTensor('never', [], 'bool'),
  ];
  return makeGraph(inputs, builder.nodes, outputs, { opset });
}

// Returns a feed for a graph of createEdgeGraph. `sizes` has the values of "x.0", "x.2" and "z.0".
export function createEdgeFeed(source, sizes, seed) {
  const inputs = source.inputs.map((input) => ({
    ...input,
    shape: input.shape.map((size) => (isStatic(size) ? size : null)),
  }));
  const feed = createFeed({ inputs }, sizes, seed);
  feed.never.data[0] = 0;
  return feed;
}

// Replaces about a third of the feed's floats by infinities, NaN and numbers near overflow or underflow.
export function insertExtremeValues(feed, seed) {
  const random = new Random(seed);
  const extremes = [Infinity, -Infinity, NaN, FLOAT32_MAX, -FLOAT32_MAX, 1e30, 1e-30, 70000, 0];
  for (const { data } of [feed.x, feed.z])
    for (const index of data.keys()) if (random.nextBoolean(0.3)) data[index] = random.pickItem(extremes);
  return feed;
}
