// Builds small transformer layers as JSON graphs, in the forms that exporters and quantisers write.
import {
  countElements,
  makeConstant,
  makeGraph,
  makeLiteral,
  makeNode,
  makeTensor,
  makeWeights,
  Random,
} from './graphs.mjs';

export class ModelBuilder {
  inputs = [];
  nodes = [];
  outputs = [];

  #createName = (prefix) => `${prefix}${this.nodes.length}`;

  #addNode(node) {
    this.nodes.push(node);
    return node.name;
  }

  addInput(name, shape, dtype) {
    this.inputs.push(makeTensor(name, shape, dtype));
    return name;
  }

  // An operator whose name starts with "ms." belongs to com.microsoft. With `outputCount`, returns a list.
  addOp(op, inputs, attrs = {}, outputCount = undefined) {
    const name = this.#createName('t');
    const outputs = Array.from({ length: outputCount ?? 1 }, (_, port) => (port ? `${name}_${port}` : name));
    const domain = op.startsWith('ms.') ? 'com.microsoft' : undefined;
    this.#addNode(makeNode(name, op.replace('ms.', ''), inputs, attrs, { domain, outputs }));
    return outputCount ? outputs : name;
  }

  addWeights(shape, low = -0.4, high = 0.4, name = this.#createName('w')) {
    return this.#addNode(makeWeights(name, shape, low, high));
  }

  addConstant(values, shape, dtype) {
    return this.#addNode(makeConstant(this.#createName('c'), values, shape, dtype));
  }

  addInts = (...values) => this.addConstant(values, [values.length], 'int64');

  // Adds a constant of an 8-bit or 4-bit dtype with random bits.
  addQuantizedWeights(shape, dtype) {
    const random = new Random(this.nodes.length);
    const length = countElements(shape) / (dtype.endsWith('4') ? 2 : 1);
    const data = Buffer.from(Array.from({ length }, () => random.nextInteger(0, 255))).toString('base64');
    return this.#addNode(
      makeNode(this.#createName('w'), 'Const', [], { value: { ...makeLiteral(undefined, shape, dtype), data } }),
    );
  }

  addReshape = (x, ...shape) => this.addOp('Reshape', [x, this.addInts(...shape)]);
  addTranspose = (x, ...perm) => this.addOp('Transpose', [x], { perm });
  addSlice = (x, start, stop) => this.addOp('Slice', [x, this.addInts(start), this.addInts(stop), this.addInts(-1)]);

  // Multiplies `x` by a weight of shape [rows, columns] in the given format.
  addLinear(x, rows, columns, format = 'float32') {
    return linearBuilders[format](this, x, rows, columns);
  }

  toGraph(opset = 23) {
    return makeGraph(this.inputs, this.nodes, this.outputs, { opset });
  }
}

const BLOCK_SIZE = 16;
const addScales = (b, ...shape) => b.addWeights(shape, 0.001, 0.004);

function addNBitsLinear(b, x, rows, columns, hasZeroPoints) {
  const blockCount = Math.ceil(rows / BLOCK_SIZE);
  const operands = [
    x,
    b.addQuantizedWeights([columns, blockCount, BLOCK_SIZE / 2], 'uint8'),
    b.addWeights(hasZeroPoints ? [columns * blockCount] : [columns, blockCount], 0.01, 0.04),
  ];
  if (hasZeroPoints) operands.push(b.addQuantizedWeights([columns * Math.ceil(blockCount / 2)], 'uint8'));
  return b.addOp('ms.MatMulNBits', operands, { K: rows, N: columns, bits: 4, block_size: BLOCK_SIZE });
}

const linearBuilders = {
  float32: (b, x, rows, columns) =>
    b.addOp('Add', [b.addOp('MatMul', [x, b.addWeights([rows, columns])]), b.addWeights([columns])]),
  transposed: (b, x, rows, columns) => b.addOp('MatMul', [x, b.addTranspose(b.addWeights([columns, rows]), 1, 0)]),
  gemm(b, x, rows, columns) {
    const operands = [b.addReshape(x, -1, rows), b.addWeights([columns, rows]), b.addWeights([columns])];
    const shape = b.addOp('Concat', [b.addOp('Shape', [x], { end: 2 }), b.addInts(columns)], { axis: 0 });
    return b.addOp('Reshape', [b.addOp('Gemm', operands, { transB: 1, beta: 0.5 }), shape]);
  },
  einsum: (b, x, rows, columns) => b.addOp('Einsum', [x, b.addWeights([rows, columns])], { equation: 'bsi,io->bso' }),
  qdq(b, x, rows, columns) {
    const operands = [b.addQuantizedWeights([rows, columns], 'int8'), addScales(b, columns)];
    return b.addOp('MatMul', [x, b.addOp('DequantizeLinear', operands, { axis: 1 })]);
  },
  int4(b, x, rows, columns) {
    const scales = b.addWeights([Math.ceil(rows / BLOCK_SIZE), columns], 0.01, 0.04);
    const operands = [b.addQuantizedWeights([rows, columns], 'int4'), scales];
    return b.addOp('MatMul', [x, b.addOp('DequantizeLinear', operands, { axis: 0, block_size: BLOCK_SIZE })]);
  },
  integer(b, x, rows, columns) {
    const [quantized, scale, zeroPoint] = b.addOp('DynamicQuantizeLinear', [x], {}, 3);
    const product = b.addOp('MatMulInteger', [
      quantized,
      b.addQuantizedWeights([rows, columns], 'uint8'),
      zeroPoint,
      b.addQuantizedWeights([columns], 'uint8'),
    ]);
    return b.addOp('Mul', [b.addOp('Cast', [product], { to: 1 }), b.addOp('Mul', [scale, addScales(b, columns)])]);
  },
  nbits: (b, x, rows, columns) => addNBitsLinear(b, x, rows, columns, false),
  asymmetricNbits: (b, x, rows, columns) => addNBitsLinear(b, x, rows, columns, true),
};

