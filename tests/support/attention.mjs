// Builds decomposed attention and rotary embeddings as JSON graphs, in the forms that exporters write.
import { countElements, makeConstant, makeGraph, makeNode, makeTensor, Random } from './graphs.mjs';

export const LOWEST = { float32: -3.4028234663852886e38, float16: -65504 };
const DTYPE_NUMBERS = { float32: 1, float16: 10, float64: 11 };

// Computes in `dtype`, behind float32 inputs and outputs.
export class GraphBuilder {
  inputs = [];
  nodes = [];

  constructor(dtype = 'float32') {
    this.dtype = dtype;
  }

  addNode(op, inputs, attrs) {
    this.nodes.push(makeNode(`${op}_${this.nodes.length}`, op, inputs, attrs));
    return this.nodes.at(-1).name;
  }

  addCast(value, dtype) {
    return this.addNode('Cast', [value], { to: DTYPE_NUMBERS[dtype] });
  }

  addInput(name, shape, dtype = 'float32') {
    this.inputs.push(makeTensor(name, shape, dtype));
    return dtype === 'float32' && this.dtype !== dtype ? this.addCast(name, this.dtype) : name;
  }

  addConstant(values, shape, dtype = this.dtype) {
    const elements = values.map((value) => (value === -Infinity ? '-inf' : value));
    this.nodes.push(makeConstant(`constant_${this.nodes.length}`, elements, shape, dtype));
    return this.nodes.at(-1).name;
  }

  addScalar(value, dtype) {
    return this.addConstant([value], [], dtype);
  }

  addInts(values) {
    return this.addConstant(values, [values.length], 'int64');
  }

  addWeights(shape) {
    return this.addConstant(new Random(this.nodes.length + 1).nextFloats(countElements(shape)), shape);
  }

  // Adds a node whose operands after the first are int64 vectors.
  addWithInts(op, value, ...vectors) {
    return this.addNode(op, [value, ...vectors.map((vector) => this.addInts(vector))]);
  }

  addTranspose(value, perm) {
    return this.addNode('Transpose', [value], { perm });
  }

  addSlice(value, start, end, step = 1) {
    return this.addWithInts('Slice', value, [start], [end], [-1], [step]);
  }

  addConcat(values, axis = -1) {
    return this.addNode('Concat', values, { axis });
  }

  // Interleaves the last axes of two tensors of rank 4.
  addInterleave(a, b) {
    const pairs = this.addConcat([a, b].map((value) => this.addWithInts('Unsqueeze', value, [-1])));
    return this.addWithInts('Reshape', pairs, [0, 0, 0, -1]);
  }

  buildGraph(outputs, opset = 23) {
    const names = outputs.map((output) => (this.dtype === 'float32' ? output : this.addCast(output, 'float32')));
    return makeGraph(this.inputs, this.nodes, names, { opset });
  }
}

// Each form rotates `x`, of rank 4 with `width` elements on its last axis, by tables of half that width.
export const rotationForms = {
  rotateHalf(builder, x, width, cos, sin) {
    const [a, b] = [builder.addSlice(x, 0, width / 2), builder.addSlice(x, width / 2, width)];
    const rotated = builder.addConcat([builder.addNode('Neg', [b]), a]);
    return builder.addNode('Add', [
      builder.addNode('Mul', [x, builder.addConcat([cos, cos])]),
      builder.addNode('Mul', [builder.addConcat([sin, sin]), rotated]),
    ]);
  },
  rotateEveryTwo(builder, x, width, cos, sin) {
    const [a, b] = [builder.addSlice(x, 0, width, 2), builder.addSlice(x, 1, width, 2)];
    const rotated = builder.addInterleave(builder.addNode('Neg', [b]), a);
    return builder.addNode('Add', [
      builder.addNode('Mul', [rotated, builder.addInterleave(sin, sin)]),
      builder.addNode('Mul', [x, builder.addInterleave(cos, cos)]),
    ]);
  },
  separateHalves(builder, x, width, cos, sin) {
    const halves = [builder.addSlice(x, 0, width / 2), builder.addSlice(x, width / 2, width)];
    return builder.addConcat(addComplexProduct(builder, halves, cos, sin));
  },
  complexPairs(builder, x, width, cos, sin) {
    const pairs = builder.addWithInts('Reshape', x, [0, 0, 0, width / 2, 2]);
    const parts = [0, 1].map((index) =>
      builder.addNode('Gather', [pairs, builder.addScalar(index, 'int64')], { axis: 4 }),
    );
    return builder.addInterleave(...addComplexProduct(builder, parts, cos, sin));
  },
};

