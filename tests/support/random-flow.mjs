// Random graphs with parallel paths, control edges, random stream assignments, and nested control flow. Every float
// tensor has the input's shape. ONNX has no Case or While, so `asOnnx` expresses them with If and Loop.
import {
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
  Random,
} from './graphs.mjs';

class ControlFlowBuilder {
  nodes = [];

  constructor(shared, tensors, depth) {
    Object.assign(this, { shared, random: shared.random, tensors: [...tensors], depth, made: [] });
  }

  createName() {
    return `n${this.shared.next++}`;
  }

  addNode(node) {
    this.nodes.push(node);
    return node.outputs?.at(-1) ?? node.name;
  }

  addOp(op, inputs, attrs, overrides) {
    return this.addNode(makeNode(this.createName(), op, inputs, attrs, overrides));
  }

  pickTensor() {
    return this.random.pickItem(this.random.nextBoolean(0.5) ? this.tensors.slice(-3) : this.tensors);
  }

  // Returns a builder for a body, filled with random nodes. Its result is sometimes a forwarded input or capture.
  createNestedBuilder(...inputs) {
    const inner = new ControlFlowBuilder(this.shared, [...this.tensors, ...inputs], this.depth - 1);
    inner.addRandomNodes(this.random.nextInteger(0, 5));
    return inner;
  }

  addResult() {
    return this.addOp('Identity', [this.pickTensor()]);
  }

  createBranch() {
    const inner = this.createNestedBuilder();
    return makeGraph([], inner.nodes, [inner.addResult()]);
  }

  addRandomNodes(count) {
    for (let i = 0; i < count; i++) {
      const applyStep = this.random.pickItem(this.depth && this.random.nextBoolean(0.25) ? flows : steps);
      this.tensors.push(applyStep(this));
      const last = this.nodes.at(-1);
      if (this.made.length && this.random.nextBoolean(0.15)) last.after = [this.random.pickItem(this.made)];
      if (this.shared.pinsStreams && this.random.nextBoolean(0.5))
        last.marks = { stream: this.random.nextInteger(0, 3) };
      this.made.push(last.name);
    }
  }
}

const steps = [
  (b) => b.addOp(b.random.pickItem(['Tanh', 'Neg', 'Sigmoid']), [b.pickTensor()]),
  (b) => b.addOp(b.random.pickItem(['Add', 'Sub', 'Max']), [b.pickTensor(), b.pickTensor()]),
  (b) => b.addOp('Add', [b.pickTensor(), b.pickTensor()]),
  (b) =>
    b.addOp('MatMul', [b.pickTensor(), b.addOp('Neg', [b.addNode(makeWeights(b.createName(), [4, 4], -0.5, 0.5))])]),
  (b) =>
    b.addOp('Reshape', [
      b.addOp('Reshape', [b.pickTensor(), b.addNode(makeInt64Vector(b.createName(), [-1]))]),
      b.addOp('Shape', [b.pickTensor()]),
    ]),
  (b) => b.addOp('Div', [b.pickTensor(), b.addOp('Cast', [b.addOp('Size', [b.pickTensor()])], { to: 1 })]),
  (b) =>
    b.addOp('Sub', [
      b.pickTensor(),
      b.addOp('ReduceMax', [b.addOp('Concat', [b.pickTensor(), b.pickTensor(), b.pickTensor()], { axis: 0 })]),
    ]),
];

const declareCounter = (name) => makeTensor(name, [], 'int64');
const declareFloatTensor = (name) => makeTensor(name, [null, 4]);

function addCase(b) {
  const [name, index, bodies] = [
    b.createName(),
    b.random.pickItem(['k', 'turns']),
    [b.createBranch(), b.createBranch(), b.createBranch()],
  ];
  if (!b.shared.asOnnx) return b.addNode(makeNode(name, 'Case', [index], {}, { graphs: { branches: bodies } }));
  const addIndexTest = (value) => {
    b.addNode(makeScalar(`${name}.${value}`, value, 'int64'));
    return b.addNode(makeNode(`${name}.is${value}`, 'Equal', [index, `${name}.${value}`]));
  };
  const rest = makeGraph([], [makeIfNode(`${name}.rest`, addIndexTest(1), bodies[1], bodies[2])], [`${name}.rest`]);
  return b.addNode(makeIfNode(name, addIndexTest(0), bodies[0], rest));
}

function createLoopBody(b, carried, results) {
  const inner = b.createNestedBuilder(carried);
  const outputs = Array.from({ length: results }, () => declareFloatTensor(inner.addResult()));
  return [inner.nodes, outputs];
}