// Returns the queries, keys and values, each of shape [batch, length, heads * size].
function addProjections(b, x, { hiddenSize, heads, kvHeads, headSize, format, packing }) {
  const sizes = [heads, kvHeads, kvHeads].map((count) => count * headSize);
  if (!packing) return sizes.map((size) => b.addLinear(x, hiddenSize, size, format));
  const packed = b.addLinear(x, hiddenSize, sizes[0] + 2 * sizes[1], format);
  if (packing === 'split') return b.addOp('Split', [packed, b.addInts(...sizes)], { axis: -1 }, 3);
  const bounds = [0, sizes[0], sizes[0] + sizes[1], Number.MAX_SAFE_INTEGER];
  return sizes.map((_, i) => b.addSlice(packed, bounds[i], bounds[i + 1]));
}

const addCaches = (b, { kvHeads, headSize }) =>
  ['key', 'value'].map((kind) => b.addInput(`past.${kind}`, ['batch', kvHeads, 'past', headSize]));
const splitHeads = (b, x, headSize) => b.addTranspose(b.addReshape(x, 0, 0, -1, headSize), 0, 2, 1, 3);
const mergeHeads = (b, x) => b.addReshape(b.addTranspose(x, 0, 2, 1, 3), 0, 0, -1);
const addRotaryTables = (b, headSize) => [0, 1].map(() => b.addWeights([16, headSize / 2]));

function repeatHeads(b, x, { heads, kvHeads, headSize }) {
  const copies = b.addOp('Expand', [b.addOp('Unsqueeze', [x, b.addInts(2)]), b.addInts(1, 1, heads / kvHeads, 1, 1)]);
  return b.addReshape(copies, 0, heads, -1, headSize);
}

function exposeCaches(b, [context, ...caches]) {
  b.outputs.push(...caches);
  return context;
}