function addComplexProduct(builder, [a, b], cos, sin) {
  const addProduct = (...factors) => builder.addNode('Mul', factors);
  return [
    builder.addNode('Sub', [addProduct(a, cos), addProduct(b, sin)]),
    builder.addNode('Add', [addProduct(a, sin), addProduct(cos, b)]),
  ];
}

// Rotates the first `rotatedWidth` of `width` elements.
export function addRotation(builder, form, x, width, rotatedWidth, tables) {
  if (rotatedWidth === width) return rotationForms[form](builder, x, width, ...tables);
  const rotated = rotationForms[form](builder, builder.addSlice(x, 0, rotatedWidth), rotatedWidth, ...tables);
  return builder.addConcat([rotated, builder.addSlice(x, rotatedWidth, width)]);
}

// Each form applies the boolean `visible` to `scores`.
export const maskForms = {
  additive: (builder, scores, visible, fill) =>
    builder.addNode('Add', [
      builder.addNode('Where', [visible, builder.addScalar(0), builder.addScalar(fill)]),
      scores,
    ]),
  where: (builder, scores, visible, fill) => builder.addNode('Where', [visible, scores, builder.addScalar(fill)]),
  maskedFill: (builder, scores, visible, fill) =>
    builder.addNode('Where', [builder.addNode('Not', [visible]), builder.addScalar(fill), scores]),
};

const HEAD_SIZE = 8;

function addRepeatedHeads(builder, value, headCount, groupSize) {
  if (groupSize === 1) return value;
  const repeated = builder.addWithInts('Expand', builder.addWithInts('Unsqueeze', value, [2]), [1, 1, groupSize, 1, 1]);
  return builder.addWithInts('Reshape', repeated, [0, headCount * groupSize, -1, HEAD_SIZE]);
}

// Returns Q, K and V as [batch, head, sequence, size].
function addProjections(builder, { headCount, kvHeadCount, isPacked, isCross }) {
  const widths = [headCount, kvHeadCount, kvHeadCount].map((count) => count * HEAD_SIZE);
  const x = builder.addInput('x', ['batch', 'sequence', 4]);
  const context = isCross ? builder.addInput('context', ['context_batch', 'keys', 4]) : x;
  const addProjection = (input, width) => builder.addNode('MatMul', [input, builder.addWeights([4, width])]);
  const packed = isPacked && !isCross && addProjection(x, widths[0] + 2 * widths[1]);
  const starts = [0, widths[0], widths[0] + widths[1]];
  return widths.map((width, i) => {
    const flat = packed
      ? builder.addSlice(packed, starts[i], starts[i] + width)
      : addProjection(i ? context : x, width);
    return builder.addTranspose(
      builder.addWithInts('Reshape', flat, [0, 0, width / HEAD_SIZE, HEAD_SIZE]),
      [0, 2, 1, 3],
    );
  });
}

function addScores(builder, query, key, { scaleAt = ['scores'], usesEinsum }) {
  const addScale = (value, position) =>
    scaleAt.includes(position)
      ? builder.addNode(position === 'scores' ? 'Div' : 'Mul', [
          value,
          builder.addScalar(position === 'scores' ? 2 : 0.5),
        ])
      : value;
  const operands = [
    addScale(query, 'query'),
    addScale(usesEinsum ? key : builder.addTranspose(key, [0, 1, 3, 2]), 'key'),
  ];
  const product = usesEinsum
    ? builder.addNode('Einsum', operands, { equation: 'bhqd,bhkd->bhqk' })
    : builder.addNode('MatMul', operands);
  return addScale(product, 'scores');
}

