// Random graphs of reductions, data movement and elementwise operators, whose declared sizes barely constrain the
// run-time sizes. Each graph comes with the feed that it was generated for.
import { countElements, makeGraph, makeTensor, Random } from './graphs.mjs';
import { createFeed } from './runtime.mjs';
import { ModelBuilder } from './transformers.mjs';

const SIZES = [1, 1, 2, 2, 3, 4, 4, 6];
const MAX_RANK = 5;
const MAX_ELEMENT_COUNT = 400;
const listAxes = (shape) => [...shape.keys()];

class MovementGraphBuilder extends ModelBuilder {
  runTimeInputs = [];

  constructor(seed) {
    super();
    this.random = new Random(seed);
    this.opset = this.random.pickItem([11, 13, 14, 18, 21]);
    this.staticShare = this.random.pickItem([0.3, 0.6, 1]);
    this.hasEmptyTensors = this.random.nextBoolean(0.1);
  }

  pickSize() {
    return this.hasEmptyTensors && this.random.nextBoolean(0.2) ? 0 : this.random.pickItem(SIZES);
  }

  pickAxis(shape) {
    return this.random.nextInteger(0, shape.length - 1);
  }

  // `shape` is the run-time shape. Symbols are unique, since ONNX Runtime reuses buffers by declared shapes.
  addRandomInput(shape, staticShare = this.staticShare) {
    const name = `x${this.inputs.length}`;
    this.runTimeInputs.push(makeTensor(name, shape));
    const declared = shape.map((size, axis) => (this.random.nextBoolean(staticShare) ? size : `${name}_${axis}`));
    return { name: this.addInput(name, declared), shape };
  }

  addValue(op, inputs, shape, attrs) {
    return { name: this.addOp(op, inputs, attrs), shape };
  }

  // Before `firstOpset`, the list is the attribute `name`.
  addWithList(op, input, firstOpset, name, list, attrs = {}, outputCount = undefined) {
    return this.opset < firstOpset
      ? this.addOp(op, [input], { ...attrs, [name]: list }, outputCount)
      : this.addOp(op, [input, this.addInts(...list)], attrs, outputCount);
  }

  // Returns a vector of one element, which is constant or the dimension of one of `values` or of a new input.
  addSize(size, values) {
    if (size < 0 || this.random.nextBoolean(0.5)) return this.addInts(size);
    const source = this.random.pickItem([
      ...values.filter(({ shape }) => shape.includes(size)),
      this.addRandomInput([size]),
    ]);
    return this.addOp('Gather', [this.addOp('Shape', [source.name]), this.addInts(source.shape.indexOf(size))]);
  }

  addShape(sizes, values) {
    if (this.random.nextBoolean(0.4)) return this.addInts(...sizes);
    return this.addOp(
      'Concat',
      sizes.map((size) => this.addSize(size, values)),
      { axis: 0 },
    );
  }

  addUnary({ name, shape }) {
    return this.addValue(this.random.pickItem(['Abs', 'Neg', 'Relu', 'Tanh', 'Sigmoid']), [name], shape);
  }

  addBinary({ name, shape }, values) {
    const { random } = this;
    const isCompatible = (other) =>
      other.shape.length <= shape.length &&
      other.shape.every((size, axis) => size === 1 || size === shape.at(axis - other.shape.length));
    const other = random.nextBoolean(0.6)
      ? random.pickItem(values.filter(isCompatible))
      : this.addRandomInput(shape.slice(this.pickAxis(shape)).map((size) => random.pickItem([size, size, 1])));
    return this.addValue(random.pickItem(['Add', 'Sub', 'Mul']), random.shuffleItems([name, other.name]), shape);
  }

  addRandomTranspose({ name, shape }) {
    const perm = this.random.shuffleItems(listAxes(shape));
    return this.addValue(
      'Transpose',
      [name],
      perm.map((axis) => shape[axis]),
      { perm },
    );
  }

