// set-shape on graphs whose constants contain the old sizes, and the declared types that it and infer-shapes keep.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  countElements,
  makeConstant,
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
} from '../support/graphs.mjs';
import { assertPassError } from '../support/plans.mjs';
import { assertSameBehaviour, assertSameOutputs, createFeed, ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const setShape = (params) => ({ name: 'set-shape', params });
const setInput = (shape) => setShape({ inputs: { x: shape } });
const makeReshapeNodes = (name, input, target) => [
  makeInt64Vector(`${name}_target`, target),
  makeNode(name, 'Reshape', [input, `${name}_target`]),
];
const makeZeroConstant = (name, shape) => makeConstant(name, Array(countElements(shape)).fill(0), shape);
const buildGraph = (shape, nodes, overrides) => makeGraph([makeTensor('x', shape)], nodes.flat(), ['y'], overrides);
const getOutputShapes = async (name) =>
  (await server.requestJson('GET', `/v1/graphs/${name}`)).outputs.map(({ shape }) => shape);

function concatenateTensors(tensors) {
  const [first, ...rest] = tensors[0].dims;
  const data = Float32Array.from(tensors.flatMap((item) => [...item.data]));
  return new ort.Tensor('float32', data, [first * tensors.length, ...rest]);
}

// Three concatenated batches of the old size must give the original's outputs for each, with the batch size symbolic
// or pinned.
async function assertBatchChanges(shape, nodes, overrides) {
  const source = buildGraph(shape, nodes, overrides);
  const feeds = [1, 2, 3].map((seed) => createFeed(source, {}, seed));
  const [oldBatch, ...rest] = shape;
  for (const batch of ['N', 3 * oldBatch]) {
    const name = await server.submitGraph(source);
    const results = await runModel(await server.exportGraph(name), ...feeds);
    await server.runPasses(name, setInput([batch, ...rest]));
    const [actual] = await runModel(await server.exportGraph(name), { x: concatenateTensors(feeds.map(({ x }) => x)) });
    assertSameOutputs(actual, { y: concatenateTensors(results.map(({ y }) => y)) });
  }
}

async function assertPassRejected(shape, nodes, newShape, detail, overrides) {
  await assertPassError(
    server,
    await server.submitGraph(buildGraph(shape, nodes, overrides)),
    detail,
    setInput(newShape),
  );
}

test('a Reshape target is updated for the batch size', async () => {
  for (const target of [[1, 8], [1, -1], [1, 1, 8], [4, 2], [4, -1], [8]])
    await assertBatchChanges([1, 2, 4], [makeReshapeNodes('y', 'x', target)]);
  for (const target of [
    [2, 8],
    [2, -1],
    [4, 4],
    [-1, 4],
  ])
    await assertBatchChanges([2, 2, 4], [makeReshapeNodes('y', 'x', target)]);
  await assertBatchChanges([1, 'h', 4], [makeReshapeNodes('y', 'x', [1, -1, 2])]);
});

test('a batch that is merged with the heads is split off again', async () => {
  for (const batch of [1, 2])
    await assertBatchChanges(
      [batch, 2, 3, 4],
      [
        makeReshapeNodes('heads', 'x', [2 * batch, 3, 4]),
        makeNode('keys', 'Transpose', ['heads'], { perm: [0, 2, 1] }),
        makeNode('scores', 'MatMul', ['heads', 'keys']),
        makeNode('soft', 'Softmax', ['scores']),
        makeReshapeNodes('y', 'soft', [batch, 2, 3, 3]),
      ],
    );
});

test('a batch axis after the sequence axis keeps its position', async () => {
  const makeAxisSwapNode = (name, input) => makeNode(name, 'Transpose', [input], { perm: [1, 0, 2] });
  await assertBatchChanges(
    [1, 3, 4],
    [
      makeAxisSwapNode('steps', 'x'),
      makeReshapeNodes('rows', 'steps', [-1, 4]),
      makeReshapeNodes('back', 'rows', [3, 1, 4]),
      makeAxisSwapNode('y', 'back'),
    ],
  );
});

test('a batch axis between two axes is merged with the heads, or with the rows of a product', async () => {
  const makeTransposeNode = (name, input, perm) => makeNode(name, 'Transpose', [input], { perm });
  for (const batch of [1, 2])
    await assertBatchChanges(
      [batch, 3, 4],
      [
        makeTransposeNode('steps', 'x', [1, 0, 2]),
        makeReshapeNodes('heads', 'steps', [3, 2 * batch, 2]),
        [makeTransposeNode('queries', 'heads', [1, 0, 2]), makeTransposeNode('keys', 'heads', [1, 2, 0])],
        [makeNode('scores', 'MatMul', ['queries', 'keys']), makeNode('context', 'MatMul', ['scores', 'queries'])],
        makeTransposeNode('joined', 'context', [1, 0, 2]),
        makeReshapeNodes('rows', 'joined', [3 * batch, 4]),
        [makeWeights('w', [4, 4]), makeNode('projected', 'Gemm', ['rows', 'w'])],
        makeReshapeNodes('back', 'projected', [3, batch, 4]),
        makeTransposeNode('y', 'back', [1, 0, 2]),
      ],
    );
});

test('a target that two Reshapes share is rewritten only for the one that reads the batch', async () => {
  await assertBatchChanges(
    [1, 2, 4],
    [
      makeWeights('w', [8]),
      makeReshapeNodes('flat', 'x', [1, 8]),
      makeNode('bias', 'Reshape', ['w', 'flat_target']),
      makeNode('y', 'Add', ['flat', 'bias']),
    ],
  );
});

test('a Reshape in a branch is updated for the batch size', async () => {
  const makeBranch = (name) => makeGraph([], makeReshapeNodes(name, 'x', [1, 8]), [name]);
  await assertBatchChanges(
    [1, 2, 4],
    [makeScalar('flag', 1, 'bool'), makeIfNode('y', 'flag', makeBranch('a'), makeBranch('b'))],
  );
});

test('Expand, Resize and constants with equal rows are updated for the batch size', async () => {
  await assertBatchChanges([2, 1, 4], [makeInt64Vector('shape', [2, 3, 4]), makeNode('y', 'Expand', ['x', 'shape'])]);
  await assertBatchChanges(
    [1, 2, 2, 2],
    [makeInt64Vector('sizes', [1, 2, 4, 4]), makeNode('y', 'Resize', ['x', '', '', 'sizes'])],
  );
  await assertBatchChanges([2, 4], [makeZeroConstant('mask', [2, 4]), makeNode('y', 'Add', ['x', 'mask'])]);
  const prepend = makeNode('y', 'Concat', ['token', 'x'], { axis: 1 });
  await assertBatchChanges([1, 3, 4], [makeWeights('token', [1, 1, 4]), prepend]);
  await assertBatchChanges(
    [2, 3, 4],
    [makeInt64Vector('shape', [2, 1, 4]), makeNode('token', 'ConstantOfShape', ['shape']), prepend],
  );
  await assertBatchChanges(
    [2, 3, 4],
    [
      makeWeights('w', [1, 1, 4]),
      makeInt64Vector('shape', [2, 1, 4]),
      makeNode('token', 'Expand', ['w', 'shape']),
      prepend,
    ],
  );
});

test('the initial state of a recurrent layer is updated for the batch size', async () => {
  await assertBatchChanges(
    [1, 3, 4],
    [
      [makeWeights('w', [1, 6, 4]), makeWeights('r', [1, 6, 2]), makeWeights('state', [1, 1, 2])],
      makeNode('steps', 'Transpose', ['x'], { perm: [1, 0, 2] }),
      makeNode('gru', 'GRU', ['steps', 'w', 'r', '', '', 'state'], { hidden_size: 2 }, { outputs: ['', 'last'] }),
      makeReshapeNodes('y', 'last', [1, 2]),
    ],
  );
});

test('the batch size and the sequence length can be made symbolic together', async () => {
  const nodes = [makeReshapeNodes('heads', 'x', [1, 5, 2, 2]), makeNode('y', 'Softmax', ['heads'])];
  const name = await server.submitGraph(buildGraph([1, 5, 4], nodes));
  await server.runPasses(name, setInput(['N', 'S', 4]));
  assert.deepEqual(await getOutputShapes(name), [['N', 'S', 2, 2]]);
  const [{ y }] = await runModel(await server.exportGraph(name), createFeed(buildGraph([2, 7, 4], [])));
  assert.deepEqual(y.dims, [2, 7, 2, 2]);
});

test('constants that do not contain the batch size are unchanged', async () => {
  const nodes = [
    makeWeights('bias', [1, 8]),
    makeReshapeNodes('flat', 'x', [-1, 8]),
    makeNode('y', 'Add', ['flat', 'bias']),
  ];
  const name = await server.submitGraph(buildGraph([1, 2, 4], nodes));
  const { passes } = await server.runPasses(name, setInput(['N', 2, 4]));
  assert.deepEqual([passes[0].stats.rewritten_operands, await server.listOperators(name)], [0, 'Add Reshape']);
});

test('a node whose constant cannot be rewritten is reported', async () => {
  const free = ['N', 3, 4];
  const cases = [
    [
      1,
      [
        makeReshapeNodes('rows', 'x', [3, 4]),
        makeInt64Vector('axes', [0]),
        makeNode('y', 'Unsqueeze', ['rows', 'axes']),
      ],
      /node "rows".*merged into axis 1/,
    ],
    [
      1,
      [makeReshapeNodes('y', 'x', [3, 1, 4])],
      /node "y" \(Reshape\): the target shape \[3,1,4\] .* axis 0 of the input/,
    ],
    [
      1,
      [makeReshapeNodes('rows', 'x', [3, 4]), makeNode('y', 'Softmax', ['rows'], { axis: 0 })],
      /node "rows".*"y" would mix the rows/,
    ],
    [
      1,
      [
        makeReshapeNodes('rows', 'x', [6, 2]),
        makeNode('y', 'Split', ['rows'], { num_outputs: 2 }, { outputs: ['y', 'z'] }),
      ],
      /"y" would mix|node "y" \(Split\)/,
    ],
    [
      1,
      [makeInt64Vector('axes', [0]), makeNode('y', 'Squeeze', ['x', 'axes'])],
      /node "y" \(Squeeze\): the node covers only the rows/,
    ],
    [
      1,
      [makeScalar('first', 0, 'int64'), makeNode('y', 'Gather', ['x', 'first'])],
      /node "y" \(Gather\): the node covers only/,
    ],
    [
      1,
      [makeInt64Vector('start', [0]), makeInt64Vector('end', [1]), makeNode('y', 'Slice', ['x', 'start', 'end'])],
      /node "y" \(Slice\)/,
    ],
    [
      2,
      [makeInt64Vector('parts', [1, 1]), makeNode('y', 'Split', ['x', 'parts'], {}, { outputs: ['y', 'z'] })],
      /node "y" \(Split\)/,
    ],
    [
      2,
      [makeWeights('w', [2, 3, 4]), makeNode('y', 'Add', ['x', 'w'])],
      /node "y" \(Add\): input "w" is a constant of the old batch/,
    ],
    [
      1,
      [makeNode('u', 'Mystery', ['x'], {}, { domain: 'acme' }), makeReshapeNodes('y', 'u', [1, 12])],
      /node "y".*cannot be inferred/,
    ],
  ];
  for (const [batch, nodes, detail] of cases) await assertPassRejected([batch, 3, 4], nodes, free, detail);
  const positions = [makeWeights('w', [1, 8, 4]), makeNode('y', 'Add', ['x', 'w'])];
  await assertPassRejected([1, 8, 4], positions, [1, 'S', 4], /does not run at other input sizes: node "y" \(Add\)/);
  const functions = [makeGraph(['p'], makeReshapeNodes('q', 'p', [1, 12]), ['q'], { name: 'F', domain: 'local' })];
  const call = [makeNode('y', 'F', ['x'], {}, { domain: 'local' })];
  await assertPassRejected([1, 3, 4], call, free, /node "q" \(Reshape\).*that "y" calls.*run "inline" first/, {
    functions,
  });
});

test('incompatible pinned sizes are rejected, and so is an edit that produces them', async () => {
  const source = makeGraph([makeTensor('a', ['m']), makeTensor('b', ['n'])], [makeNode('y', 'Add', ['a', 'b'])], ['y']);
  const name = await server.submitGraph(source);
  await assertPassError(server, name, /node "y" \(Add\).* 3 and 4/, setShape({ symbols: { m: 3, n: 4 } }));
  await server.runPasses(name, setShape({ symbols: { m: 3, n: 1 } }));

  const reshaped = await server.submitGraph(buildGraph([2, 4], [makeReshapeNodes('y', 'x', [8])]));
  const steps = [{ do: 'set_weight', select: 'y_target', value: { dtype: 'int64', shape: [1], values: [7] } }];
  await assertPassError(server, reshaped, /steps\[0\].*node "y" \(Reshape\)/, { name: 'edit', params: { steps } });
});

test('a node that fails at the pinned sizes in a branch that is not taken leaves a model that loads', async () => {
  const squeezed = makeGraph(
    [],
    [makeNode('a', 'Squeeze', ['x', 'one']), makeNode('b', 'Unsqueeze', ['a', 'one'])],
    ['b'],
  );
  const negated = makeGraph([], [makeNode('c', 'Neg', ['x'])], ['c']);
  const nodes = [
    makeInt64Vector('one', [1]),
    makeNode('size', 'Shape', ['x'], { start: 1 }),
    makeNode('isOne', 'Equal', ['size', 'one']),
  ];
  for (const [condition, size, keepsIf] of [
    ['isOne', 3, false],
    ['flag', 3, true],
    ['isOne', 1, true],
  ]) {
    const source = makeGraph(
      [makeTensor('x', [2, 'n']), makeTensor('flag', [], 'bool')],
      [...nodes, makeIfNode('y', condition, squeezed, negated)],
      ['y'],
    );
    const name = await server.submitGraph(source);
    await server.runPasses(name, setShape({ symbols: { n: size } }));
    assert.equal((await server.listOperators(name)).includes('If'), keepsIf);
    await assertSameBehaviour(server, name, [
      { ...createFeed(source, { n: size }), flag: new ort.Tensor('bool', [0], []) },
    ]);
  }
});

test('an output keeps the declared sizes that cannot be inferred', async () => {
  const buildGraph = (inputShape, outputShape) =>
    makeGraph(
      [makeTensor('x', inputShape)],
      [makeNode('y', 'Mystery', ['x'], {}, { domain: 'acme' })],
      [makeTensor('y', outputShape)],
    );
  for (const [inputShape, outputShape, params, expected] of [
    [['B', 'S'], ['B', 2, 'T', 'S+1'], { symbols: { B: 1, S: 3 } }, [1, 2, 'T', null]],
    [['B', 'S'], ['B', 'S', 16], { symbols: { B: 'S', S: 'B' } }, ['S', 'B', 16]],
    [[1, 4], [1, 10], { inputs: { x: ['N', 4] } }, [null, 10]],
    [[1, 4], [1, 8], { inputs: { x: [1, 'W'] } }, [null, null]],
  ]) {
    const name = await server.submitGraph(buildGraph(inputShape, outputShape));
    await server.runPasses(name, setShape(params));
    assert.deepEqual(await getOutputShapes(name), [expected]);
  }
});

test('a pinned symbol is not assumed for an unknown operator whose output has consumers', async () => {
  const unknown = makeNode('u', 'Mystery', ['x'], {}, { domain: 'acme', outputs: [makeTensor('u', ['B', 4])] });
  const source = buildGraph(['B', 4], [unknown, makeNode('y', 'Relu', ['u'])]);
  for (const [assume_equal_symbols, expected] of [
    [false, null],
    [true, 2],
  ]) {
    const name = await server.submitGraph(source);
    await server.runPasses(name, setShape({ symbols: { B: 2 }, assume_equal_symbols }));
    assert.deepEqual(await getOutputShapes(name), [[expected, 4]]);
  }
});

test('infer-shapes corrects a declaration only if it is provably incorrect, and reports the correction', async () => {
  const nodes = [
    makeInt64Vector('start', [0]),
    makeInt64Vector('end', [2]),
    makeInt64Vector('axis', [1]),
    makeNode('y', 'Slice', ['x', 'start', 'end', 'axis']),
  ];
  for (const [declared, expected, note] of [
    [['rows', 4], ['rows', 2], /"y" was corrected from float32\[rows,4\] to float32\[rows,2\]/],
    [[2], ['n', 2], /from float32\[2\] to float32\[n,2\]/],
    [
      [5, 'columns'],
      [5, 'columns'],
    ],
  ]) {
    const name = await server.submitGraph(makeGraph([makeTensor('x', ['n', 4])], nodes, [makeTensor('y', declared)]));
    const [{ notes, stats }] = (await server.runPasses(name, 'infer-shapes')).passes;
    assert.deepEqual([await getOutputShapes(name), stats.corrected], [[expected], note && 1]);
    if (note) assert.match(notes[0].reason, note);
  }
});
