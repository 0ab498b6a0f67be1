// fuse with the target "cpu": what becomes one kernel, what is left to ONNX Runtime, and the loop-level operators.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { addNanGuard, GraphBuilder, LOWEST, makeAttention, rotationForms } from '../support/attention.mjs';
import { makeGraph, makeIfNode, makeNode, makeTensor } from '../support/graphs.mjs';
import { KernelBuilder, makeFusedModel } from '../support/kernels.mjs';
import { assertKernelOutputs, interpretModel } from '../support/loop-nest.mjs';
import { assertSameOutputs, createFeed, ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';
import { ModelBuilder } from '../support/transformers.mjs';

const server = startSharedServer();
const makeFeed = (shapes) =>
  createFeed({ inputs: Object.entries(shapes).map(([name, shape]) => makeTensor(name, shape)) });

// `addNodes` takes a ModelBuilder and returns the names of the outputs.
function buildModel(inputs, addNodes, opset = 23) {
  const builder = new ModelBuilder();
  for (const [name, shape] of Object.entries(inputs)) builder.addInput(name, shape);
  const outputs = [addNodes(builder)].flat();
  return makeGraph(builder.inputs, builder.nodes, outputs, { opset });
}

// Checks the sorted operators of the root, and the outputs for each feed. A model of kernels is also interpreted.
async function assertFusion(source, operators, { feeds = [createFeed(source)], params, tolerance } = {}) {
  const name = await server.submitGraph(source);
  const expected = await runModel(await server.exportGraph(name), ...feeds);
  const fuse = { name: 'fuse', params: { target: 'cpu', ...params } };
  const [report] = (await server.runPasses(name, fuse, 'unfold')).passes;
  const model = JSON.parse(await server.exportGraph(name, 'json'));
  const text = String(await server.exportGraph(name, 'text'));
  const listed = model.nodes.map(({ op }) => op).filter((op) => op !== 'Const');
  assert.equal(listed.sort().join(' '), operators, text);
  for (const [i, actual] of (await runModel(await server.exportGraph(name), ...feeds)).entries()) {
    assertSameOutputs(actual, expected[i], tolerance);
    if (operators === 'Kernel' && !tolerance)
      assertSameOutputs(interpretModel(model, feeds[i], {}, { hasNominalSizes: true }), expected[i]);
  }
  assert.equal((await server.runPasses(name, fuse)).passes[0].changed, false);
  return { name, text, stats: report.stats, reasons: (report.notes ?? []).map(({ reason }) => reason).join('\n') };
}

const countMatches = (text, pattern) => text.match(pattern)?.length ?? 0;

const normalizations = {
  LayerNormalization: (b, x) => b.addOp('LayerNormalization', [x, b.addWeights([8]), b.addWeights([8])]),
  RMSNormalization: (b, x) => b.addOp('RMSNormalization', [x, b.addWeights([8])]),
  'a decomposed RMS normalisation': (b, x) => {
    const mean = b.addOp('ReduceMean', [b.addOp('Pow', [x, b.addConstant([2], [])]), b.addInts(-1)]);
    return b.addOp('Div', [x, b.addOp('Sqrt', [b.addOp('Add', [mean, b.addConstant([1e-5], [])])])]);
  },
};

for (const [title, addNormalization] of Object.entries(normalizations))
  test(`${title} and its residual Add are one kernel, also when a batch of 1 broadcasts`, async () => {
    const source = buildModel({ x: ['batch', 'length', 8], skip: ['batch', 'length', 8] }, (b) => {
      const sum = b.addOp('Add', ['x', 'skip']);
      return [sum, addNormalization(b, sum)];
    });
    const feeds = [createFeed(source), makeFeed({ x: [2, 3, 8], skip: [1, 3, 8] })];
    const { text, stats } = await assertFusion(source, 'Kernel', { feeds });
    assert.equal(countMatches(text, /passbook\.Store/g), 2);
    assert.equal(stats.kernels, 1);
  });

for (const form of Object.keys(rotationForms))
  test(`a rotary embedding in the form "${form}" is one kernel`, async () => {
    const builder = new GraphBuilder();
    const x = builder.addInput('x', ['batch', 2, 'length', 8]);
    const tables = ['cos', 'sin'].map((name) => builder.addInput(name, [1, 1, 'length', 4]));
    await assertFusion(builder.buildGraph([rotationForms[form](builder, x, 8, ...tables)]), 'Kernel');
  });

for (const interleaved of [0, 1])
  test(`RotaryEmbedding with interleaved=${interleaved} is one kernel`, async () => {
    const inputs = { x: ['batch', 2, 'length', 8], cos: ['batch', 'length', 4], sin: ['batch', 'length', 4] };
    await assertFusion(
      buildModel(inputs, (b) => b.addOp('RotaryEmbedding', ['x', 'cos', 'sin'], { interleaved })),
      'Kernel',
    );
  });

test('a masked Softmax is one kernel without a temporary, and the Shape that slices its mask is removed', async () => {
  const source = buildModel({ scores: ['batch', 2, 'length', 'total'], mask: ['batch', 1, 'length', 'limit'] }, (b) => {
    const scaled = b.addOp('Mul', ['scores', b.addConstant([0.5], [])]);
    const mask = b.addOp('Slice', ['mask', b.addInts(0), b.addOp('Shape', [scaled], { start: 3 }), b.addInts(3)]);
    return b.addOp('Softmax', [b.addOp('Add', [scaled, mask])]);
  });
  const feeds = [createFeed(source, { limit: 6, total: 5 }), makeFeed({ scores: [2, 2, 3, 5], mask: [1, 1, 1, 1] })];
  const { text } = await assertFusion(source, 'Kernel', { feeds });
  assert.equal(countMatches(text, /passbook\.Store/g), 1);
});

test('a head split, a cache append and the repetition of heads are one kernel, also for an empty cache', async () => {
  const source = buildModel({ x: ['batch', 'length', 8], past: ['batch', 2, 'past', 4] }, (b) => {
    const heads = b.addTranspose(b.addOp('Reshape', ['x', b.addInts(0, 0, 2, 4)]), 0, 2, 1, 3);
    const present = b.addOp('Concat', ['past', heads], { axis: 2 });
    const repeated = b.addOp('Expand', [b.addOp('Unsqueeze', [present, b.addInts(2)]), b.addInts(1, 1, 3, 1, 1)]);
    return [present, b.addOp('Reshape', [repeated, b.addInts(0, 6, -1, 4)])];
  });
  const feeds = [createFeed(source), makeFeed({ x: [2, 3, 8], past: [5, 2, 0, 4] })];
  const { text } = await assertFusion(source, 'Kernel', { feeds });
  assert.equal(countMatches(text, /passbook\.Store/g), 2);
});

test("a Reshape by another input's sizes is fused, and its element count is checked at run time", async () => {
  const source = buildModel({ x: ['batch', 8], other: ['batch'] }, (b) => {
    const target = b.addOp('Concat', [b.addOp('Shape', ['other']), b.addInts(-1, 4)], { axis: 0 });
    return b.addTranspose(b.addOp('Reshape', [b.addOp('Neg', ['x']), target], { allowzero: 1 }), 1, 0, 2);
  });
  const feeds = [createFeed(source), makeFeed({ x: [4, 8], other: [2] })];
  const { name, text } = await assertFusion(source, 'Kernel', { feeds });
  assert.match(text, /equal_sizes/);
  await assert.rejects(runModel(await server.exportGraph(name), makeFeed({ x: [4, 8], other: [3] })));
});

test('embeddings are fused with the positions, and an index out of range still fails', async () => {
  const source = buildModel({}, (b) => {
    const tokens = b.addInput('tokens', ['batch', 'length'], 'int64');
    const [zero, one] = [0, 1].map((value) => b.addConstant([value], [], 'int64'));
    const positions = b.addOp('Range', [zero, b.addOp('Gather', [b.addOp('Shape', [tokens]), one]), one]);
    return b.addOp(
      'Add',
      [tokens, positions].map((indexes) => b.addOp('Gather', [b.addWeights([4, 2]), indexes])),
    );
  });
  const makeTokens = (...tokens) => ({ tokens: new ort.Tensor('int64', BigInt64Array.from(tokens, BigInt), [1, 3]) });
  const { name, text } = await assertFusion(source, 'Kernel', { feeds: [makeTokens(3, -4, 2)] });
  assert.match(text, /passbook\.Iota[\s\S]*passbook\.IndexedLoad/);
  await assert.rejects(runModel(await server.exportGraph(name), makeTokens(0, 4, 0)), /out of data bounds/);
});

test('a GatherND is fused, and checks each index of a tuple', async () => {
  const source = buildModel({ x: ['n', 3] }, (b) =>
    b.addOp('GatherND', [b.addOp('Neg', ['x']), b.addInput('tuples', [1, 2], 'int64')]),
  );
  const makeTuple = (...tuple) => ({
    ...makeFeed({ x: [4, 3] }),
    tuples: new ort.Tensor('int64', BigInt64Array.from(tuple, BigInt), [1, 2]),
  });
  const { name } = await assertFusion(source, 'Kernel', { feeds: [makeTuple(3, -3), makeTuple(-1, 2)] });
  for (const feed of [makeTuple(0, 3), makeTuple(1, -4)])
    await assert.rejects(runModel(await server.exportGraph(name), feed), /out of data bounds/);
});

test('independent groups share a kernel unless one depends on the other through a product', async () => {
  const addChain = (b, x) => b.addOp('Tanh', [b.addOp('Neg', [x])]);
  const inputs = { x: ['n', 4], y: ['m', 2, 4] };
  await assertFusion(
    buildModel(inputs, (b) => [addChain(b, 'x'), addChain(b, 'y')]),
    'Kernel',
  );
  const dependent = buildModel(inputs, (b) => addChain(b, b.addOp('MatMul', [addChain(b, 'x'), b.addWeights([4, 4])])));
  await assertFusion(dependent, 'Kernel Kernel MatMul');
});

test('sibling products are merged before a gated activation, unless their weights are shared', async () => {
  const buildGated = (sharesWeights) =>
    buildModel({ x: ['batch', 4] }, (b) => {
      const weights = [b.addWeights([4, 6]), b.addWeights([4, 6])];
      const [gate, up] = weights.map((matrix) => b.addOp('MatMul', ['x', matrix]));
      const y = b.addOp('Mul', [b.addOp('Mul', [gate, b.addOp('Sigmoid', [gate])]), up]);
      return sharesWeights ? [y, b.addOp('Gemm', ['x', weights[0]])] : y;
    });
  await assertFusion(buildGated(false), 'Concat Kernel MatMul');
  await assertFusion(buildGated(true), 'Gemm Kernel MatMul MatMul');
});

test('a MatMul with an inner size of 1, and the bias of a Gemm, move into the kernel', async () => {
  const buildProduct = (size) =>
    buildModel({ a: ['n', size], b: [size, 'm'] }, (b) => b.addOp('Cos', [b.addOp('MatMul', ['a', 'b'])]));
  await assertFusion(buildProduct(1), 'Kernel');
  await assertFusion(buildProduct(2), 'Cos MatMul');
  const buildGemm = (addUser) =>
    buildModel({ x: ['n', 4] }, (b) => addUser(b, b.addOp('Gemm', ['x', b.addWeights([4, 6]), b.addWeights([6])])));
  await assertFusion(
    buildGemm((b, y) => b.addOp('Reshape', [y, b.addInts(0, 2, 3)])),
    'Kernel MatMul',
  );
  await assertFusion(
    buildGemm((b, y) => b.addOp('Relu', [y])),
    'Gemm Relu',
  );
});

test('an attention layer has three kernels, and the Transpose of its keys is left for the MatMul', async () => {
  const source = makeAttention({
    kvHeadCount: 2,
    hasCache: true,
    rotation: { form: Object.keys(rotationForms)[0], width: 4 },
    editProbabilities: addNanGuard,
  });
  const { text } = await assertFusion(source, 'Concat Kernel Kernel Kernel MatMul MatMul MatMul Transpose');
  assert.match(text, /Transpose\(\S+\) \{perm=\[0,1,3,2\]\}/);
});

// Multiplies the queries, of 6 heads or one, by a cache of 2 heads that a Reshape to `target` repeats.
const buildGroupedProduct = (target) =>
  buildModel({ query: ['batch', 'heads', 'length', 4], cache: [2, 2, 'total', 4] }, (b) => {
    const present = b.addOp('Neg', ['cache']);
    const repeated = b.addOp('Expand', [b.addOp('Unsqueeze', [present, b.addInts(2)]), b.addInts(1, 1, 3, 1, 1)]);
    const keys = b.addTranspose(b.addOp('Reshape', [repeated, b.addInts(...target)]), 0, 1, 3, 2);
    return [present, b.addOp('Tanh', [b.addOp('MatMul', ['query', keys])])];
  });

test('grouped query heads share one product with the cache, which is not copied', async () => {
  const feeds = [6, 1].map((heads) => makeFeed({ query: [1, heads, 5, 4], cache: [2, 2, 7, 4] }));
  const operators = 'Kernel Kernel MatMul Transpose';
  const { text } = await assertFusion(buildGroupedProduct([2, 6, -1, 4]), operators, { feeds });
  assert.match(text, /= Transpose\(t0\)/);
  // This Reshape also moves the batch into the length.
  const other = await assertFusion(buildGroupedProduct([1, 6, -1, 4]), 'Kernel MatMul Tanh Transpose', { feeds });
  assert.doesNotMatch(other.text, /= Transpose\(t0\)/);
});

test('float16 products run in float32, and only the Casts of the model round', async () => {
  const builder = new GraphBuilder('float16');
  const x = builder.addNode('Neg', [builder.addInput('x', ['n', 4])]);
  const product = builder.addNode('MatMul', [x, builder.addWeights([4, 4])]);
  const softmax = builder.addNode('Softmax', [builder.addNode('Max', [product, builder.addScalar(LOWEST.float16)])]);
  const source = builder.buildGraph([softmax]);
  const { text } = await assertFusion(source, 'Cast Kernel Kernel MatMul', { tolerance: 1e-2 });
  assert.equal(countMatches(text, /Cast\(\S+\) \{to=10\}/g), 1);
});

test('the operators between convolutions, and quantised patterns, are left to the runtime', async () => {
  const block = buildModel({ x: [1, 2, 4, 4] }, (b) => {
    const [left, right] = [0, 1].map(() => b.addOp('Conv', ['x', b.addWeights([2, 2, 1, 1])]));
    const activation = b.addOp('Relu', [b.addOp('Add', [left, right])]);
    return b.addOp('Neg', [b.addTranspose(activation, 0, 2, 3, 1)]);
  });
  const { reasons } = await assertFusion(block, 'Add Conv Conv Kernel Relu');
  assert.match(reasons, /ONNX Runtime optimises it together with a convolution/);
  const quantized = buildModel({ x: ['n', 4] }, (b) => {
    const scale = b.addConstant([0.1], []);
    const x = b.addOp('DequantizeLinear', [b.addOp('QuantizeLinear', ['x', scale]), scale]);
    return b.addOp('QuantizeLinear', [b.addOp('Softmax', [b.addOp('Add', [x, x])]), scale]);
  });
  await assertFusion(quantized, 'Add DequantizeLinear QuantizeLinear QuantizeLinear Softmax');
});

test('views, constants, leading-axis reductions, kept nodes and old opsets are not fused', async () => {
  const inputs = { x: ['n', 4] };
  const views = buildModel(inputs, (b) => b.addOp('Flatten', [b.addOp('Unsqueeze', ['x', b.addInts(1)])]));
  await assertFusion(views, 'Flatten Unsqueeze');
  const constants = buildModel(inputs, (b) =>
    b.addOp('MatMul', ['x', b.addOp('Neg', [b.addTranspose(b.addWeights([90, 4]), 1, 0)])]),
  );
  await assertFusion(constants, 'MatMul Neg Transpose');
  const columns = buildModel(inputs, (b) => b.addOp('ReduceSum', [b.addOp('Neg', ['x']), b.addInts(0)]));
  assert.match((await assertFusion(columns, 'Neg ReduceSum')).reasons, /reductions of the trailing axes/);
  const buildChain = (opset) => buildModel(inputs, (b) => b.addOp('Abs', [b.addOp('Neg', ['x'])]), opset);
  assert.match((await assertFusion(buildChain(), 'Abs Neg', { params: { keep: ['t0'] } })).reasons, /kept/);
  assert.match((await assertFusion(buildChain(10), 'Abs Neg')).reasons, /needs opset 11/);
});

test('a tensor whose Shape another operator needs stays an output of its kernel', async () => {
  const source = buildModel({ x: ['n', 4] }, (b) => {
    const negated = b.addOp('Neg', ['x']);
    return [b.addOp('Abs', [negated]), b.addOp('Tile', ['x', b.addOp('Shape', [negated])])];
  });
  await assertFusion(source, 'Kernel Shape Tile');
});

test('a model whose untaken branch would fail stays loadable', async () => {
  const source = buildModel(
    { x: ['n', 4] },
    (b) => {
      const shape = b.addOp('Gather', [b.addOp('Shape', ['x']), b.addInts(1, 0)]);
      const reshaped = b.addOp('Reshape', [b.addOp('Neg', ['x']), shape]);
      const [failing, valid] = [
        [
          makeNode('squeezed', 'Squeeze', [reshaped], { axes: [0] }),
          makeNode('a', 'ReduceSum', ['squeezed'], { keepdims: 0 }),
        ],
        [makeNode('b', 'ReduceSum', [reshaped], { keepdims: 0 })],
      ].map((nodes) => makeGraph([], nodes, [makeTensor(nodes.at(-1).name, [])]));
      b.nodes.push(makeIfNode('y', b.addInput('flag', [], 'bool'), failing, valid));
      return 'y';
    },
    12,
  );
  const feed = { ...makeFeed({ x: [3, 4] }), flag: new ort.Tensor('bool', [false], []) };
  const { reasons } = await assertFusion(source, 'Gather If Neg Reshape Shape', { feeds: [feed] });
  assert.match(reasons, /a runtime would reject the node/);
});

test('operators that legalize has excluded are not created', async () => {
  const source = buildModel({ x: ['n', 4] }, (b) => {
    const products = [0, 1].map(() => b.addOp('MatMul', ['x', b.addWeights([4, 4])]));
    return b.addOp('Tanh', [b.addOp('Mul', products)]);
  });
  const name = await server.submitGraph(source);
  const legalize = { name: 'legalize', params: { unsupported: ['Concat'] } };
  await server.runPasses(name, legalize, { name: 'fuse', params: { target: 'cpu' } });
  assert.equal(await server.listOperators(name), 'Kernel Load Load MatMul MatMul Mul Output Store Tanh');
});

test('a chain beyond the size limit of a kernel is split', async () => {
  const source = buildModel({ x: ['n', 4] }, (b) =>
    Array.from({ length: 200 }).reduce((x, _, i) => (i % 2 ? b.addOp('Tanh', [x]) : b.addTranspose(x, 1, 0)), 'x'),
  );
  await assertFusion(source, 'Kernel Kernel');
});

// Sums each row of x.
function makeRowSumKernel({ attrs, extents = ['n', 1], shape = ['n'] } = {}) {
  const kernel = new KernelBuilder('y', ['n', 4]);
  const loaded = kernel.addLoad('x', ['n', 4]);
  const sum = kernel.addOp('Reduce', [loaded], { extents, attrs: { reduction: 'sum', axes: [1], ...attrs } });
  kernel.addStore(sum, { shape });
  return kernel;
}

const makeKernelModel = (node) => makeGraph([makeTensor('x', ['n', 4])], [node], ['y']);

test('a hand-written Reduce is exported, and unfold does not merge it', async () => {
  const source = makeKernelModel(makeRowSumKernel().buildNode());
  const feed = createFeed(source);
  const reference = buildModel({ x: ['n', 4] }, (b) => b.addOp('ReduceSum', ['x', b.addInts(1)], { keepdims: 0 }));
  const [outputs] = await runModel(await server.exportGraph(await server.submitGraph(reference)), feed);
  await assertKernelOutputs(server, await server.submitGraph(source), feed, {}, { y: Object.values(outputs)[0] });
  const fused = await server.submitGraph(makeFusedModel(source.inputs, source.nodes, ['y']));
  assert.match((await server.runPasses(fused, 'unfold')).passes[0].notes[0].reason, /has a Reduce/);
});

test('malformed loop-level operators are rejected', async () => {
  const assertRejected = (node, detail) =>
    server.assertError(400, detail, 'PUT', '/v1/graphs/bad', makeKernelModel(node));
  const cases = [
    [{ attrs: { reduction: 'median' } }, /must be sum, mean, max, min or prod/],
    [{ attrs: { axes: [2] } }, /distinct indexes of the kernel's 2 axes/],
    [{ extents: ['n', 4] }, /is 4, but the inputs give 1/],
    [{ shape: ['m'] }, /do not write each element/],
  ];
  for (const [overrides, detail] of cases) await assertRejected(makeRowSumKernel(overrides).buildNode(), detail);
  const oddSizes = makeRowSumKernel().buildNode();
  oddSizes.graphs.body.attrs.equal_sizes = ['n'];
  await assertRejected(oddSizes, /even number of strings/);
  const floatIota = makeRowSumKernel();
  floatIota.addOp('Iota', []);
  await assertRejected(floatIota.buildNode(), /must declare the dtype int64/);
  for (const [attrs, detail] of [
    [{ index_size: 4 }, /"index_stride" must be one size/],
    [{ index_size: 4, index_stride: 1 }, /must declare the dtype int32 or int64/],
  ]) {
    const kernel = makeRowSumKernel();
    kernel.addOp('IndexedLoad', ['in0', 'load0'], { attrs });
    await assertRejected(kernel.buildNode(), detail);
  }
  const outside = makeNode('y', 'Reduce', ['x'], { reduction: 'sum', axes: [1] }, { domain: 'passbook' });
  await assertRejected(outside, /valid only in a kernel/);
});