// Each returns the attention's result, of shape [batch, length, heads * size], and adds the caches as outputs.
const attentionBuilders = {
  decomposed(b, x, options) {
    const [query, ...rows] = addProjections(b, x, options).map((part) => splitHeads(b, part, options.headSize));
    const caches = addCaches(b, options).map((past, i) => b.addOp('Concat', [past, rows[i]], { axis: 2 }));
    const [key, value] = caches.map((cache) => repeatHeads(b, cache, options));
    const scores = b.addOp('MatMul', [query, b.addTranspose(key, 0, 1, 3, 2)]);
    const biased = b.addOp('Mul', [scores, b.addWeights([1, options.heads, 1, 1])]);
    return exposeCaches(b, [mergeHeads(b, b.addOp('MatMul', [b.addOp('Softmax', [biased]), value])), ...caches]);
  },
  // As torch.nn.MultiheadAttention: the heads are merged with the batch, and the mask is expanded to both.
  merged(b, x, { batchSize = 'batch', hiddenSize, heads, headSize, format }) {
    const packed = b.addReshape(b.addLinear(x, hiddenSize, 3 * heads * headSize, format), 0, 0, 3, heads, headSize);
    const length = b.addOp('Shape', [x], { start: 1, end: 2 });
    const addShape = (...parts) => b.addOp('Concat', parts, { axis: 0 });
    const [query, key, value] = [0, 1, 2].map((index) => {
      const part = b.addOp('Gather', [b.addTranspose(packed, 2, 0, 3, 1, 4), b.addConstant([index], [], 'int64')]);
      return b.addOp('Reshape', [part, addShape(b.addInts(-1), length, b.addInts(headSize))]);
    });
    const mask = b.addOp('Expand', [b.addInput('mask', [batchSize, 1, 1, 'length']), b.addInts(1, heads, 1, 1)]);
    const mergedMask = b.addOp('Reshape', [mask, addShape(b.addInts(-1, 1), length)]);
    const scores = b.addOp('Add', [b.addOp('MatMul', [query, b.addTranspose(key, 0, 2, 1)]), mergedMask]);
    const context = b.addOp('MatMul', [b.addOp('Softmax', [scores]), value]);
    return mergeHeads(b, b.addOp('Reshape', [context, addShape(b.addInts(-1, heads), length, b.addInts(headSize))]));
  },
  Attention(b, x, options) {
    const [query, key, value] = addProjections(b, x, options);
    const positions = b.addInput('positions', ['batch', 'length'], 'int64');
    const rotated = b.addOp('RotaryEmbedding', [query, ...addRotaryTables(b, options.headSize), positions], {
      num_heads: options.heads,
    });
    const attrs = { q_num_heads: options.heads, kv_num_heads: options.kvHeads };
    return exposeCaches(b, b.addOp('Attention', [rotated, key, value, '', ...addCaches(b, options)], attrs, 3));
  },
  projectingAttention(b, x, { hiddenSize, heads, headSize }) {
    const size = heads * headSize;
    const past = b.addInput('past.key', [2, 'batch', heads, 'past', headSize]);
    const operands = [x, b.addWeights([hiddenSize, 3 * size]), b.addWeights([3 * size]), '', past];
    return exposeCaches(
      b,
      b.addOp('ms.Attention', operands, { num_heads: heads, qkv_hidden_sizes: [size, size, size] }, 2),
    );
  },
  MultiHeadAttention(b, x, options) {
    const [query, key, value] = addProjections(b, x, options);
    const positions = b.addInput('positions', ['batch', 'length'], 'int64');
    const rotated = b.addOp('ms.RotaryEmbedding', [query, positions, ...addRotaryTables(b, options.headSize)]);
    const bias = b.addWeights([3 * options.heads * options.headSize]);
    const operands = [rotated, key, value, bias, '', '', ...addCaches(b, options)];
    return exposeCaches(b, b.addOp('ms.MultiHeadAttention', operands, { num_heads: options.heads }, 3));
  },
  GroupQueryAttention(b, x, options) {
    const { hiddenSize, heads, kvHeads, headSize, format, packing } = options;
    const projections = packing
      ? [b.addLinear(x, hiddenSize, (heads + 2 * kvHeads) * headSize, format), '', '']
      : addProjections(b, x, options);
    const caches = addCaches(b, options);
    const total = b.addOp('Add', [
      b.addOp('Shape', [x], { start: 1, end: 2 }),
      b.addOp('Shape', [caches[0]], { start: 2, end: 3 }),
    ]);
    const lengths = [b.addOp('Sub', [total, b.addInts(1)]), b.addOp('Squeeze', [total])].map((length) =>
      b.addOp('Cast', [length], { to: 6 }),
    );
    const attrs = { num_heads: heads, kv_num_heads: kvHeads };
    return exposeCaches(b, b.addOp('ms.GroupQueryAttention', [...projections, ...caches, ...lengths], attrs, 3));
  },
};

function addMlp(b, x, { hiddenSize, mlpSize, format, packing }) {
  const [gate, up] = packing
    ? b.addOp('Split', [b.addLinear(x, hiddenSize, 2 * mlpSize, format)], { axis: -1, num_outputs: 2 }, 2)
    : [0, 1].map(() => b.addLinear(x, hiddenSize, mlpSize, format));
  return b.addLinear(b.addOp('Mul', [b.addOp('Sigmoid', [gate]), up]), mlpSize, hiddenSize, format);
}

// Returns a decoder with one layer, whose weight "embedding" is tied to its output projection.
export function makeDecoder(overrides = {}) {
  const defaults = {
    attention: 'decomposed',
    hiddenSize: 32,
    heads: 4,
    headSize: 16,
    mlpSize: 128,
    vocabularySize: 64,
  };
  const options = { ...defaults, kvHeads: overrides.heads ?? defaults.heads, ...overrides };
  const { hiddenSize, heads, headSize, format } = options;
  const b = new ModelBuilder();
  const normalize = (x) => b.addOp('LayerNormalization', [x, b.addWeights([hiddenSize], 0.5, 1)]);
  const embedding = b.addWeights([options.vocabularySize, hiddenSize], -1, 1, 'embedding');
  let x = b.addOp('Gather', [embedding, b.addInput('tokens', [options.batchSize ?? 'batch', 'length'], 'int64')]);
  const context = attentionBuilders[options.attention](b, normalize(x), options);
  x = b.addOp('Add', [x, b.addLinear(context, heads * headSize, hiddenSize, format)]);
  x = b.addOp('Add', [x, addMlp(b, normalize(x), options)]);
  b.outputs.unshift(b.addOp('MatMul', [normalize(x), b.addTranspose(embedding, 1, 0)]));
  return b.toGraph();
}
