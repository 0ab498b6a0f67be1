// Random valid graphs with many redundant nodes for simplify to remove. Sizes that depend on a symbol are only read at
// run time, so a graph runs at any positive value of its symbols.
import {
  makeConstant,
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  Random,
} from './graphs.mjs';

// A size is a number, or a string that denotes a size that depends on the symbols.
export const isStatic = (size) => typeof size === 'number';

export class GraphBuilder {
  steps = steps;

  constructor(random, opset, tensors, counter = { next: 0 }) {
    Object.assign(this, { random, opset, tensors: [...tensors], counter, nodes: [] });
  }

  addNode(createNode) {
    this.nodes.push(createNode(`n${this.counter.next++}`));
    return this.nodes.at(-1).name;
  }

  addOp(op, inputs, attrs) {
    return this.addNode((name) => makeNode(name, op, inputs, attrs));
  }

  addInt64Constant(values) {
    return this.addNode((name) => makeInt64Vector(name, values));
  }

  addFloatConstant(shape, low, high) {
    return this.addNode((name) =>
      makeConstant(
        name,
        this.random.nextFloats(
          shape.reduce((a, b) => a * b, 1),
          low,
          high,
        ),
        shape,
      ),
    );
  }

  // Adds an operator whose list attribute became an input in opset `since`.
  addListOperator(op, input, attr, since, values, attrs) {
    return this.opset < since
      ? this.addOp(op, [input], { ...attrs, [attr]: values })
      : this.addOp(op, [input, this.addInt64Constant(values)], attrs);
  }

  pickAxis(shape, extra = 0) {
    const axis = this.random.nextInteger(0, shape.length + extra - 1);
    return [axis, this.random.nextBoolean(0.4) && this.opset >= 11 ? axis - shape.length - extra : axis];
  }

  // Adds one size as a vector, computed as exporters compute it.
  addAxisSize({ name }, axis) {
    const index = this.addNode((nodeName) => makeScalar(nodeName, axis, 'int64'));
    return this.addListOperator(
      'Unsqueeze',
      this.addOp('Gather', [this.addOp('Shape', [name]), index]),
      'axes',
      13,
      [0],
    );
  }

  addAxisSizes(x) {
    return x.shape.map((size, axis) =>
      isStatic(size) && this.random.nextBoolean(0.5) ? this.addInt64Constant([size]) : this.addAxisSize(x, axis),
    );
  }

  createSize(size) {
    return isStatic(size) ? size : `s${this.counter.next++}`;
  }

  addRandomNodes(count, depth) {
    for (let addedCount = 0; addedCount < count;) {
      const x = this.random.nextBoolean(0.75) ? this.tensors.at(-1) : this.random.pickItem(this.tensors);
      const result = this.random.pickItem(Object.values(this.steps))(this, x, depth);
      if (result) addedCount += 1;
      if (result) this.tensors.push({ name: result[0], shape: result[1] });
    }
  }
}

export const replaceAxis = (shape, axis, ...sizes) => [...shape.slice(0, axis), ...sizes, ...shape.slice(axis + 1)];
export const pickTensorOfSameShape = (b, x) =>
  b.random.pickItem(b.tensors.filter(({ shape }) => String(shape) === String(x.shape)));

