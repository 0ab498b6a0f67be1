// Random fused graphs, and random graphs of the operators that fuse supports. The symbols n and m must be at least 2.
import { makeGraph, makeInt64Vector, makeNode, makeTensor, Random } from './graphs.mjs';
import { addSizes, computeContiguousStrides, KernelBuilder, makeFusedModel, multiplySizes } from './kernels.mjs';

const SIZES = [2, 3, 3, 4, 'n', 'm'];
const UNARY = ['Abs', 'Neg', 'Relu', 'Tanh'];
const BINARY = ['Add', 'Sub', 'Mul', 'Max'];
const isSameShape = (a, b) => String(a) === String(b);
const replaceItem = (list, position, item) => list.map((old, i) => (i === position ? item : old));

class TensorPool {
  inputs = [];
  produced = [];

  constructor(seed) {
    this.random = new Random(seed);
    this.addInput(Array.from({ length: this.random.nextInteger(1, 3) }, () => this.random.pickItem(SIZES)));
  }

  addInput(shape) {
    this.inputs.push(makeTensor(`x${this.inputs.length}`, shape));
    return this.inputs.at(-1);
  }

  pickRecentTensor() {
    return this.random.pickItem(this.produced.length ? this.produced.slice(-3) : this.inputs);
  }

  // Returns a tensor that satisfies `isCompatible`, or else a new input of `shape`.
  findTensor(shape, isCompatible = (other) => isSameShape(other.shape, shape)) {
    const known = [...this.inputs, ...this.produced].filter(isCompatible);
    return known.length && this.random.nextBoolean(0.85) ? this.random.pickItem(known) : this.addInput(shape);
  }

  // Returns a tensor that can be concatenated with a tensor of `shape` on `axis`.
  findConcatOperand(shape, axis) {
    const isCompatible = (other) =>
      other.shape.length === shape.length &&
      isSameShape(replaceItem(other.shape, axis, 0), replaceItem(shape, axis, 0));
    return this.findTensor(replaceItem(shape, axis, this.random.pickItem(SIZES)), isCompatible);
  }

  canGrow(shape) {
    return shape.every((size) => (typeof size === 'number' ? size < 9 : size.length < 9));
  }

  pickResults() {
    return [this.produced.at(-1), ...this.produced.filter(() => this.random.nextBoolean(0.25))].map(({ name }) => name);
  }
}

// The access patterns of a Load.
const accessPatterns = {
  createFullAccess: (_, shape) => ({ extents: shape }),
  createTransposedAccess: (random, shape) => {
    const order = random.shuffleItems([...shape.keys()]);
    return { extents: order.map((i) => shape[i]), strides: order.map((i) => computeContiguousStrides(shape)[i]) };
  },
  createSlicedAccess: (random, shape) => {
    const [axis, strides] = [random.nextInteger(0, shape.length - 1), computeContiguousStrides(shape)];
    const [size, stride] = [shape[axis], strides[axis]];
    const reversed = {
      extents: shape,
      strides: replaceItem(strides, axis, multiplySizes(stride, -1)),
      offset: multiplySizes(stride, addSizes(size, -1)),
    };
    if (!SIZES.includes(size)) return reversed;
    const half = typeof size === 'number' ? Math.ceil(size / 2) : `(${size}+1)//2`;
    return random.pickItem([
      reversed,
      { extents: replaceItem(shape, axis, addSizes(size, -1)), strides, offset: random.pickItem([0, stride]) },
      { extents: replaceItem(shape, axis, half), strides: replaceItem(strides, axis, multiplySizes(stride, 2)) },
    ]);
  },
};

// Loads a tensor that is repeated along some axes of `extents`, or lacks them, or has the extents in another order.
function loadBroadcastOperand(pool, kernel, extents) {
  const { random } = pool;
  const kept = [...extents.keys()].filter(() => random.nextBoolean(0.75));
  const listedAxes = random.nextBoolean(0.2) ? random.shuffleItems(kept) : kept;
  const { name, shape } = pool.findTensor(listedAxes.map((i) => extents[i]));
  const accessPattern =
    listedAxes.length && listedAxes.length === extents.length && random.nextBoolean(0.15)
      ? accessPatterns.createSlicedAccess(random, shape)
      : {};
  const axes = listedAxes.map((i) => kernel.axes[i]);
  return kernel.addLoad(name, shape, {
    ...(accessPattern.extents && isSameShape(accessPattern.extents, shape) ? accessPattern : {}),
    axes,
  });
}

function addElementwise(pool, kernel, first, accessPattern) {
  const { random } = pool;
  const loaded = kernel.addLoad(first.name, first.shape, accessPattern);
  if (kernel.sizes.length > accessPattern.extents.length)
    return kernel.addOp('Add', [loaded, kernel.addLoad(pool.findTensor(kernel.sizes).name, kernel.sizes)]);
  if (random.nextBoolean(0.3)) return kernel.addOp(random.pickItem(UNARY), [loaded]);
  return kernel.addOp(
    random.pickItem(BINARY),
    random.shuffleItems([loaded, loadBroadcastOperand(pool, kernel, accessPattern.extents)]),
  );
}

