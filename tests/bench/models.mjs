// Models for the benchmark, written the way PyTorch's exporter writes them.
import { Random } from '../support/graphs.mjs';
import { encodeModel } from '../support/onnx.mjs';

const [FLOAT, INT64] = [1, 7];

function makeAttribute([name, value]) {
  if (Array.isArray(value)) return { name, type: 7, ints: value };
  return typeof value === 'object' ? { name, type: 4, t: value } : { name, type: 2, i: value };
}

export class Exporter {
  node = [];
  initializer = [];
  random = new Random(1);

  addOp(opType, input, attributes = {}) {
    const name = `/layers.${this.node.length >> 6}/${opType}_${this.node.length}`;
    this.node.push({
      name,
      opType,
      input,
      output: [`${name}_output_0`],
      attribute: Object.entries(attributes).map(makeAttribute),
    });
    return `${name}_output_0`;
  }

  addInt64Constant(values) {
    const dims = Array.isArray(values) ? [values.length] : [];
    return this.addOp('Constant', [], { value: { dataType: INT64, dims, int64Data: [values].flat() } });
  }

  addFloatConstant(value) {
    return this.addOp('Constant', [], { value: { dataType: FLOAT, floatData: [value] } });
  }

  addWeights(dims, low = -0.1, high = 0.1) {
    const values = new Float32Array(dims.reduce((a, b) => a * b));
    for (let i = 0; i < values.length; i++) values[i] = low + this.random.nextFloat() * (high - low);
    this.initializer.push({
      name: `weight.${this.initializer.length}`,
      dataType: FLOAT,
      dims,
      rawData: Buffer.from(values.buffer),
    });
    return this.initializer.at(-1).name;
  }

  addAxisSize(x, axis) {
    return this.addOp('Unsqueeze', [
      this.addOp('Gather', [this.addOp('Shape', [x]), this.addInt64Constant(axis)], { axis: 0 }),
      this.addInt64Constant([0]),
    ]);
  }

  addReshape(x, shapeSource, ...tail) {
    const sizes = [
      this.addAxisSize(shapeSource, 0),
      this.addAxisSize(shapeSource, 1),
      ...tail.map((size) => this.addOp('Unsqueeze', [this.addInt64Constant(size), this.addInt64Constant([0])])),
    ];
    return this.addOp('Reshape', [x, this.addOp('Concat', sizes, { axis: 0 })]);
  }

  addLinear(x, from, to) {
    return this.addOp('Add', [this.addWeights([to]), this.addOp('MatMul', [x, this.addWeights([from, to])])]);
  }

  addLayerNorm(x, width) {
    const centred = this.addOp('Sub', [x, this.addOp('ReduceMean', [x], { axes: [-1] })]);
    const variance = this.addOp('ReduceMean', [this.addOp('Pow', [centred, this.addFloatConstant(2)])], { axes: [-1] });
    const scaled = this.addOp('Div', [
      centred,
      this.addOp('Sqrt', [this.addOp('Add', [variance, this.addFloatConstant(1e-5)])]),
    ]);
    return this.addOp('Add', [
      this.addOp('Mul', [this.addOp('Cast', [scaled], { to: FLOAT }), this.addWeights([width], 0.5, 1.5)]),
      this.addWeights([width]),
    ]);
  }

  addAttention(x, width) {
    const addAttentionHeads = (perm) =>
      this.addOp('Transpose', [this.addReshape(this.addLinear(x, width, width), x, 4, width / 4)], { perm });
    const scores = this.addOp('Div', [
      this.addOp('MatMul', [addAttentionHeads([0, 2, 1, 3]), addAttentionHeads([0, 2, 3, 1])]),
      this.addFloatConstant(4),
    ]);
    const mixed = this.addOp('MatMul', [
      this.addOp('Softmax', [scores], { axis: -1 }),
      addAttentionHeads([0, 2, 1, 3]),
    ]);
    return this.addLinear(
      this.addReshape(this.addOp('Transpose', [mixed], { perm: [0, 2, 1, 3] }), x, width),
      width,
      width,
    );
  }

  buildModel(output, shape) {
    const dim = shape.map((size) => (typeof size === 'number' ? { dimValue: size } : { dimParam: size }));
    const graph = {
      name: 'main_graph',
      node: this.node,
      initializer: this.initializer,
      input: [{ name: 'x', type: { tensorType: { elemType: FLOAT, shape: { dim } } } }],
      output: [{ name: output, type: { tensorType: { elemType: FLOAT, shape: { dim: shape.map(() => ({})) } } } }],
    };
    return encodeModel({ irVersion: 8, opsetImport: [{ version: 17 }], graph });
  }
}

// Layers are added until there are `nodes` nodes.
export function makeTransformer(nodes, width) {
  const e = new Exporter();
  let x = 'x';
  while (e.node.length < nodes) {
    x = e.addLayerNorm(e.addOp('Add', [x, e.addAttention(x, width)]), width);
    x = e.addLayerNorm(
      e.addOp('Add', [x, e.addLinear(e.addOp('Relu', [e.addLinear(x, width, 4 * width)]), 4 * width, width)]),
      width,
    );
  }
  return e.buildModel(x, ['batch', 'sequence', width]);
}

export function makeResnet(blocks, channels) {
  const e = new Exporter();
  const addConvLayer = (input) => {
    const conv = e.addOp('Conv', [input, e.addWeights([channels, channels, 3, 3], -0.05, 0.05)], {
      pads: [1, 1, 1, 1],
    });
    return e.addOp('BatchNormalization', [
      conv,
      e.addWeights([channels], 0.5, 1),
      e.addWeights([channels]),
      e.addWeights([channels]),
      e.addWeights([channels], 0.5, 2),
    ]);
  };
  let x = 'x';
  for (let i = 0; i < blocks; i++)
    x = e.addOp('Relu', [e.addOp('Add', [x, addConvLayer(e.addOp('Relu', [addConvLayer(x)]))])]);
  return e.buildModel(x, ['batch', channels, 32, 32]);
}

export function makeLargeWeightsModel(megabytes) {
  const e = new Exporter();
  let x = 'x';
  for (let i = 0; i < megabytes / 4; i++)
    x = e.addOp('Add', [
      x,
      e.addOp('Tanh', [e.addOp('Identity', [e.addOp('MatMul', [x, e.addWeights([1024, 1024])])])]),
    ]);
  return e.buildModel(x, ['batch', 1024]);
}
