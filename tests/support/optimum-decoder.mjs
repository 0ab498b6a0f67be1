// A causal decoder with a KV cache and the interface of Hugging Face Optimum's exports, with seeded weights.
import { Exporter } from '../bench/models.mjs';
import { countElements, Random } from './graphs.mjs';
import { encodeModel } from './onnx.mjs';
import { ort } from './runtime.mjs';

const [FLOAT, INT64] = [1, 7];
export const SMALL_DECODER = { headCount: 8, headSize: 8, layerCount: 3, vocabularySize: 96 };

const makePort = (name, elemType, shape) => {
  const dim = shape.map((size) => (typeof size === 'number' ? { dimValue: size } : { dimParam: size }));
  return { name, type: { tensorType: { elemType, shape: { dim } } } };
};
const listCacheNames = (layerCount) =>
  Array.from({ length: layerCount }, (_, layer) => [`${layer}.key`, `${layer}.value`]).flat();

export function makeOptimumDecoder({ headCount, headSize, layerCount, vocabularySize } = SMALL_DECODER) {
  const [exporter, width] = [new Exporter(), headCount * headSize];
  const op = exporter.addOp.bind(exporter);
  const integers = exporter.addInt64Constant.bind(exporter);
  const real = exporter.addFloatConstant.bind(exporter);
  const rename = (name) => exporter.node.at(-1).output.fill(name)[0];
  const project = (x, from, to) =>
    op('MatMul', [x, exporter.addWeights([from, to], -2 / from ** 0.5, 2 / from ** 0.5)]);
  const normalize = (x) =>
    op('Div', [x, op('Sqrt', [op('Add', [op('ReduceMean', [op('Mul', [x, x])], { axes: [-1] }), real(1e-6)])])]);
  const projectHeads = (x) =>
    op('Transpose', [op('Reshape', [project(x, width, width), integers([0, 0, headCount, headSize])])], {
      perm: [0, 2, 1, 3],
    });
  const appendToCache = (name, x) => {
    op('Concat', [`past_key_values.${name}`, projectHeads(x)], { axis: 2 });
    return rename(`present.${name}`);
  };

  const totalLength = op('Gather', [op('Shape', ['attention_mask']), integers(1)]);
  const isVisible = op('LessOrEqual', [
    op('Range', [integers(0), totalLength, integers(1)]),
    op('Unsqueeze', ['position_ids', integers([1, 3])]),
  ]);
  const mask = op('Where', [isVisible, real(0), real(-1e9)]);
  let x = op('Gather', [exporter.addWeights([vocabularySize, width], -1, 1), 'input_ids']);
  for (let layer = 0; layer < layerCount; layer++) {
    const input = normalize(x);
    const [key, value] = ['key', 'value'].map((kind) => appendToCache(`${layer}.${kind}`, input));
    const scores = op('MatMul', [projectHeads(input), op('Transpose', [key], { perm: [0, 1, 3, 2] })]);
    const weights = op('Softmax', [op('Add', [op('Mul', [scores, real(headSize ** -0.5)]), mask])], { axis: -1 });
    const heads = op('Transpose', [op('MatMul', [weights, value])], { perm: [0, 2, 1, 3] });
    x = op('Add', [x, project(op('Reshape', [heads, integers([0, 0, width])]), width, width)]);
    const hidden = normalize(x);
    const [gate, up] = [0, 1].map(() => project(hidden, width, 3 * width));
    x = op('Add', [x, project(op('Mul', [op('Mul', [gate, op('Sigmoid', [gate])]), up]), 3 * width, width)]);
  }
  project(normalize(x), width, vocabularySize);
  const makeCachePorts = (prefix, length) =>
    listCacheNames(layerCount).map((name) =>
      makePort(`${prefix}.${name}`, FLOAT, ['batch', headCount, length, headSize]),
    );
  const graph = {
    name: 'decoder',
    node: exporter.node,
    initializer: exporter.initializer,
    input: [
      makePort('input_ids', INT64, ['batch', 'sequence']),
      makePort('attention_mask', INT64, ['batch', 'total']),
      makePort('position_ids', INT64, ['batch', 'sequence']),
      ...makeCachePorts('past_key_values', 'past'),
    ],
    output: [
      makePort(rename('logits'), FLOAT, ['batch', 'sequence', vocabularySize]),
      ...makeCachePorts('present', 'total'),
    ],
  };
  return encodeModel({ irVersion: 8, opsetImport: [{ version: 17 }], graph });
}

// The inputs for `tokens` after `pastLength` positions whose cache is random.
export function makeDecoderFeed(tokens, pastLength, { headCount, headSize, layerCount } = SMALL_DECODER) {
  const [random, cacheShape] = [new Random(pastLength), [1, headCount, pastLength, headSize]];
  const makeRow = (values) => new ort.Tensor('int64', BigInt64Array.from(values, BigInt), [1, values.length]);
  const makeCache = () => new ort.Tensor('float32', random.nextFloats(countElements(cacheShape)), cacheShape);
  return {
    input_ids: makeRow(tokens),
    attention_mask: makeRow(Array(pastLength + tokens.length).fill(1)),
    position_ids: makeRow(tokens.map((_, index) => pastLength + index)),
    ...Object.fromEntries(listCacheNames(layerCount).map((name) => [`past_key_values.${name}`, makeCache()])),
  };
}