function storeResult(pool, kernel, result) {
  const order = pool.random.nextBoolean(0.15)
    ? pool.random.shuffleItems([...kernel.sizes.keys()])
    : [...kernel.sizes.keys()];
  const shape = order.map((i) => kernel.sizes[i]);
  const strides = kernel.sizes.map((_, i) => computeContiguousStrides(shape)[order.indexOf(i)]);
  pool.produced.push({ name: kernel.addStore(result, { shape, strides }), shape });
}

function createRandomKernel(pool, name, getAxisNames) {
  const { random } = pool;
  const first = random.nextBoolean(0.2)
    ? pool.addInput(pool.pickRecentTensor().shape.filter((_, i) => !i || random.nextBoolean(0.5)))
    : pool.pickRecentTensor();
  const accessPattern = accessPatterns[
    random.pickItem([
      'createFullAccess',
      'createFullAccess',
      'createFullAccess',
      'createFullAccess',
      'createTransposedAccess',
      'createSlicedAccess',
    ])
  ](random, first.shape);
  const axis = random.nextBoolean(0.7)
    ? accessPattern.extents.length - 1
    : random.nextInteger(0, accessPattern.extents.length - 1);
  const joins = pool.canGrow(accessPattern.extents) && random.nextBoolean(0.3);
  const others = joins
    ? Array.from({ length: random.nextInteger(1, 2) }, () => pool.findConcatOperand(accessPattern.extents, axis))
    : [];
  const sizes = replaceItem(
    accessPattern.extents,
    axis,
    others.reduce((sum, { shape }) => addSizes(sum, shape[axis]), accessPattern.extents[axis]),
  );
  const gainsAxis = !joins && sizes.length < 3 && random.nextBoolean(0.2);
  if (gainsAxis) sizes.splice(axis, 0, random.pickItem(SIZES));
  const kernel = new KernelBuilder(name, sizes, getAxisNames(sizes.length));
  accessPattern.axes = kernel.axes.filter((_, i) => !gainsAxis || i !== axis);
  const loadParts = () => [
    kernel.addLoad(first.name, first.shape, accessPattern),
    ...others.map((part) => kernel.addLoad(part.name, part.shape)),
  ];
  const result = joins
    ? kernel.addOp('Concat', loadParts(), { attrs: { axis } })
    : addElementwise(pool, kernel, first, accessPattern);
  for (let stores = random.nextBoolean(0.2) ? 2 : 1; stores; stores--) storeResult(pool, kernel, result);
  for (const [i, item] of kernel.nodes.entries())
    if (i && random.nextBoolean(0.05)) item.after = [random.pickItem(kernel.nodes.slice(0, i)).name];
  return kernel;
}

export function createFusedGraph(seed) {
  const pool = new TensorPool(seed);
  const { random } = pool;
  const shared = random.nextBoolean(0.4) ? ['a', 'b', 'c'] : undefined;
  const kernels = [];
  for (let left = random.nextInteger(2, 7); left; left--) {
    const kernel = createRandomKernel(pool, `k${kernels.length}`, (rank) => shared?.slice(-rank));
    kernels.push(kernel.buildNode({ after: kernels.filter(() => random.nextBoolean(0.1)).map(({ name }) => name) }));
  }
  return makeFusedModel(pool.inputs, kernels, pool.pickResults(), { axes: shared });
}

function createRandomOperator(pool, name, constants) {
  const { random } = pool;
  const { name: first, shape } = pool.pickRecentTensor();
  const [choice, axis] = [random.nextFloat(), random.nextInteger(0, shape.length - 1)];
  if (choice < 0.25 && pool.canGrow(shape)) {
    const other = pool.findConcatOperand(shape, axis);
    const joined = makeNode(name, 'Concat', [first, other.name], {
      axis: random.pickItem([axis, axis - shape.length]),
    });
    return [joined, replaceItem(shape, axis, addSizes(shape[axis], other.shape[axis]))];
  }
  if (choice < 0.4 && shape.length < 4) {
    const size = random.nextInteger(1, 3);
    constants.push(makeInt64Vector(`${name}.target`, [size, ...shape.map(() => 1)]));
    return [makeNode(name, 'Expand', [first, `${name}.target`]), [size, ...shape]];
  }
  if (choice < 0.55) return [makeNode(name, random.pickItem(UNARY), [first]), shape];
  const otherShape = shape
    .slice(random.nextBoolean(0.5) ? 0 : axis)
    .map((size) => (SIZES.includes(size) && random.nextBoolean(0.8) ? size : 1));
  const operands = [
    first,
    pool.findTensor(otherShape, (other) => isSameShape(other.shape, otherShape) || isSameShape(other.shape, shape))
      .name,
  ];
  return [makeNode(name, random.pickItem(BINARY), random.shuffleItems(operands)), shape];
}

// The operators are connected, so fuse creates a single fused graph.
export function createFusibleGraph(seed) {
  const pool = new TensorPool(seed);
  const [nodes, constants] = [[], []];
  for (let left = pool.random.nextInteger(2, 9); left; left--) {
    const [newNode, shape] = createRandomOperator(pool, `n${nodes.length}`, constants);
    nodes.push({ ...newNode, after: nodes.filter(() => pool.random.nextBoolean(0.08)).map(({ name }) => name) });
    pool.produced.push({ name: newNode.name, shape });
  }
  return makeGraph(pool.inputs, [...constants, ...nodes], [...new Set(pool.pickResults())], {
    opset: pool.random.pickItem([11, 13, 21]),
  });
}
