// Random stand-alone kernels with every kind of loop-level node. The symbols n and m may be 0. The symbol p is n or 1.
import { makeGraph, makeNode, makeScalar, makeTensor, Random } from './graphs.mjs';
import { addSizes, computeContiguousStrides, KernelBuilder, multiplySizes } from './kernels.mjs';

const RANK = 3;
const SIZES = [1, 2, 3, 8, 11, 'n', 'n', 'm'];
const AXES = [...Array(RANK).keys()];
const replaceItem = (list, index, item) => list.map((old, i) => (i === index ? item : old));
const hasRunTimeBroadcast = ({ extents }) => /p/.test(String(extents));
// An extent that `extent` broadcasts with, and that an input can have.
const getPlainExtent = (extent) => (/p/.test(extent) ? 'n' : extent);
const broadcastExtents = (a, b) => (a === 1 ? b : b === 1 || a === b ? a : `broadcast(${a},${b})`);

// Returns the shape and the strides of a contiguous buffer that holds `extents` with its axes in `order`.
function createLayout(extents, order) {
  const shape = order.map((axis) => extents[axis]);
  return { shape, strides: AXES.map((axis) => computeContiguousStrides(shape)[order.indexOf(axis)]) };
}

class RandomKernel {
  tensors = [];
  inputs = [];

  constructor(seed) {
    this.random = new Random(seed);
    this.builder = new KernelBuilder(`k${seed}`, Array(RANK).fill('64*(n+m+p+1)'));
    this.builder.inputs.push(makeTensor('in0', ['n', 'm', 'p']));
    this.builder.operands.push('sizes');
    this.tensors.push(this.addLoad(AXES.map(() => this.random.pickItem(SIZES))));
  }

  addOp(op, operands, extents, { strides = AXES.map(() => 0), ...options } = {}) {
    const names = operands.map((operand) => operand.name ?? operand);
    return { name: this.builder.addOp(op, names, { extents, strides, ...options }), extents };
  }

  pickOrder() {
    return this.random.nextBoolean(0.25) ? this.random.shuffleItems(AXES) : AXES;
  }

  addInput(shape) {
    this.inputs.push(makeTensor(`${this.builder.name}_x${this.inputs.length}`, shape));
    this.builder.inputs.push(makeTensor(`in${this.builder.operands.length}`, shape));
    this.builder.operands.push(this.inputs.at(-1).name);
    return this.builder.inputs.at(-1).name;
  }

  // Reads all of a new input, or on one axis the end of it, every second element, or all in reverse.
  addLoad(extents) {
    const axis = this.random.pickItem(AXES);
    const [size, start, step] = this.random.pickItem([
      ...Array(4).fill([extents[axis], 0, 1]),
      [addSizes(extents[axis], 2), 2, 1],
      [multiplySizes(extents[axis], 2), 0, 2],
      [extents[axis], addSizes(extents[axis], -1), -1],
    ]);
    const { shape, strides } = createLayout(replaceItem(extents, axis, size), this.pickOrder());
    return this.addOp('Load', [this.addInput(shape)], extents, {
      strides: replaceItem(strides, axis, multiplySizes(strides[axis], step)),
      attrs: { offset: multiplySizes(strides[axis], start) },
    });
  }

  addUnary(x) {
    return this.addOp(this.random.pickItem(['Abs', 'Neg', 'Relu', 'Tanh']), [x], x.extents);
  }

  addBinary(x) {
    const { random } = this;
    const isCompatible = ({ extents }) =>
      extents.every((extent, i) => extent === 1 || x.extents[i] === 1 || extent === x.extents[i]);
    const pickExtent = (extent) =>
      random.nextBoolean(0.25) ? 1 : extent === 'n' && random.nextBoolean(0.3) ? 'p' : getPlainExtent(extent);
    const other = random.nextBoolean(0.5)
      ? random.pickItem(this.tensors.filter(isCompatible))
      : this.addLoad(x.extents.map(pickExtent));
    const [a, b] = random.shuffleItems([x, random.nextBoolean(0.3) ? this.addUnary(other) : other]);
    const extents = AXES.map((axis) => broadcastExtents(a.extents[axis], b.extents[axis]));
    return this.addOp(random.pickItem(['Add', 'Sub', 'Mul']), [a, b], extents);
  }

  addConstant(x) {
    const name = `const${this.builder.nodes.length}`;
    this.builder.nodes.push(makeScalar(name, this.random.nextInteger(-4, 4) / 4));
    return this.addOp('Max', [x, name], x.extents);
  }

