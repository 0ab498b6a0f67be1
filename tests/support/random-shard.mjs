// Short random graphs for `shard`, from opset 7 on. Both inputs declare the shape [n, m, 4], and the feeds give
// them sizes that may be 0 or differ. Every step maps rank 3 to rank 3, but its sizes may be invalid for a feed.
import {
  countElements,
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
  Random,
} from './graphs.mjs';
import { ort } from './runtime.mjs';

const [FLOAT32, INT64, FLOAT16] = [1, 7, 10];

class Builder {
  nodes = [];

  constructor(context, tensors) {
    Object.assign(this, { context, random: context.random, opset: context.opset, tensors: [...tensors] });
  }

  createName() {
    return `t${this.context.nameCount++}`;
  }

  addNode(createNode) {
    const name = this.createName();
    this.nodes.push(createNode(name));
    return name;
  }

  addOperator(op, inputs, attrs, overrides) {
    return this.addNode((name) => makeNode(name, op, inputs, attrs, overrides));
  }

  addInts(...values) {
    return this.addNode((name) => makeInt64Vector(name, values));
  }

  addWeights(...shape) {
    return this.addNode((name) => makeWeights(name, shape));
  }

  // The entries of `lists` are attributes before `inputOpset`, and inputs from it on.
  addListOperator(op, x, inputOpset, lists, attrs) {
    if (this.opset < inputOpset) return this.addOperator(op, [x], { ...lists, ...attrs });
    return this.addOperator(op, [x, ...Object.values(lists).map((values) => this.addInts(...values))], attrs);
  }

  addReduction(op, x, axis) {
    return this.addListOperator(op, x, op === 'ReduceSum' ? 13 : 18, { axes: [axis] });
  }

  addCast(x, to) {
    return this.addOperator('Cast', [x], { to });
  }

  addTranspose(x, ...perm) {
    return this.addOperator('Transpose', [x], { perm });
  }

  addSize(x, axis) {
    return this.addOperator('Gather', [this.addOperator('Shape', [x]), this.addInts(axis)]);
  }

  // Entries of `target` are numbers or the names of size tensors.
  addReshape(x, ...target) {
    const parts = target.map((entry) => (typeof entry === 'number' ? this.addInts(entry) : entry));
    return this.addOperator('Reshape', [x, this.addOperator('Concat', parts, { axis: 0 })]);
  }

  // Makes the shapes of `operands` outputs of the graph, so that hasDefinedResult can check them.
  recordConcat(operands, axis) {
    this.context.concats.push({ axis, shapeNames: operands.map((name) => this.addOperator('Shape', [name])) });
    return operands;
  }

  pickTensor() {
    return this.random.pickItem(this.tensors);
  }

  pickAxis() {
    return this.random.nextInteger(0, 1);
  }

  // Applies `stepCount` random steps to `x`, and returns the result.
  addSteps(x, stepCount, choices = Object.values(steps)) {
    const targetLength = this.tensors.length + stepCount;
    let result = x;
    while (this.tensors.length < targetLength) {
      const next = this.random.pickItem(choices)(this, result);
      if (!next) continue;
      result = next;
      this.tensors.push(next);
    }
    return result;
  }

  // Returns the nodes and the result of a body that starts from `x`.
  createBody(x, choices) {
    const inner = new Builder(this.context, this.tensors);
    const result = inner.addOperator('Identity', [inner.addSteps(x, 2, choices)]);
    return [inner.nodes, makeTensor(result, [null, null, null])];
  }
}

const REDUCTIONS = ['Sum', 'Mean', 'Max', 'Min', 'Prod', 'L1', 'L2', 'SumSquare'].map((kind) => `Reduce${kind}`);

// A step returns undefined if the opset lacks its operators. These steps keep the shape, or broadcast it.
const broadcastingSteps = {
  addUnaryOperator: (b, x) => b.addOperator(b.random.pickItem(['Tanh', 'Neg']), [x]),
  addBinaryOperator: (b, x) =>
    b.addOperator(b.random.pickItem(['Add', 'Sub', 'Mul']), b.random.shuffleItems([x, b.pickTensor()])),
  addDenseLayer: (b, x) => b.addOperator('MatMul', [x, b.addWeights(4, 4)]),
  addCentering: (b, x) => b.addOperator('Sub', [x, b.addReduction(b.random.pickItem(REDUCTIONS), x, b.pickAxis())]),
  addExpand: (b, x) => b.opset >= 8 && b.addOperator('Expand', [x, b.addOperator('Shape', [b.pickTensor()])]),
};