  // Merges two axes, splits one, or both.
  addRandomReshape(value, values) {
    const { random } = this;
    let { shape } = value;
    if (shape.includes(0)) return this.addUnary(value);
    let axis = this.pickAxis(shape);
    if (axis && random.nextBoolean(0.6)) shape = shape.toSpliced(axis - 1, 2, shape[axis - 1] * shape[axis]);
    axis = this.pickAxis(shape);
    const factor = random.pickItem([1, 2, 2, 3, 3].filter((divisor) => shape[axis] % divisor === 0));
    if (shape.length < MAX_RANK && random.nextBoolean(0.6))
      shape = shape.toSpliced(axis, 1, factor, shape[axis] / factor);
    let target = shape.map((size, i) => (size === value.shape[i] && random.nextBoolean(0.4) ? 0 : size));
    if (random.nextBoolean(0.5)) target = target.with(this.pickAxis(shape), -1);
    return this.addValue('Reshape', [value.name, this.addShape(target, values)], shape);
  }

  addView({ name, shape }) {
    const axis = this.pickAxis(shape);
    if (shape[axis] === 1 && shape.length > 1)
      return { name: this.addWithList('Squeeze', name, 13, 'axes', [axis]), shape: shape.toSpliced(axis, 1) };
    if (shape.length < MAX_RANK && this.random.nextBoolean(0.7))
      return { name: this.addWithList('Unsqueeze', name, 13, 'axes', [axis]), shape: shape.toSpliced(axis, 0, 1) };
    return this.addValue('Flatten', [name], [shape.slice(0, axis), shape.slice(axis)].map(countElements), { axis });
  }

  addRandomSlice(value, values) {
    const { random } = this;
    const axis = this.pickAxis(value.shape);
    const size = value.shape[axis];
    if (!size) return this.addUnary(value);
    const step = random.pickItem([1, 1, 1, 2, -1]);
    const first = random.nextInteger(0, size - 1);
    const last = random.nextInteger(first, size - 1);
    const [start, end] = step > 0 ? [first, last + 1] : [last, first - size - 1];
    const bounds = [random.pickItem([start, start - size]), end === size ? random.pickItem([size, 9]) : end];
    if (bounds[1] < size && end === size) bounds[1] = size;
    const operands = [...bounds.map((bound) => this.addSize(bound, values)), this.addInts(axis), this.addInts(step)];
    const count = Math.ceil((last + 1 - first) / Math.abs(step));
    return this.addValue('Slice', [value.name, ...operands], value.shape.with(axis, count));
  }

  addSplit(value, values) {
    const axis = this.pickAxis(value.shape);
    if (value.shape[axis] < 2) return this.addUnary(value);
    const firstSize = this.random.nextInteger(1, value.shape[axis] - 1);
    const sizes = [firstSize, value.shape[axis] - firstSize];
    const names = this.addWithList('Split', value.name, 13, 'split', sizes, { axis }, 2);
    const parts = names.map((name, i) => ({ name, shape: value.shape.with(axis, sizes[i]) }));
    values.push(parts[0]);
    return parts[1];
  }

  // An empty cache may have any other sizes.
  addRandomConcat({ name, shape }, values) {
    const { random } = this;
    const axis = this.pickAxis(shape);
    const isCompatible = (other) =>
      other.shape.length === shape.length && String(other.shape.with(axis, 0)) === String(shape.with(axis, 0));
    const isEmptyCache = !shape.includes(0) && random.nextBoolean(0.2);
    const other = isEmptyCache
      ? this.addRandomInput(shape.map(() => random.nextInteger(1, 3)).with(axis, 0), 0)
      : random.nextBoolean(0.5)
        ? random.pickItem(values.filter(isCompatible))
        : this.addRandomInput(shape.with(axis, this.pickSize()));
    const operands = random.shuffleItems([name, other.name]);
    return this.addValue('Concat', operands, shape.with(axis, shape[axis] + other.shape[axis]), { axis });
  }

  addExpand({ name, shape }, values) {
    const expanded = shape.map((size) => (size === 1 ? this.random.nextInteger(1, 3) : size));
    const target = expanded.map((size, axis) => (size === shape[axis] ? this.random.pickItem([size, 1]) : size));
    return this.addValue('Expand', [name, this.addShape(target, values)], expanded);
  }