// Each takes a tensor and returns the name and shape of a new tensor, or undefined if the step does not apply.
export const steps = {
  addUnaryOperator: (b, x) => [
    b.addOp(b.random.pickItem(['Identity', 'Relu', 'Neg', 'Tanh', 'Abs', 'Dropout']), [x.name]),
    x.shape,
  ],
  addBinaryOperator: (b, x) => [
    b.addOp(b.random.pickItem(['Add', 'Sub', 'Max']), [x.name, pickTensorOfSameShape(b, x).name]),
    x.shape,
  ],
  addScalarOperator: (b, x) => {
    const value = b.addNode((name) => makeScalar(name, b.random.pickItem([1, 1, 2, 0.5, 0.3, -1])));
    return [b.addOp(b.random.pickItem(['Add', 'Sub', 'Mul', 'Div']), [x.name, value]), x.shape];
  },
  addPerAxisOperator: (b, x) => {
    const [axis] = b.pickAxis(x.shape);
    if (!isStatic(x.shape[axis])) return;
    const values = b.addFloatConstant([x.shape[axis], ...x.shape.slice(axis + 1).fill(1)], 0.5, 1.5);
    return [b.addOp(b.random.pickItem(['Add', 'Sub', 'Mul']), b.random.shuffleItems([x.name, values])), x.shape];
  },
  // ONNX Runtime loses the result of a redundant Cast that a branch reads, so a Neg follows.
  addCast: (b, x) => [
    b.addOp('Neg', [b.addOp('Cast', [b.addOp('Cast', [x.name], { to: b.random.pickItem([1, 11]) })], { to: 1 })]),
    x.shape,
  ],
  addTranspose: (b, x) => {
    const perm = b.random.shuffleItems(x.shape.map((_, axis) => axis));
    return [b.addOp('Transpose', [x.name], { perm }), perm.map((axis) => x.shape[axis])];
  },
  addUnsqueeze: (b, x) => {
    const [axis, axisAttribute] = b.pickAxis(x.shape, 1);
    if (x.shape.length < 5)
      return [
        b.addListOperator('Unsqueeze', x.name, 'axes', 13, [axisAttribute]),
        [...x.shape.slice(0, axis), 1, ...x.shape.slice(axis)],
      ];
  },
  addSqueeze: (b, x) => {
    const [axis, axisAttribute] = b.pickAxis(x.shape);
    if (x.shape[axis] === 1 && x.shape.length > 1)
      return [b.addListOperator('Squeeze', x.name, 'axes', 13, [axisAttribute]), replaceAxis(x.shape, axis)];
  },
  mergeAxes: (b, x) => {
    const [axis] = b.pickAxis(x.shape);
    if (axis + 1 === x.shape.length) return;
    const [sizes, [p, q]] = [b.addAxisSizes(x), x.shape.slice(axis)];
    sizes.splice(
      axis,
      2,
      b.random.nextBoolean(0.5) ? b.addInt64Constant([-1]) : b.addOp('Mul', sizes.slice(axis, axis + 2)),
    );
    const shape = [
      ...x.shape.slice(0, axis),
      isStatic(p) && isStatic(q) ? p * q : b.createSize('new'),
      ...x.shape.slice(axis + 2),
    ];
    return [b.addOp('Reshape', [x.name, b.addOp('Concat', sizes, { axis: 0 })]), shape];
  },
  splitAxis: (b, x) => {
    const [axis] = b.pickAxis(x.shape);
    if (x.shape[axis] % 2 !== 0 || x.shape.length > 4) return;
    const sizes = b.addAxisSizes(x);
    const target = replaceAxis(
      sizes,
      axis,
      b.addInt64Constant([2]),
      b.addOp('Div', [sizes[axis], b.addInt64Constant([2])]),
    );
    return [
      b.addOp('Reshape', [x.name, b.addOp('Concat', target, { axis: 0 })]),
      replaceAxis(x.shape, axis, 2, x.shape[axis] / 2),
    ];
  },
  addExpand: (b, x) => {
    const axis = x.shape.indexOf(1);
    if (axis >= 0)
      return [
        b.addOp('Expand', [
          x.name,
          b.addOp('Concat', replaceAxis(b.addAxisSizes(x), axis, b.addInt64Constant([2])), { axis: 0 }),
        ]),
        replaceAxis(x.shape, axis, 2),
      ];
  },
  addSlice: (b, x) => {
    const [axis, axisAttribute] = b.pickAxis(x.shape);
    const size = x.shape[axis];
    const start = isStatic(size) ? b.random.nextInteger(0, size - 1) : 0;
    const end = isStatic(size) ? b.random.nextInteger(start + 1, size) : b.random.pickItem([2, 99]);
    const ends =
      end >= (isStatic(size) ? size : 99) && b.random.nextBoolean(0.5)
        ? b.addAxisSize(x, axis)
        : b.addInt64Constant([end]);
    const starts = b.addInt64Constant([isStatic(size) && b.random.nextBoolean(0.3) ? start - size : start]);
    return [
      b.addOp('Slice', [x.name, starts, ends, b.addInt64Constant([axisAttribute])]),
      replaceAxis(x.shape, axis, isStatic(size) ? end - start : b.createSize(size)),
    ];
  },
  reverseAxis: (b, x) => [
    b.addOp('Slice', [
      x.name,
      b.addInt64Constant([-1]),
      b.addInt64Constant([-(2 ** 40)]),
      b.addInt64Constant([b.pickAxis(x.shape)[1]]),
      b.addInt64Constant([-1]),
    ]),
    x.shape,
  ],
  addConcat: (b, x) => {
    const [axis, axisAttribute] = b.pickAxis(x.shape);
    if (x.shape.reduce((count, size) => count * (isStatic(size) ? size : 4), 1) > 500) return;
    return [
      b.addOp('Concat', [x.name, pickTensorOfSameShape(b, x).name], { axis: axisAttribute }),
      replaceAxis(x.shape, axis, isStatic(x.shape[axis]) ? 2 * x.shape[axis] : b.createSize('new')),
    ];
  },
  addGather: (b, x) => {
    const [axis, axisAttribute] = b.pickAxis(x.shape);
    const addIndex = () => b.addNode((name) => makeScalar(name, b.random.pickItem([0, -1]), 'int64'));
    if (x.shape.length > 1)
      return [b.addOp('Gather', [x.name, addIndex()], { axis: axisAttribute }), replaceAxis(x.shape, axis)];
  },
  addReduction: (b, x) => {
    const [axis, axisAttribute] = b.pickAxis(x.shape);
    const keepdims = x.shape.length > 1 ? b.random.nextInteger(0, 1) : 1;
    return [
      b.addListOperator('ReduceMean', x.name, 'axes', 18, [axisAttribute], { keepdims }),
      keepdims ? replaceAxis(x.shape, axis, 1) : replaceAxis(x.shape, axis),
    ];
  },
  addDenseLayer: (b, x) => {
    if (isStatic(x.shape.at(-1)))
      return [
        b.addOp('MatMul', [x.name, b.addFloatConstant([x.shape.at(-1), 4], -0.5, 0.5)]),
        [...x.shape.slice(0, -1), 4],
      ];
  },
  addConv: (b, x) => {
    if (x.shape.length !== 3 || !isStatic(x.shape[1])) return;
    const padded = b.addOp('Pad', [x.name, b.addInt64Constant([0, 0, 1, 0, 0, 1])], {
      mode: b.random.pickItem(['constant', 'edge']),
    });
    const result = b.addOp('Conv', [padded, b.addFloatConstant([2, x.shape[1], 3], -0.5, 0.5)]);
    return [
      b.addOp('BatchNormalization', [
        result,
        b.addFloatConstant([2]),
        b.addFloatConstant([2]),
        b.addFloatConstant([2]),
        b.addFloatConstant([2], 0.5, 2),
      ]),
      replaceAxis(x.shape, 1, 2),
    ];
  },
  addBranch: (b, x, depth) => {
    if (depth === 0) return;
    const createBranch = () => {
      const inner = new b.constructor(b.random, b.opset, b.tensors, b.counter);
      inner.addRandomNodes(3, depth - 1);
      return makeGraph([], inner.nodes, [inner.addOp('Identity', [pickTensorOfSameShape(inner, x).name])]);
    };
    const condition = b.random.nextBoolean(0.5)
      ? 'flag'
      : b.addOp('Greater', [b.addAxisSize(x, b.pickAxis(x.shape)[0]), b.addInt64Constant([2])]);
    const chosen = b.random.nextBoolean(0.3) ? b.addOp('Not', [condition]) : condition;
    return [b.addNode((name) => makeIfNode(name, chosen, createBranch(), createBranch())), x.shape];
  },
};

export function createRandomGraph(seed, size = 25) {
  const random = new Random(seed);
  const opset = random.pickItem([11, 13, 17, 21]);
  const inputs = [
    makeTensor('x', [random.pickItem(['n', 2]), 4, random.pickItem(['m', 3, null])]),
    makeTensor('z', ['m', 2, 4]),
  ];
  const builder = new GraphBuilder(
    random,
    opset,
    inputs.map(({ name, shape }) => ({ name, shape: shape.map((known) => known ?? 'unnamed') })),
  );
  builder.addRandomNodes(size, 2);
  const producedNames = builder.tensors.slice(inputs.length).map(({ name }) => name);
  const outputs = new Set([producedNames.at(-1), ...producedNames.filter(() => random.nextBoolean(0.15))]);
  return makeGraph([...inputs, makeTensor('flag', [], 'bool')], builder.nodes, [...outputs], { opset });
}

export const listSeeds = (defaultCount) =>
  Array.from({ length: Number(process.env.PASSBOOK_SEEDS ?? defaultCount) }, (_, i) => i + 1);