const steps = {
  ...broadcastingSteps,
  addReduction: (b, x) => b.addReduction(b.random.pickItem(REDUCTIONS), x, b.pickAxis()),
  reduceFloat16: (b, x) =>
    b.addCast(b.addReduction(b.random.pickItem(REDUCTIONS), b.addCast(x, FLOAT16), b.pickAxis()), FLOAT32),
  reduceIntegers(b, x) {
    if (b.opset < 13) return;
    const indices = b.addOperator('ArgMax', [b.random.pickItem(['a', 'b'])], { axis: 2 });
    const op = b.random.pickItem(['ReduceSum', 'ReduceMean', 'ReduceMax']);
    return b.addOperator('Add', [x, b.addCast(b.addReduction(op, indices, b.pickAxis()), FLOAT32)]);
  },
  addGramMatrix(b, x) {
    const dtype = b.random.pickItem([FLOAT32, FLOAT16]);
    const [left, right] = [b.addTranspose(x, 0, 2, 1), b.pickTensor()].map((name) => b.addCast(name, dtype));
    return b.addCast(b.addOperator('MatMul', [left, right]), FLOAT32);
  },
  addGemm(b, x) {
    const rows = b.addOperator('Flatten', [x], { axis: 2 });
    return b.addReshape(b.addOperator('Gemm', [rows, rows, b.addWeights(4)], { transA: 1 }), 1, 4, 4);
  },
  addTranspose: (b, x) => b.addTranspose(x, 1, 0, 2),
  mergeAxes: (b, x) =>
    b.addOperator('Tanh', [b.random.nextBoolean(0.5) ? b.addReshape(x, -1, 1, 4) : b.addReshape(x, 1, -1, 4)]),
  copySizes: (b, x) => b.addReshape(b.addOperator('Neg', [b.addReshape(x, 0, 0, 2, 2)]), 0, 0, 4),
  addReshapeLike(b, x) {
    const batch = b.addSize(b.pickTensor(), 0);
    return b.addReshape(x, batch, b.random.nextBoolean(0.5) ? -1 : b.addSize(b.pickTensor(), 1), 4);
  },
  addConcat(b, x) {
    const axis = b.pickAxis();
    return b.addOperator('Concat', b.recordConcat(b.random.shuffleItems([x, b.pickTensor()]), axis), { axis });
  },
  addSlice(b, x) {
    const [starts, ends] = [[b.random.nextInteger(-2, 2)], [b.random.pickItem([-1, 2, 1000])]];
    return b.addListOperator('Slice', x, 10, { starts, ends, axes: [b.pickAxis()] });
  },
  addPad(b, x) {
    const pads = [0, 1, 2, 0, 1, 2].map((axis) => (axis < 2 ? b.random.nextInteger(0, 2) : 0));
    return b.addListOperator('Pad', x, 11, { pads }, { mode: b.random.pickItem(['constant', 'constant', 'edge']) });
  },
  addWindowOperator(b, x) {
    const [channelsFirst, attrs] = [b.addTranspose(x, 0, 2, 1), { kernel_shape: [3], pads: [1, 1] }];
    const op = b.random.pickItem(['Conv', 'ConvTranspose', 'MaxPool', 'AveragePool']);
    const inputs = op.startsWith('Conv') ? [channelsFirst, b.addWeights(4, 4, 3)] : [channelsFirst];
    return b.addTranspose(b.addOperator(op, inputs, attrs), 0, 2, 1);
  },
  addGlobalPool(b, x) {
    const op = b.random.pickItem(['GlobalAveragePool', 'GlobalMaxPool']);
    return b.addTranspose(b.addOperator(op, [b.addTranspose(x, 0, 2, 1)]), 0, 2, 1);
  },
  addUnbind(b, x) {
    if (b.opset < 11) return;
    const split = b.random.nextBoolean(0.5) ? [b.addNode((name) => makeScalar(name, 1, 'int64'))] : [];
    const items = b.addOperator('SplitToSequence', [x, ...split], { axis: b.pickAxis(), keepdims: 0 });
    const item = b.addOperator('SequenceAt', [items, b.addNode((name) => makeScalar(name, -1, 'int64'))]);
    return b.addOperator('Add', [item, b.pickTensor()]);
  },
  addStack(b, x) {
    if (b.opset < 11) return;
    const axis = b.pickAxis();
    const items = b.addOperator('SequenceConstruct', b.recordConcat([x, b.pickTensor()], axis));
    return b.addOperator('ConcatFromSequence', [items], { axis });
  },
  addBranch(b, x) {
    if (b.opset < 11) return;
    const condition = b.addOperator('Greater', [b.addSize(x, b.pickAxis()), b.addInts(2)]);
    const bodies = [0, 1].map(() => b.createBody(x, branchSteps));
    return b.addNode((name) => makeIfNode(name, condition, ...bodies.map(([nodes, y]) => makeGraph([], nodes, [y]))));
  },
  addLoop(b, x) {
    if (b.opset < 11) return;
    const [index, condition, state, nextCondition] = [0, 1, 2, 3].map(() => b.createName());
    const [nodes, result] = b.createBody(state, Object.values(broadcastingSteps));
    const body = makeGraph(
      [makeTensor(index, [], 'int64'), makeTensor(condition, [], 'bool'), makeTensor(state, [null, null, null])],
      [...nodes, makeNode(nextCondition, 'Identity', [condition])],
      [makeTensor(nextCondition, [], 'bool'), result],
    );
    const tripCount = b.addCast(
      b.addNode((name) => makeScalar(name, b.random.nextInteger(0, 2))),
      INT64,
    );
    return b.addOperator('Loop', [tripCount, '', x], {}, { graphs: { body } });
  },
};