  addGather(value, values) {
    const { random } = this;
    const axis = this.pickAxis(value.shape);
    const size = value.shape[axis];
    if (!size) return this.addUnary(value);
    const shapes = [
      [1],
      [3],
      ...(value.shape.length > 1 ? [[]] : []),
      ...(value.shape.length < MAX_RANK ? [[2, 2]] : []),
    ];
    let shape = random.pickItem(shapes);
    const elements = Array.from({ length: countElements(shape) }, () => random.nextInteger(-size, size - 1));
    let indexes = this.addConstant(elements, shape, random.pickItem(['int32', 'int64']));
    if (random.nextBoolean(0.25)) {
      const end = this.addWithList('Squeeze', this.addSize(size, values), 13, 'axes', [0]);
      indexes = this.addOp('Range', [this.addConstant([0], [], 'int64'), end, this.addConstant([2], [], 'int64')]);
      shape = [Math.ceil(size / 2)];
    }
    return this.addValue('Gather', [value.name, indexes], value.shape.toSpliced(axis, 1, ...shape), { axis });
  }

  addGatherND(value) {
    const { random } = this;
    const sizes = value.shape.slice(0, random.nextInteger(1, value.shape.length));
    if (value.shape.includes(0)) return this.addUnary(value);
    const tuples = [0, 1, 2].flatMap(() => sizes.map((size) => random.nextInteger(-size, size - 1)));
    const indexes = this.addConstant(tuples, [3, sizes.length], 'int64');
    return this.addValue('GatherND', [value.name, indexes], [3, ...value.shape.slice(sizes.length)]);
  }

  addReduction(value) {
    const { random } = this;
    if (value.shape.includes(0)) return this.addUnary(value);
    const firstAxis = random.pickItem([value.shape.length - 1, this.pickAxis(value.shape)]);
    const op = random.pickItem(['ReduceSum', 'ReduceMean', 'ReduceMax', 'ReduceMin']);
    const keepdims = firstAxis && random.nextBoolean(0.3) ? 0 : 1;
    const axes = listAxes(value.shape).slice(firstAxis);
    const name = this.addWithList(op, value.name, op === 'ReduceSum' ? 13 : 18, 'axes', axes, { keepdims });
    return { name, shape: [...value.shape.slice(0, firstAxis), ...(keepdims ? axes.map(() => 1) : [])] };
  }

  addSoftmax(value) {
    if (value.shape.includes(0)) return this.addUnary(value);
    return this.addValue(this.random.pickItem(['Softmax', 'LogSoftmax']), [value.name], value.shape, { axis: -1 });
  }
}

const GENERATORS = [
  ...[
    'addUnary',
    'addBinary',
    'addBinary',
    'addBinary',
    'addRandomTranspose',
    'addRandomTranspose',
    'addRandomReshape',
  ],
  ...['addRandomReshape', 'addView', 'addRandomSlice', 'addSplit', 'addRandomConcat', 'addExpand', 'addGather'],
  ...['addGatherND', 'addReduction', 'addSoftmax'],
];

// Returns the JSON graph as `source`, and inputs for it as `feed`.
export function createMovementGraph(seed) {
  const builder = new MovementGraphBuilder(seed);
  const { random } = builder;
  const values = [builder.addRandomInput(Array.from({ length: random.nextInteger(1, 4) }, () => builder.pickSize()))];
  for (let count = random.nextInteger(3, 14); count; count--) {
    const operand = random.pickItem(values.slice(-2));
    const generator = countElements(operand.shape) > MAX_ELEMENT_COUNT ? 'addReduction' : random.pickItem(GENERATORS);
    values.push(builder[generator](operand, values));
  }
  const outputs = values
    .slice(1)
    .filter((value) => value === values.at(-1) || random.nextBoolean(0.2))
    .map(({ name, shape }) =>
      makeTensor(
        name,
        shape.map(() => null),
      ),
    );
  return {
    source: makeGraph(builder.inputs, builder.nodes, outputs, { opset: builder.opset }),
    feed: createFeed({ inputs: builder.runTimeInputs }, {}, seed),
  };
}
