// Random graphs whose declared sizes barely constrain the run-time sizes: one symbol denotes different sizes, and a
// size may be 0, or be 1 and broadcast. Each graph comes with the feed that it was generated for.
import { makeGraph, makeIfNode, makeInt64Vector, makeNode, makeScalar, makeTensor, Random } from './graphs.mjs';
import { createFeed } from './runtime.mjs';

const RUNTIME_SIZES = [0, 1, 1, 2, 2, 3, 3];
const broadcastSize = (a, b) => (a === 1 ? b : a);

class DynamicGraphBuilder {
  inputs = [];
  #nameCount = 0;

  // With `isFusible`, only operators that kernels support are used.
  constructor(seed, isFusible) {
    this.random = new Random(seed);
    this.opset = this.random.pickItem([7, 8, 9, 11, 13, 21]);
    this.generators = [this.addUnary, this.addBinary, this.addBinary, this.addBinary, this.addConcat];
    if (this.opset >= 8) this.generators.push(this.addExpand);
    if (!isFusible) this.generators.push(this.addTranspose, this.addGather, this.addIf, this.addLoop);
    this.isFusible = isFusible;
  }

  createName() {
    return `t${this.#nameCount++}`;
  }

  // `shape` is the run-time shape. Axes in `symbolicAxes` are never declared as numbers.
  addInput(shape, symbolicAxes = []) {
    const declared = shape.map((size, axis) =>
      this.random.pickItem(['n', 'n', 'm', null, symbolicAxes.includes(axis) ? 'n' : size]),
    );
    this.inputs.push({ name: this.createName(), shape, declared });
    return this.inputs.at(-1);
  }

  addNode(nodes, op, inputs, shape, attrs) {
    nodes.push(makeNode(this.createName(), op, inputs, attrs));
    return { name: nodes.at(-1).name, shape };
  }

  pickBroadcastShape(shape) {
    const start = this.random.nextBoolean(0.7) ? 0 : this.random.nextInteger(0, shape.length);
    return shape.slice(start).map((size) => this.random.pickItem([size, size, size === 1 ? this.pickSize() : 1]));
  }

  pickSize() {
    return this.random.pickItem(RUNTIME_SIZES);
  }

  static getBroadcastShape(shape, other) {
    return shape.map((size, axis) => broadcastSize(size, other.at(axis - shape.length) ?? 1));
  }

  addUnary(nodes, { name, shape }) {
    return this.addNode(nodes, this.random.pickItem(['Abs', 'Neg', 'Relu', 'Tanh']), [name], shape);
  }

  addBinary(nodes, { name, shape }, values) {
    const sameShaped = values.filter((value) => String(value.shape) === String(shape));
    const other = this.random.nextBoolean(0.4)
      ? this.random.pickItem(sameShaped)
      : this.addInput(this.pickBroadcastShape(shape));
    const operands = this.random.shuffleItems([name, other.name]);
    const resultShape = DynamicGraphBuilder.getBroadcastShape(shape, other.shape);
    return this.addNode(nodes, this.random.pickItem(['Add', 'Sub', 'Mul']), operands, resultShape);
  }

  // An input that is empty on the axis may have any other sizes, as a cache has at the first step.
  addConcat(nodes, { name, shape }) {
    const axis = this.random.nextInteger(0, shape.length - 1);
    const isEmptyCache = !shape.includes(0) && this.random.nextBoolean(0.3);
    const other = isEmptyCache
      ? this.addInput(
          shape.map((_, i) => (i === axis ? 0 : this.random.nextInteger(1, 3))),
          [...shape.keys()],
        )
      : this.addInput(shape.with(axis, this.pickSize()));
    const resultShape = shape.with(axis, shape[axis] + other.shape[axis]);
    return this.addNode(nodes, 'Concat', this.random.shuffleItems([name, other.name]), resultShape, { axis });
  }

  addExpand(nodes, { name, shape }) {
    const target = this.pickBroadcastShape(shape);
    if (!target.length) target.push(1);
    if (this.isFusible || this.random.nextBoolean(0.3)) nodes.push(makeInt64Vector(this.createName(), target));
    else this.addNode(nodes, 'Shape', [this.addInput(target).name]);
    const resultShape = DynamicGraphBuilder.getBroadcastShape(shape, target);
    return this.addNode(nodes, 'Expand', [name, nodes.at(-1).name], resultShape);
  }

  addTranspose(nodes, { name, shape }) {
    return this.addNode(nodes, 'Transpose', [name], shape.toReversed());
  }

  addGather(nodes, value) {
    if (!value.shape[0]) return this.addUnary(nodes, value);
    nodes.push(makeInt64Vector(this.createName(), [0, 0]));
    return this.addNode(nodes, 'Gather', [value.name, nodes.at(-1).name], value.shape.with(0, 2));
  }

  // Returns nodes whose result has the shape of `input`, and which capture `captured`.
  createBody(input, captured) {
    const nodes = [];
    const sum = this.addNode(nodes, 'Add', [input.name, captured.name], input.shape);
    return { nodes, result: this.addUnary(nodes, sum) };
  }

  static declareRank({ name, shape }) {
    return makeTensor(
      name,
      shape.map(() => null),
    );
  }

  addIf(nodes, value) {
    const bodies = [0, 1].map(() => this.createBody(value, value));
    const graphs = bodies.map((body) => makeGraph([], body.nodes, [DynamicGraphBuilder.declareRank(body.result)]));
    nodes.push(makeIfNode(this.createName(), 'flag', ...graphs));
    return { name: nodes.at(-1).name, shape: value.shape };
  }

  addLoop(nodes, value) {
    const [tripCount, iteration, condition, nextCondition] = [0, 1, 2, 3].map(() => this.createName());
    const carried = { name: this.createName(), shape: value.shape };
    const { nodes: bodyNodes, result } = this.createBody(carried, value);
    const body = makeGraph(
      [makeTensor(iteration, [], 'int64'), makeTensor(condition, [], 'bool'), DynamicGraphBuilder.declareRank(carried)],
      [...bodyNodes, makeNode(nextCondition, 'Identity', [condition])],
      [makeTensor(nextCondition, [], 'bool'), DynamicGraphBuilder.declareRank(result)],
    );
    nodes.push(makeScalar(tripCount, 2, 'int64'));
    nodes.push(makeNode(this.createName(), 'Loop', [tripCount, 'flag', value.name], {}, { graphs: { body } }));
    return { name: nodes.at(-1).name, shape: value.shape };
  }
}

// Returns the JSON graph as `source`, and inputs for it as `feed`.
export function createDynamicGraph(seed, { isFusible = false } = {}) {
  const builder = new DynamicGraphBuilder(seed, isFusible);
  const { random } = builder;
  const values = [builder.addInput(Array.from({ length: random.nextInteger(1, 3) }, () => builder.pickSize()))];
  const nodes = [];
  for (let count = random.nextInteger(3, 10); count; count--)
    values.push(random.pickItem(builder.generators).call(builder, nodes, random.pickItem(values.slice(-2)), values));
  const outputs = values.slice(1).filter((value) => value === values.at(-1) || random.nextBoolean(0.25));
  const flag = isFusible ? [] : [makeTensor('flag', [], 'bool')];
  const declareInputs = (key) => [...builder.inputs.map((input) => makeTensor(input.name, input[key])), ...flag];
  return {
    source: makeGraph(declareInputs('declared'), nodes, outputs.map(DynamicGraphBuilder.declareRank), {
      opset: builder.opset,
    }),
    feed: createFeed({ inputs: declareInputs('shape') }, {}, seed),
  };
}
