// convert-opset: each adapter against ONNX Runtime, the refusals, bodies, functions and the IR version.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeConstant,
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
  Random,
} from '../support/graphs.mjs';
import { decodeModel } from '../support/onnx.mjs';
import { assertRewrite, assertSameBehaviour, assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const NEWEST_TESTED_OPSET = 24;
const makePass = (opset) => ({ name: 'convert-opset', params: { opset } });
const makeFloatVector = (name, values) => makeConstant(name, values, [values.length]);

// Returns a graph of one `op` of the input "x". Each of `operands` is a constant node, an input, or null if omitted.
function makeOpGraph(opset, op, shape, attrs = {}, operands = [], { dtype, outputs = ['y'] } = {}) {
  const inputs = [makeTensor('x', shape, dtype), ...operands.filter((operand) => operand && !operand.op)];
  const node = makeNode('node', op, ['x', ...operands.map((operand) => operand?.name ?? '')], attrs, { outputs });
  return makeGraph(inputs, [...operands.filter((operand) => operand?.op), node], outputs, { opset });
}

async function assertRefusal(source, opset, detail) {
  const name = await server.submitGraph(source);
  await server.assertError(422, detail, 'POST', `/v1/graphs/${name}/passes`, { passes: [makePass(opset)] });
}

const image = ['n', 2, 5, 6];
const twoOutputs = { outputs: ['y', 'z'] };
const int64 = { dtype: 'int64' };
const makeScales = (height, width) => makeFloatVector('scales', [1, 1, height, width]);
const makeStatistics = (shape) => ['scale', 'bias', 'mean', 'variance'].map((name) => makeWeights(name, shape, 0.5, 2));
const makeRoiAlign = (opset, attrs) =>
  makeOpGraph(opset, 'RoiAlign', [1, 2, 5, 6], { output_height: 2, output_width: 2, ...attrs }, [
    makeConstant('rois', [0.5, 1, 4, 3], [1, 4]),
    makeInt64Vector('batch', [0]),
  ]);
const makePool = (opset, op, shape, attrs) =>
  makeOpGraph(opset, op, shape, { kernel_shape: [3, 3], strides: [2, 2], ceil_mode: 1, ...attrs });
const makeQuantization = (opset, scale, attrs) =>
  makeGraph([makeTensor('x', [2, 3])], [scale, makeNode('y', 'QuantizeLinear', ['x', 'scale'], attrs)], ['y'], {
    opset,
  });

function makeScan(opset, batch, attrs) {
  const body = makeGraph(
    [makeTensor('state', [2]), makeTensor('item', [2])],
    [makeNode('sum', 'Add', ['state', 'item']), makeNode('copy', 'Neg', ['sum'])],
    [makeTensor('sum', [2]), makeTensor('copy', [2])],
  );
  const inputs = [makeTensor('initial', [...batch, 2]), makeTensor('x', [...batch, 4, 2])];
  const operands = [...batch.map(() => ''), 'initial', 'x'];
  const scan = makeNode(
    'scan',
    'Scan',
    operands,
    { num_scan_inputs: 1, ...attrs },
    { graphs: { body }, ...twoOutputs },
  );
  return makeGraph(inputs, [scan], ['y', 'z'], { opset });
}

// Each row: a title, the source graph, the target opset, the resulting operators, and optionally sets of sizes.
const conversions = [
  ['an attribute becomes an input', makeOpGraph(11, 'Unsqueeze', [3], { axes: [0, -1] }), 13, 'Unsqueeze'],
  [
    'a constant input becomes an attribute',
    makeOpGraph(18, 'ReduceMean', image, {}, [makeInt64Vector('axes', [-1])]),
    13,
    'ReduceMean',
  ],
  [
    'an attribute at its default is dropped',
    makeOpGraph(14, 'Reshape', [6], { allowzero: 0 }, [makeInt64Vector('shape', [2, 3])]),
    13,
    'Reshape',
  ],
  ['negative axes', makeOpGraph(13, 'Unsqueeze', [3], {}, [makeInt64Vector('axes', [0, -1])]), 9, 'Unsqueeze'],
  [
    'Slice with unit steps',
    makeOpGraph(
      13,
      'Slice',
      image,
      {},
      [[1], [4], [-1], [1]].map((values, i) => makeInt64Vector(`c${i}`, values)),
    ),
    9,
    'Slice',
  ],
  ['Softmax of the last axis', makeOpGraph(11, 'Softmax', [3, 4]), 13, 'Softmax'],
  ['Softmax of several axes', makeOpGraph(11, 'Softmax', image), 14, 'Flatten Reshape Shape Softmax', [{}, { n: 0 }]],
  [
    'LogSoftmax of an inner axis',
    makeOpGraph(13, 'LogSoftmax', image, { axis: 1 }),
    11,
    'LogSoftmax Transpose Transpose',
  ],
  ['Hardmax with the default axis', makeOpGraph(13, 'Hardmax', image), 11, 'Hardmax'],
  ['a part of a Shape', makeOpGraph(15, 'Shape', ['n', 'm', 4], { start: -3, end: 2 }), 13, 'Shape Slice'],
  ['Split into equal parts', makeOpGraph(18, 'Split', [4, 3], { num_outputs: 2 }, [], twoOutputs), 11, 'Split'],
  ['Split with a smaller last part', makeOpGraph(18, 'Split', [5, 3], { num_outputs: 2 }, [], twoOutputs), 11, 'Split'],
  [
    'Split of a dynamic size',
    makeOpGraph(18, 'Split', [3, 'n'], { num_outputs: 2, axis: -1 }, [], twoOutputs),
    13,
    'Add Concat Div Gather Mul Shape Slice Split Sub',
    [{ n: 4 }, { n: 5 }],
  ],
  ['Split without sizes', makeOpGraph(11, 'Split', [4], {}, [], twoOutputs), 18, 'Split'],
  ['Pad with attributes', makeOpGraph(9, 'Pad', [2, 3], { pads: [0, 1, 2, 0], value: 1.5 }), 19, 'Pad'],
  [
    'Pad with axes',
    makeOpGraph(18, 'Pad', image, {}, [makeInt64Vector('pads', [1, 2]), null, makeInt64Vector('axes', [-2])]),
    13,
    'Pad',
  ],
  [
    'Pad that wraps',
    makeOpGraph(19, 'Pad', [2, 3], { mode: 'wrap' }, [makeInt64Vector('pads', [0, 1, 1, 2])]),
    18,
    'Concat Concat Identity Slice Slice Slice',
  ],
  [
    'Pad of int32',
    makeOpGraph(13, 'Pad', [2], {}, [makeInt64Vector('pads', [1, 2])], { dtype: 'int32' }),
    10,
    'Cast Cast Pad',
  ],
  ['Clip with attributes', makeOpGraph(9, 'Clip', [9], { min: -0.5 }), 13, 'Clip'],
  ['Clip with a variable bound', makeOpGraph(13, 'Clip', [9], {}, [makeTensor('low', [])]), 10, 'Max Min'],
  [
    'Clip with reversed bounds',
    makeOpGraph(13, 'Clip', [9], {}, [makeScalar('low', 1), makeScalar('high', 0)]),
    10,
    'Max Min',
  ],
  ['Clip of int64', makeOpGraph(13, 'Clip', [9], {}, [null, makeScalar('high', 2, 'int64')], int64), 11, 'Less Where'],
  ['Relu of int32', makeOpGraph(14, 'Relu', [9], {}, [], { dtype: 'int32' }), 13, 'Cast Cast Relu'],
  ['Max that broadcasts', makeOpGraph(13, 'Max', [2, 3], {}, [makeTensor('b', [3])]), 7, 'Max Sub'],
  ['Pow with an integer exponent', makeOpGraph(15, 'Pow', [9], {}, [makeScalar('power', 3, 'int64')]), 11, 'Pow'],
  [
    'Equal of floats',
    makeOpGraph(13, 'Equal', [3], {}, [makeTensor('b', [2, 3])]),
    9,
    'IsNaN IsNaN Less Less Not Or Or Or',
  ],
  ['Gemm without a bias', makeOpGraph(13, 'Gemm', [2, 3], {}, [makeWeights('w', [3, 4])]), 9, 'Gemm'],
  [
    'the smallest of TopK',
    makeOpGraph(13, 'TopK', [3, 5], { largest: 0 }, [makeInt64Vector('k', [2])], twoOutputs),
    9,
    'Neg Neg TopK',
  ],
  [
    'the last index of ArgMax',
    makeOpGraph(13, 'ArgMax', [4, 9], { axis: -1, select_last_index: 1 }, [], { dtype: 'int32' }),
    11,
    'ArgMax Slice Sub',
  ],
  ['a reduction over no axis', makeOpGraph(18, 'ReduceSumSquare', [2, 3], { noop_with_empty_axes: 1 }), 17, 'Mul'],
  [
    'ReduceMax of bool',
    makeOpGraph(20, 'ReduceMax', [9, 2], {}, [makeInt64Vector('axes', [1])], { dtype: 'bool' }),
    18,
    'Cast Cast ReduceMax',
  ],
  [
    'Scatter',
    makeOpGraph(9, 'Scatter', [4], {}, [makeInt64Vector('indices', [2, 0]), makeTensor('updates', [2])]),
    18,
    'ScatterElements',
  ],
  ['Upsample', makeOpGraph(7, 'Upsample', image, { scales: [1, 1, 1.5, 2] }), 19, 'Resize'],
  [
    'Resize that shrinks one axis and enlarges another',
    makeOpGraph(10, 'Resize', image, {}, [makeScales(0.6, 1.7)]),
    13,
    'Resize Resize',
  ],
  ['linear Resize', makeOpGraph(10, 'Resize', image, { mode: 'linear' }, [makeScales(0.6, 1.7)]), 11, 'Resize'],
  [
    'Resize to multiples',
    makeOpGraph(13, 'Resize', [1, 2, 3, 3], {}, [null, null, makeInt64Vector('sizes', [1, 2, 6, 9])]),
    7,
    'Upsample',
  ],
  [
    'Resize with axes and scales',
    makeOpGraph(18, 'Resize', image, { axes: [3, 2], mode: 'linear' }, [null, makeFloatVector('scales', [2, 1.5])]),
    11,
    'Resize',
  ],
  [
    'Resize with axes and sizes',
    makeOpGraph(18, 'Resize', image, { axes: [3] }, [null, null, makeInt64Vector('sizes', [9])]),
    13,
    'Concat Gather Resize Shape',
  ],
  [
    'Resize with tf_half_pixel_for_nn',
    makeOpGraph(
      11,
      'Resize',
      image,
      { coordinate_transformation_mode: 'tf_half_pixel_for_nn', nearest_mode: 'floor' },
      [makeFloatVector('roi', []), makeScales(0.5, 1.5)],
    ),
    13,
    'Resize',
  ],
  ['GlobalLpPool, which has no kernel', makeOpGraph(21, 'GlobalLpPool', image), 22, 'ReduceL2'],
  ['GlobalLpPool of order 3', makeOpGraph(21, 'GlobalLpPool', image, { p: 3 }), 22, 'Abs Pow Pow ReduceSum'],
  ['RoiAlign', makeRoiAlign(10), 16, 'RoiAlign'],
  [
    'GridSample',
    makeOpGraph(16, 'GridSample', [1, 2, 5, 6], { mode: 'bicubic' }, [makeTensor('grid', [1, 2, 2, 2])]),
    20,
    'GridSample',
  ],
  [
    'DepthToSpace in the mode CRD',
    makeOpGraph(13, 'DepthToSpace', [1, 8, 2, 2], { blocksize: 2, mode: 'CRD' }),
    10,
    'DepthToSpace Gather',
  ],
  ['MaxPool with ceil_mode', makePool(12, 'MaxPool', [1, 2, 'n', 6]), 9, 'MaxPool', [{ n: 5 }, { n: 6 }]],
  ['AveragePool with ceil_mode', makePool(19, 'AveragePool', image, { pads: [1, 1, 1, 1] }), 7, 'AveragePool'],
  [
    'AveragePool that counts its padding',
    makePool(19, 'AveragePool', image, { pads: [1, 1, 1, 1], count_include_pad: 1 }),
    11,
    'AveragePool',
  ],
  [
    'MaxPool that drops its last window',
    makePool(22, 'MaxPool', [1, 1, 2, 2], { kernel_shape: [1, 1] }),
    21,
    'MaxPool',
  ],
  ['DFT with the old default axis', makeOpGraph(17, 'DFT', [1, 4, 3, 1]), 20, 'DFT'],
  ['DFT with the new default axis', makeOpGraph(20, 'DFT', [1, 4, 3, 1]), 17, 'DFT'],
  [
    'BatchNormalization that is not spatial',
    makeOpGraph(7, 'BatchNormalization', [2, 3, 4], { spatial: 0 }, makeStatistics([3, 4])),
    15,
    'BatchNormalization Flatten Reshape',
  ],
  [
    'MeanVarianceNormalization across channels',
    makeOpGraph(8, 'MeanVarianceNormalization', image, { across_channels: 1 }),
    13,
    'MeanVarianceNormalization',
  ],
  [
    'Dropout with a mask',
    makeOpGraph(13, 'Dropout', ['n'], { seed: 1 }, [makeScalar('ratio', 0.2)], twoOutputs),
    11,
    'Dropout Expand Shape',
  ],
  ['Dropout with a ratio', makeOpGraph(7, 'Dropout', [3], { ratio: 0.25 }), 13, 'Dropout'],
  [
    'Scan with a batch of 1',
    makeScan(8, [1], { directions: [1] }),
    16,
    'Scan Squeeze Squeeze Unsqueeze Unsqueeze Add Neg',
  ],
  [
    'Scan without a batch',
    makeScan(16, [], { scan_input_directions: [1] }),
    8,
    'Scan Squeeze Squeeze Unsqueeze Unsqueeze Add Neg',
  ],
  [
    'QuantizeLinear with output_dtype',
    makeQuantization(21, makeScalar('scale', 0.1), { output_dtype: 3 }),
    10,
    'QuantizeLinear',
  ],
];

const sortOperators = (operators) => operators.split(' ').sort().join(' ');

for (const [title, source, opset, operators, sizes] of conversions) {
  test(`opset ${source.opset} to ${opset}: ${title}`, async () => {
    const { name } = await assertRewrite(server, makePass(opset), source, sortOperators(operators), { sizes });
    assert.deepEqual(
      decodeModel(await server.exportGraph(name)).opsetImport.map(({ version }) => Number(version)),
      [opset],
    );
  });
}

test('a random chain of conversions keeps the outputs, and each step converts or lists its nodes', async () => {
  const random = new Random(20);
  const stepCount = Number(process.env.PASSBOOK_OPSET_STEPS ?? 4);
  for (const [title, source] of conversions) {
    const name = await server.submitGraph(source);
    for (let step = 0; step < stepCount; step++) {
      const opset = random.nextInteger(7, NEWEST_TESTED_OPSET);
      const { status, bytes } = await server.sendRequest('POST', `/v1/graphs/${name}/passes`, {
        passes: [makePass(opset)],
      });
      if (status !== 200)
        assert.match(JSON.parse(bytes).detail, /nodes? cannot be converted to opset/, `${title}: ${bytes}`);
      else
        await assertSameBehaviour(server, name, [createFeed(source)]).catch((error) =>
          assert.fail(`${title}, in opset ${opset}: ${error.message}`),
        );
    }
  }
});

test('"allowzero" is dropped where a 0 is unambiguous, and emulated elsewhere', async () => {
  const makeReshape = (shapeNodes) =>
    makeGraph(
      [makeTensor('x', ['n', 'm'])],
      [makeNode('sizes', 'Shape', ['x']), ...shapeNodes, makeNode('y', 'Reshape', ['x', 'shape'], { allowzero: 1 })],
      ['y'],
      { opset: 14 },
    );
  const sizes = [
    { n: 2, m: 3 },
    { n: 0, m: 3 },
    { n: 2, m: 0 },
  ];
  const appended = makeReshape([
    makeInt64Vector('one', [1]),
    makeNode('shape', 'Concat', ['sizes', 'one'], { axis: 0 }),
  ]);
  await assertRewrite(server, makePass(13), appended, 'Concat Reshape Shape', { sizes });
  const swapped = makeReshape([makeInt64Vector('order', [1, 0]), makeNode('shape', 'Gather', ['sizes', 'order'])]);
  await assertRewrite(server, makePass(13), swapped, 'Cast Cast Expand Gather Reshape Reshape Shape', { sizes });
});

test('Softmax of an unknown rank is converted up', async () => {
  const nodes = [makeNode('squeezed', 'Squeeze', ['x']), makeNode('y', 'Softmax', ['squeezed'])];
  const source = makeGraph([makeTensor('x', ['n', 2, 3, 'm'])], nodes, ['y'], { opset: 11 });
  const name = await server.submitGraph(source);
  await server.runPasses(name, makePass(13));
  await assertSameBehaviour(
    server,
    name,
    [{ n: 1 }, { n: 2 }, { m: 0 }].map((sizes) => createFeed(source, sizes)),
  );
});

test('partitions and fused graphs are converted, and the run can be replayed', async () => {
  const nodes = [
    makeNode('a', 'Relu', ['x']),
    makeNode('b', 'Neg', ['a']),
    makeNode('c', 'Softmax', ['b'], { axis: 1 }),
    makeNode('y', 'ReduceMean', ['c'], { axes: [2] }),
  ];
  const source = makeGraph([makeTensor('x', image)], nodes, ['y'], { opset: 17 });
  for (const pass of ['fuse', { name: 'partition', params: { limits: { nodes: 2 } } }]) {
    const name = await server.submitGraph(source);
    for (const step of [pass, makePass(11), makePass(21)]) {
      await server.runPasses(name, step);
      await assertSameBehaviour(server, name, [createFeed(source)]);
    }
  }
  const { status, stdout, stderr } = server.runCli('check', '--replay', '--db', server.db);
  assert.equal(status, 0, stdout + stderr);
});

// ONNX Runtime runs neither of the two sources, so equivalent graphs give the expected outputs.
async function assertSameAsReference(source, opset, reference) {
  const name = await server.submitGraph(source);
  await server.runPasses(name, makePass(opset));
  const feed = createFeed(source);
  const [actual] = await runModel(await server.exportGraph(name), feed);
  const [expected] = await runModel(await server.exportGraph(await server.submitGraph(reference)), feed);
  assertSameOutputs(actual, expected);
}

test('GroupNormalization gets a scale per channel in opset 21', async () => {
  const makeNormalization = (opset, scale, bias) =>
    makeOpGraph(opset, 'GroupNormalization', [2, 4, 3], { num_groups: 2 }, [
      makeFloatVector('scale', scale),
      makeFloatVector('bias', bias),
    ]);
  const reference = makeNormalization(21, [2, 2, 3, 3], [1, 1, -1, -1]);
  await assertSameAsReference(makeNormalization(18, [2, 3], [1, -1]), 21, reference);
  await assertSameAsReference(reference, 18, reference);
});

test('a recurrent operator with "layout" 1 gets Transposes', async () => {
  const operands = [makeWeights('w', [1, 6, 4]), makeWeights('r', [1, 6, 2])];
  const nodes = [
    ...operands,
    makeNode('swapped', 'Transpose', ['x'], { perm: [1, 0, 2] }),
    makeNode('all', 'GRU', ['swapped', 'w', 'r'], { hidden_size: 2 }),
    makeNode('y', 'Transpose', ['all'], { perm: [2, 0, 1, 3] }),
  ];
  const reference = makeGraph([makeTensor('x', [3, 5, 4])], nodes, ['y'], { opset: 13 });
  await assertSameAsReference(
    makeOpGraph(14, 'GRU', [3, 5, 4], { hidden_size: 2, layout: 1 }, operands),
    13,
    reference,
  );
});

const refusals = [
  [makeOpGraph(18, 'ReduceMean', image, {}, [makeTensor('axes', [1], 'int64')]), 17, /input 1 is not constant/],
  [
    makeOpGraph(
      13,
      'Slice',
      ['n'],
      {},
      [[0], [9], [0], [2]].map((values, i) => makeInt64Vector(`c${i}`, values)),
    ),
    9,
    /steps other than/,
  ],
  [makeOpGraph(19, 'AveragePool', image, { kernel_shape: [2, 2], dilations: [2, 2] }), 18, /attribute "dilations"/],
  [makePool(19, 'AveragePool', image, { count_include_pad: 1 }), 9, /"ceil_mode" needs opset 10/],
  [
    makeOpGraph(18, 'Resize', image, { mode: 'linear', antialias: 1 }, [null, makeScales(0.5, 0.5)]),
    17,
    /attribute "antialias"/,
  ],
  [makeOpGraph(13, 'Resize', image, { mode: 'linear' }, [null, makeScales(2, 2)]), 10, /"half_pixel" coordinates/],
  [makeOpGraph(10, 'Resize', image, {}, [makeScales(0.5, 1)]), 9, /scales that may be less than 1/],
  [makeRoiAlign(16), 15, /"half_pixel" coordinates need opset 16/],
  [makeOpGraph(20, 'GridSample', [1, 1, 2, 2, 2], {}, [makeTensor('grid', [1, 1, 1, 1, 3])]), 19, /rank 4/],
  [
    makeOpGraph(18, 'ScatterND', [4], { reduction: 'max' }, [makeTensor('i', [1, 1], 'int64'), makeTensor('u', [1])]),
    17,
    /"max" needs opset 18/,
  ],
  [makeOpGraph(13, 'Dropout', [3], {}, [null, makeTensor('training', [], 'bool')]), 11, /"training_mode"/],
  [makeOpGraph(10, 'Dropout', [3], {}, [], twoOutputs), 13, /the mask is used/],
  [makeScan(8, [2]), 9, /batch size other than 1/],
  [makeQuantization(13, makeFloatVector('scale', [1, 2, 3])), 12, /more than one element/],
  [makeOpGraph(13, 'Cast', [3], { to: 16 }), 12, /bfloat16/],
  [makeOpGraph(13, 'Affine', [3]), 14, /does not define the operator/],
  [makeOpGraph(6, 'Relu', [3]), 13, /the graph has opset 6, and only opsets 7 to 27/],
];

test('a node without an exact equivalent is refused with the reason', async () => {
  for (const [source, opset, detail] of refusals) await assertRefusal(source, opset, detail);
  const name = await server.submitGraph(makeOpGraph(13, 'Relu', [3]));
  await server.assertError(400, /from 7 to 27, not 28/, 'POST', `/v1/graphs/${name}/passes`, {
    passes: [makePass(28)],
  });
});

test('a failure lists the nodes by operator and reason', async () => {
  const makeFailingGraph = (count) => {
    const nodes = Array.from({ length: count }, (_, i) => makeNode(`dft${i}`, 'DFT', ['x']));
    nodes.push(makeNode('random', 'Bernoulli', ['x']), makeNode('convertible', 'Relu', ['x']));
    return makeGraph(
      [makeTensor('x', [1, 4, 1])],
      nodes,
      nodes.map(({ name }) => name),
      { opset: 17 },
    );
  };
  await assertRefusal(
    makeFailingGraph(2),
    13,
    /3 nodes cannot be converted to opset 13: DFT "dft0", "dft1": .*17.*; Bernoulli "random": .*15/,
  );
  await assertRefusal(makeFailingGraph(500), 13, /501 nodes .*"dft\d+" and \d+ more: .*; Bernoulli "random"/);
});

test('branches of different shapes need opset 11', async () => {
  const makeBranch = (op) => makeGraph([], [makeNode(op, op, ['x'])], [{ name: op, dtype: 'float32' }]);
  const nodes = [makeIfNode('y', 'condition', makeBranch('Neg'), makeBranch('Flatten'))];
  const source = makeGraph([makeTensor('x', [2, 3, 4]), makeTensor('condition', [], 'bool')], nodes, ['y']);
  await assertRefusal(source, 10, /If "y": branches that differ in the shape of output 0/);
});

test('an operator that ONNX Runtime cannot run in the target opset needs "allow_missing_kernels"', async () => {
  await assertRefusal(makeRoiAlign(16), 23, /ONNX Runtime cannot run the operator after opset 21/);
  const name = await server.submitGraph(makeRoiAlign(16));
  await server.runPasses(name, { name: 'convert-opset', params: { opset: 23, allow_missing_kernels: true } });
  assert.equal(await server.listOperators(name), 'RoiAlign');
});

test('a body is converted, with the constants that it captures', async () => {
  const makeBranch = (op) => makeGraph([], [makeNode(op, op, ['x', 'axes'])], [makeTensor(op, [2, 1])]);
  const nodes = [
    makeInt64Vector('axes', [1]),
    makeIfNode('y', 'condition', makeBranch('ReduceMax'), makeBranch('ReduceMin')),
  ];
  const source = makeGraph([makeTensor('x', [2, 3]), makeTensor('condition', [], 'bool')], nodes, ['y'], { opset: 18 });
  const { name } = await assertRewrite(server, makePass(11), source, 'If ReduceMax ReduceMin');
  assert.deepEqual(await server.querySql("SELECT name FROM nodes WHERE graph = ? AND op = 'Const'", name), []);
});

// Returns a graph that calls Outer, and so Normalize, on inputs of `shapes`.
function makeFunctionGraph(shapes, axis) {
  const opsets = [
    { domain: '', version: 13 },
    { domain: 'local', version: 1 },
  ];
  const makeFunction = (name, node, parameters) =>
    makeGraph([{ name: 'a' }], [node], ['b'], { name, domain: 'local', opsets, parameters });
  const functions = [
    makeFunction('Normalize', makeNode('b', 'Softmax', ['a'], { axis }), ['axis']),
    makeFunction('Outer', makeNode('b', 'Normalize', ['a'], { axis: 1 }, { domain: 'local' })),
  ];
  const calls = shapes.map((_, i) => makeNode(`y${i}`, 'Outer', [`x${i}`], {}, { domain: 'local' }));
  const inputs = shapes.map((shape, i) => makeTensor(`x${i}`, shape));
  return makeGraph(
    inputs,
    calls,
    calls.map(({ name }) => name),
    { opsets, functions },
  );
}

test('a function is converted in place if its calls agree, and is inlined otherwise', async () => {
  const agreeing = makeFunctionGraph(
    [
      [2, 3, 4],
      [4, 5, 6],
    ],
    1,
  );
  await assertRewrite(server, makePass(11), agreeing, 'Normalize Outer Outer Softmax Transpose Transpose');
  const differing = makeFunctionGraph(
    [
      [2, 3, 4],
      [4, 5],
    ],
    1,
  );
  const { report } = await assertRewrite(server, makePass(11), differing, 'Softmax Softmax Transpose Transpose');
  assert.equal(report.stats.inlined_calls, 4);
  const referring = makeFunctionGraph([[2, 3, 4]], { type: 'int', ref: 'axis' });
  await assertRewrite(server, makePass(11), referring, 'Softmax Transpose Transpose');
  await assertRewrite(server, makePass(21), referring, 'Normalize Outer Softmax');
});

test('an operator that the target lacks is decomposed', async () => {
  const name = await server.submitGraph(makeOpGraph(20, 'Gelu', [9]));
  await server.runPasses(name, makePass(11));
  assert.match(await server.listOperators(name), /Erf/);
  await assertSameBehaviour(server, name, [createFeed(makeOpGraph(20, 'Gelu', [9]))]);
});

test('the IR version is that of the opset, unless a dtype needs a newer one', async () => {
  const convertToIrVersion = async (name, opset) => {
    await server.runPasses(name, makePass(opset));
    return Number(decodeModel(await server.exportGraph(name)).irVersion);
  };
  const name = await server.submitGraph(makeOpGraph(21, 'Relu', [3]));
  const expectedVersions = { 7: 4, 10: 5, 11: 6, 14: 7, 15: 8, 18: 8, 19: 9, 22: 10, 23: 11, 24: 12, 27: 13 };
  for (const [opset, version] of Object.entries(expectedVersions))
    assert.equal(await convertToIrVersion(name, Number(opset)), version, `opset ${opset}`);
  const unusedInput = makeOpGraph(21, 'Relu', [3]);
  unusedInput.inputs.push(makeTensor('packed', [2], 'int4'));
  assert.equal(await convertToIrVersion(await server.submitGraph(unusedInput), 13), 10);
});