  addBroadcast(x) {
    const extents = x.extents.map((extent) => (extent === 1 ? this.random.pickItem(SIZES) : extent));
    return this.addOp('Broadcast', [x], extents);
  }

  addConcat(x) {
    const axis = this.random.pickItem(AXES);
    if (hasRunTimeBroadcast(x) || !SIZES.includes(x.extents[axis])) return this.addUnary(x);
    const other = this.random.nextBoolean(0.3)
      ? this.addUnary(x)
      : this.addLoad(replaceItem(x.extents, axis, this.random.pickItem(SIZES)));
    const extents = replaceItem(x.extents, axis, addSizes(x.extents[axis], other.extents[axis]));
    return this.addOp('Concat', this.random.shuffleItems([x, other]), extents, { attrs: { axis } });
  }

  // Only a sum reduces a symbolic extent, since the other reductions of nothing are not finite.
  addReduce(x) {
    const axes = this.random.pickItem([[2], [2], [2], [1, 2], [1], [0], [0, 2], AXES]);
    const isStatic = axes.every((axis) => typeof x.extents[axis] === 'number');
    const reduction = isStatic ? this.random.pickItem(['sum', 'mean', 'max', 'min']) : 'sum';
    const extents = x.extents.map((extent, axis) => (axes.includes(axis) ? 1 : extent));
    const operand = this.random.nextBoolean(0.2) ? this.addOp('Mul', [x, x], x.extents) : x;
    const reduced = this.addOp('Reduce', [operand], extents, { attrs: { reduction, axes } });
    return this.random.nextBoolean(0.7) ? this.addOp('Sub', [x, reduced], x.extents) : reduced;
  }

  // Adds the rows of a table, at the indices -2, -1, 0 and so on of axis 1.
  addIndexedLoad(x) {
    if (hasRunTimeBroadcast(x)) return this.addUnary(x);
    const [, rowCount, width] = x.extents;
    const indices = this.addOp('Iota', [], [1, rowCount, 1], {
      strides: [0, 1, 0],
      dtype: 'int64',
      attrs: { offset: -2 },
    });
    const size = addSizes(rowCount, 3);
    const rows = this.addOp('IndexedLoad', [this.addInput([size, width]), indices], [1, rowCount, width], {
      strides: [0, 0, 1],
      attrs: { index_size: size, index_stride: width },
    });
    return this.addOp('Add', [x, rows], x.extents);
  }

  // Stores `x` in a temporary, and loads it with two axes exchanged.
  addTemporary(x) {
    const { shape, strides } = createLayout(x.extents, this.pickOrder());
    const name = `temporary${this.builder.nodes.length}`;
    const stored = this.addOp('Store', [x], x.extents, { strides });
    this.builder.nodes.push(makeNode(name, 'Output', [stored.name], {}, { outputs: [makeTensor(name, shape)] }));
    const order = this.random.pickItem([AXES, [0, 2, 1], [1, 0, 2]]);
    const permute = (list) => order.map((axis) => list[axis]);
    return this.addOp('Load', [name], permute(x.extents), { strides: permute(strides) });
  }

  buildNode() {
    const { random, tensors } = this;
    const steps = ['Unary', 'Binary', 'Binary', 'Binary', 'Constant', 'Broadcast', 'Concat', 'Concat', 'Reduce'];
    steps.push('Reduce', 'IndexedLoad', 'Temporary');
    for (let left = random.nextInteger(2, 7); left; left--)
      tensors.push(this[`add${random.pickItem(steps)}`](random.pickItem(tensors.slice(-2))));
    for (const { name, extents } of [tensors.at(-1), ...tensors.filter(() => random.nextBoolean(0.2))])
      this.builder.addStore(name, createLayout(extents, this.pickOrder()));
    return this.builder.buildNode();
  }
}

// Returns a model with an independent kernel for each seed, so that one compilation covers them all.
export function createKernelModel(seeds) {
  const kernels = seeds.map((seed) => new RandomKernel(seed));
  const nodes = kernels.map((kernel) => kernel.buildNode());
  const inputs = [makeTensor('sizes', ['n', 'm', 'p']), ...kernels.flatMap((kernel) => kernel.inputs)];
  return makeGraph(
    inputs,
    nodes,
    nodes.flatMap((node) => node.outputs),
    { opset: 18 },
  );
}
