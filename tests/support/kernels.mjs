// Constructors for hand-written kernels and fused graphs. A size is a number or an expression.
import { makeGraph, makeNode, makeTensor } from './graphs.mjs';

const areNumbers = (...sizes) => sizes.every((size) => typeof size === 'number');
export const multiplySizes = (a, b) => (areNumbers(a, b) ? a * b : `(${a})*(${b})`);
export const addSizes = (a, b) => (areNumbers(a, b) ? a + b : `${a}+(${b})`);
export const computeContiguousStrides = (extents) =>
  extents.map((size, i) => (size === 1 ? 0 : extents.slice(i + 1).reduce(multiplySizes, 1)));

// Builds the body of one kernel. Each method except `buildNode` returns the name of a tensor.
export class KernelBuilder {
  inputs = [];
  operands = [];
  nodes = [];
  outputs = [];
  #extents = new Map();

  constructor(name, sizes, axes = sizes.map((_, i) => `z${i}`)) {
    Object.assign(this, { name, sizes, axes });
  }

  // Without `strides`, the tensor is contiguous.
  addOp(
    op,
    inputs,
    { extents = this.sizes, strides = computeContiguousStrides(extents), dtype, axes, attrs, after } = {},
  ) {
    const name = `${op.toLowerCase()}${this.nodes.length}`;
    this.nodes.push(
      makeNode(name, op, inputs, attrs, { outputs: [{ name, dtype, attrs: { axes, extents, strides } }], after }),
    );
    this.#extents.set(name, extents);
    return name;
  }

  // Loads the outer tensor `source`, whose shape is `shape`.
  addLoad(source, shape, { offset, ...accessPattern } = {}) {
    if (!this.operands.includes(source)) {
      this.inputs.push(makeTensor(`in${this.operands.length}`, shape));
      this.operands.push(source);
    }
    return this.addOp('Load', [`in${this.operands.indexOf(source)}`], {
      extents: shape,
      ...accessPattern,
      attrs: { offset },
    });
  }

  addStore(value, { shape = this.#extents.get(value), strides, after } = {}) {
    const [index, stored] = [
      this.outputs.length,
      this.addOp('Store', [value], { extents: this.#extents.get(value), strides, after }),
    ];
    this.nodes.push(
      makeNode(`out${index}`, 'Output', [stored], { index }, { outputs: [makeTensor(`out${index}`, shape)] }),
    );
    this.outputs.push(index ? `${this.name}.${index}` : this.name);
    return this.outputs.at(-1);
  }

  buildNode(overrides) {
    const body = { attrs: { axes: this.axes, sizes: this.sizes }, inputs: this.inputs, nodes: this.nodes };
    return makeNode(
      this.name,
      'Kernel',
      this.operands,
      {},
      { domain: 'passbook', outputs: this.outputs, graphs: { body }, ...overrides },
    );
  }
}

// Returns a kernel of one operator. Each of `sources` is an argument list for `addLoad`.
export function makeSimpleKernel(name, op, sizes, sources, { attrs, stores = 1, axes, after } = {}) {
  const kernel = new KernelBuilder(name, sizes, axes);
  const result = kernel.addOp(
    op,
    sources.map((source) => kernel.addLoad(...source)),
    { attrs },
  );
  for (let i = 0; i < stores; i++) kernel.addStore(result);
  return kernel.buildNode({ after });
}

// A model that is one fused graph. Its outputs are y0, y1 and so on.
export function makeFusedModel(inputs, kernels, results, attrs) {
  const [names, outputs] = [inputs.map(({ name }) => name), results.map((_, i) => `y${i}`)];
  const body = makeGraph(names, kernels, results, { attrs });
  return makeGraph(
    inputs,
    [makeNode('fused', 'FusedGraph', names, {}, { domain: 'passbook', outputs, graphs: { body } })],
    outputs,
  );
}