function makeOnnxLoop(name, start, carried, [nodes, results], outputs) {
  const inputs = [declareCounter(`${name}.i`), makeTensor(`${name}.go`, [], 'bool'), declareFloatTensor(carried)];
  const body = makeGraph(
    inputs,
    [...nodes, makeNode(`${name}.on`, 'Identity', [`${name}.go`])],
    [makeTensor(`${name}.on`, [], 'bool'), ...results],
  );
  return makeNode(name, 'Loop', ['turns', '', start], {}, { graphs: { body }, outputs });
}

function addWhile(b) {
  const [name, start, carried] = [b.createName(), b.pickTensor(), b.createName()];
  const [nodes, results] = createLoopBody(b, carried, 1);
  if (b.shared.asOnnx) return b.addNode(makeOnnxLoop(name, start, carried, [nodes, results], [name]));
  const inputs = [declareCounter(`${name}.i`), declareFloatTensor(carried)];
  const cond = makeGraph(inputs, [makeNode(`${name}.on`, 'Less', [`${name}.i`, 'turns'])], [`${name}.on`]);
  const body = makeGraph(
    inputs,
    [...nodes, makeNode(`${name}.next`, 'Add', [`${name}.i`, 'one'])],
    [`${name}.next`, ...results],
  );
  return b.addNode(
    makeNode(name, 'While', ['zero', start], {}, { graphs: { cond, body }, outputs: [`${name}.turns`, name] }),
  );
}

function addLoop(b) {
  const [name, start, carried] = [b.createName(), b.pickTensor(), b.createName()];
  b.addNode(makeOnnxLoop(name, start, carried, createLoopBody(b, carried, 2), [name, `${name}.all`]));
  return b.addOp('Add', [name, b.addOp('ReduceSum', [b.addOp('Tanh', [`${name}.all`])], { keepdims: 0 })]);
}

function addScan(b) {
  const [name, state, slice] = [b.createName(), b.createName(), b.createName()];
  const axis = b.random.pickItem([0, 1, -1]);
  const axes = b.addNode(makeInt64Vector(b.createName(), [axis]));
  const scanned = b.addOp(
    'Concat',
    [b.addOp('Unsqueeze', [b.pickTensor(), axes]), b.addOp('Unsqueeze', [b.pickTensor(), axes])],
    {
      axis,
    },
  );
  const inner = b.createNestedBuilder(state, slice);
  const body = makeGraph([declareFloatTensor(state), declareFloatTensor(slice)], inner.nodes, [
    declareFloatTensor(inner.addOp('Add', [inner.pickTensor(), slice])),
    declareFloatTensor(inner.addResult()),
  ]);
  const attrs = {
    num_scan_inputs: 1,
    scan_input_axes: [axis],
    scan_input_directions: [b.random.nextInteger(0, 1)],
    scan_output_axes: [axis],
    scan_output_directions: [b.random.nextInteger(0, 1)],
  };
  b.addNode(
    makeNode(name, 'Scan', [b.pickTensor(), scanned], attrs, { graphs: { body }, outputs: [name, `${name}.all`] }),
  );
  return b.addOp('Sub', [name, b.addOp('Gather', [`${name}.all`, 'one'], { axis })]);
}

function addIf(b) {
  const condition = b.random.nextBoolean(0.5) ? 'flag' : b.addOp('Greater', ['turns', 'k']);
  return b.addNode(makeIfNode(b.createName(), condition, b.createBranch(), b.createBranch()));
}

const flows = [addIf, addCase, addWhile, addLoop, addScan];

export function createControlFlowGraph(seed, { asOnnx = false, size = 14 } = {}) {
  const random = new Random(seed);
  const inputs = [
    makeTensor('x', [random.pickItem([3, 3, 'n']), 4]),
    makeTensor('flag', [], 'bool'),
    declareCounter('k'),
    declareCounter('turns'),
  ];
  const builder = new ControlFlowBuilder({ random, asOnnx, next: 0, pinsStreams: random.nextBoolean(0.5) }, ['x'], 2);
  builder.addRandomNodes(size);
  const outputs = new Set([builder.tensors.at(-1), ...builder.tensors.slice(1).filter(() => random.nextBoolean(0.3))]);
  const nodes = [makeScalar('zero', 0, 'int64'), makeScalar('one', 1, 'int64'), ...builder.nodes];
  return makeGraph(inputs, nodes, [...outputs].map(declareFloatTensor), { opset: 17 });
}