const branchSteps = Object.keys(steps)
  .filter((name) => !['addBranch', 'addLoop', 'addConcat', 'addStack'].includes(name))
  .map((name) => steps[name]);

// ONNX Runtime accepts an empty Concat operand with any sizes, and leaves its range on the axis uninitialised.
function hasDefinedResult(concats, outputs) {
  return concats.every(({ axis, shapeNames }) => {
    const [left, right] = shapeNames.map((name) => [...outputs[name].data]);
    const areSizesEqual = left.every((size, index) => index === axis || size === right[index]);
    return areSizesEqual || [left, right].every((shape) => shape[axis] === 0n || !shape.includes(0n));
  });
}

function createFeed(random) {
  const pickSize = () => random.pickItem([0, 1, 2, 3, 5, 7]);
  const first = [pickSize(), pickSize(), 4];
  const second = first.map((size, axis) =>
    axis < 2 && random.nextBoolean(0.3) ? random.pickItem([1, pickSize()]) : size,
  );
  const [a, b] = random
    .shuffleItems([first, second])
    .map((shape) => new ort.Tensor('float32', Float32Array.from(random.nextFloats(countElements(shape))), shape));
  return { a, b };
}

// Returns the argument of assertShardedOutputsOnValidFeeds. Some of its feeds may be invalid for the graph.
export function createShardCase(seed) {
  const random = new Random(seed);
  const opset = random.pickItem([7, 9, 10, 11, 13, 14, 18, 21]);
  const concats = [];
  const builder = new Builder({ random, opset, nameCount: 0, concats }, ['a', 'b']);
  builder.tensors.push(builder.addOperator('Neg', ['b']));
  const result = builder.addSteps(builder.addOperator('Tanh', ['a']), random.nextInteger(1, 4));
  const inputs = ['a', 'b'].map((name) => makeTensor(name, ['n', 'm', 4]));
  const shapeOutputs = concats.flatMap(({ shapeNames }) => shapeNames);
  const axis = builder.pickAxis();
  return {
    source: makeGraph(inputs, builder.nodes, [makeTensor(result, [null, null, null]), ...shapeOutputs], { opset }),
    params: { devices: random.nextInteger(2, 4), axes: { a: axis, b: random.pickItem([axis, axis, 1 - axis, null]) } },
    feeds: Array.from({ length: 16 }, () => createFeed(random)),
    tolerance: JSON.stringify(builder.nodes).includes(`"to":${FLOAT16}`) ? 1e-2 : 1e-4,
    isDefined: (outputs) => hasDefinedResult(concats, outputs),
  };
}