// One attention layer. `mask` is { form, fill, shape }, and `rotation` is { form, width }. `editScores` and
// `editProbabilities` take the builder and a tensor, and return a tensor.
export function makeAttention(options = {}) {
  const { dtype, headCount = 4, kvHeadCount = headCount, mask, biasShape, rotation, hasCache, opset } = options;
  const { editScores = (_, value) => value, editProbabilities = (_, value) => value } = options;
  const builder = new GraphBuilder(dtype);
  let [query, key, value] = addProjections(builder, { ...options, headCount, kvHeadCount });
  if (rotation) {
    const angles = builder.addInput('angles', [1, 1, 'sequence', rotation.width / 2]);
    const tables = ['Cos', 'Sin'].map((op) => builder.addNode(op, [angles]));
    [query, key] = [query, key].map((x) => addRotation(builder, rotation.form, x, HEAD_SIZE, rotation.width, tables));
  }
  if (hasCache)
    [key, value] = [key, value].map((x, i) =>
      builder.addConcat([builder.addInput(`past_${i}`, ['batch', kvHeadCount, 'past', HEAD_SIZE]), x], 2),
    );
  const cacheOutputs = hasCache ? [key, value] : [];
  [key, value] = [key, value].map((x) => addRepeatedHeads(builder, x, kvHeadCount, headCount / kvHeadCount));
  let scores = addScores(builder, query, key, options);
  if (biasShape)
    scores = builder.addNode('Add', [scores, builder.addNode('Tanh', [builder.addInput('bias', biasShape)])]);
  if (mask) scores = maskForms[mask.form](builder, scores, builder.addInput('visible', mask.shape, 'bool'), mask.fill);
  const probabilities = editProbabilities(
    builder,
    builder.addNode('Softmax', [editScores(builder, scores)], { axis: -1 }),
  );
  const output = options.usesEinsum
    ? builder.addNode('Einsum', [probabilities, value], { equation: 'bhqk,bhkd->bqhd' })
    : builder.addTranspose(builder.addNode('MatMul', [probabilities, value]), [0, 2, 1, 3]);
  return builder.buildGraph(
    [builder.addWithInts('Reshape', output, [0, 0, headCount * HEAD_SIZE]), ...cacheOutputs],
    opset,
  );
}

// PyTorch's scaled_dot_product_attention replaces the NaN of a fully masked row by 0.
export function addNanGuard(builder, probabilities) {
  return builder.addNode('Where', [builder.addNode('IsNaN', [probabilities]), builder.addScalar(0), probabilities]);
}

// Attention with the batch and head axes merged, whose mask is added at rank 4, as in BART and Whisper. All
// target shapes are computed from the input "x".
export function makeMergedHeadAttention(isCross) {
  const builder = new GraphBuilder();
  const x = builder.addInput('x', ['batch', 'sequence', 8]);
  const context = isCross ? builder.addInput('context', ['context_batch', 'keys', 8]) : x;
  const addSize = (value, axis) => builder.addNode('Shape', [value], { start: axis, end: axis + 1 });
  const addReshape = (value, ...sizes) =>
    builder.addNode('Reshape', [
      value,
      builder.addConcat(
        sizes.map((size) => (typeof size === 'number' ? builder.addInts([size]) : size)),
        0,
      ),
    ]);
  const [batch, length] = [addSize(x, 0), addSize(x, 1)];
  const mergedBatch = builder.addWithInts('Mul', batch, [2]);
  const [query, key, value] = [x, context, context].map((input, i) => {
    const heads = addReshape(
      builder.addNode('MatMul', [input, builder.addWeights([8, 8])]),
      batch,
      i ? -1 : length,
      2,
      4,
    );
    return addReshape(builder.addTranspose(heads, [0, 2, 1, 3]), mergedBatch, -1, 4);
  });
  const keyCount = addSize(key, 1);
  const scores = addReshape(
    builder.addNode('MatMul', [query, builder.addTranspose(key, [0, 2, 1])]),
    batch,
    2,
    length,
    keyCount,
  );
  const visible = builder.addInput('visible', ['batch', 1, 'sequence', 'keys'], 'bool');
  const masked = addReshape(
    maskForms.additive(builder, scores, visible, LOWEST.float32),
    mergedBatch,
    length,
    keyCount,
  );
  return builder.buildGraph([builder.addNode('MatMul', [builder.addNode('Softmax', [masked]), value])]);
}
