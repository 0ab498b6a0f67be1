// Which partitions and kernels an ONNX export writes as functions, and that ONNX Runtime loads the result.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  makeGraph,
  makeIfNode,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
} from '../support/graphs.mjs';
import { makeSimpleKernel } from '../support/kernels.mjs';
import { decodeModel, makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { assertPartsOutputs } from '../support/parts.mjs';
import { assertSameBehaviour, createFeed, ort, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const x = makeTensor('x', [2, 4]);
const tanh = makeNode('r', 'Tanh', ['x']);
const contrib = { domain: 'com.microsoft' };
const makePartitionPass = (nodes) => ({ name: 'partition', params: { limits: { nodes } } });
const listOperators = (scope) => scope.node.map(({ opType }) => opType).join(' ');
const exportModel = async (name) => decodeModel(await server.exportGraph(name));
const createBranch = (op, input) => makeGraph([], [makeNode('t', op, [input])], [makeTensor('t', [2, 4])]);

// Submits the ONNX export, and returns each root node's metadata by operator.
async function readMetadata(name) {
  const { nodes } = JSON.parse(
    await server.exportGraph(await server.submitGraph(await server.exportGraph(name)), 'json'),
  );
  return Object.fromEntries(nodes.filter(({ metadata }) => metadata).map(({ op, metadata }) => [op, metadata]));
}

// Runs `passes`, checks the outputs, and checks the operators in the root of the export.
async function assertExport(source, passes, expectedOperators) {
  const name = await server.submitGraph(source);
  await server.runPasses(name, ...passes);
  await assertSameBehaviour(
    server,
    name,
    [1, 2].map((seed) => createFeed(source, {}, seed)),
  );
  assert.equal(listOperators((await exportModel(name)).graph), expectedOperators);
  return name;
}

// Each has one Tanh and then the operators that cannot be in a function.
const inlinedCases = {
  'an operator that is newer than the opset': [
    makeGraph(
      [x],
      [tanh, makeWeights('g', [4]), makeNode('y', 'LayerNormalization', ['r', 'g'])],
      [makeTensor('y', [2, 4])],
      {
        opset: 12,
      },
    ),
    'LayerNormalization',
  ],
  "the runtime's own operator in the default domain": [
    makeGraph([x], [tanh, makeWeights('g', [4]), makeNode('y', 'SimplifiedLayerNormalization', ['r', 'g'])], ['y']),
    'SimplifiedLayerNormalization',
  ],
  'a contrib operator whose domain is not imported': [
    makeGraph([x], [tanh, makeNode('y', 'Gelu', ['r'], {}, contrib)], ['y'], { opsets: [{ domain: '', version: 17 }] }),
    'Gelu',
  ],
  'a contrib operator with omitted inputs': [
    makeGraph(
      [makeTensor('x', [1, 1, 8]), makeTensor('past', [1, 2, 3, 4])],
      [
        tanh,
        makeNode(
          'y',
          'MultiHeadAttention',
          ['r', 'x', 'x', '', '', '', 'past', 'past'],
          { num_heads: 2 },
          { ...contrib, outputs: ['y', 'k', 'v'] },
        ),
      ],
      ['y', makeTensor('k', [1, 2, 4, 4]), makeTensor('v', [1, 2, 4, 4])],
    ),
    'MultiHeadAttention',
  ],
  'an integer constant before opset 9': [
    makeGraph([x], [tanh, makeInt64Vector('i', [0, 2]), makeNode('y', 'Gather', ['r', 'i'], { axis: 1 })], ['y'], {
      opset: 8,
    }),
    'Gather',
  ],
  'a subgraph': [
    makeGraph(
      [x, makeTensor('flag', [], 'bool')],
      [tanh, makeIfNode('y', 'flag', createBranch('Neg', 'r'), createBranch('Abs', 'r'))],
      ['y'],
    ),
    'If',
  ],
  'an optional value': [
    makeGraph(
      [x],
      [tanh, makeNode('o', 'Optional', ['r']), makeNode('y', 'OptionalGetElement', ['o'])],
      [makeTensor('y', [2, 4])],
    ),
    'Optional OptionalGetElement',
  ],
};

for (const [description, [source, operators]] of Object.entries(inlinedCases))
  test(`a partition with ${description} is written inline, and its neighbor as a function`, async () => {
    const name = await assertExport(source, ['partition'], `Tanh ${operators}`);
    assert.deepEqual((await exportModel(name)).functions, []);
    await assertExport(source, [makePartitionPass(1)], `Partition_1 ${operators}`);
    await assertPartsOutputs(server, name, createFeed(source));
  });

test('standard operators become a function, also at opset 7 and under the alias ai.onnx', async () => {
  const nodes = [tanh, makeWeights('w', [4]), makeNode('y', 'Add', ['r', 'w'])];
  for (const imports of [{ opset: 7 }, { opset: 21 }, { opsets: [{ domain: 'ai.onnx', version: 16 }] }])
    await assertExport(makeGraph([x], nodes, ['y'], imports), ['partition'], 'Partition_1');
  await assertExport(makeGraph([x], nodes, ['y'], { opset: 7 }), ['fuse', 'unfold'], 'Kernel_1');
});

test('metadata names the wrappers of an inlined node, and is replaced when the export is partitioned again', async () => {
  const source = makeGraph([x], [tanh, makeNode('y', 'Gelu', ['r'], {}, contrib)], ['y']);
  const name = await assertExport(source, ['fuse', 'partition'], 'Kernel_1 Gelu');
  const readName = async (graphName, op) =>
    (await server.querySql('SELECT name FROM nodes WHERE graph = ? AND op = ? ORDER BY id DESC', graphName, op))[0][0];
  assert.deepEqual((await readMetadata(name)).Gelu, [
    ['passbook.partition', await readName(name, 'PartitionedCall')],
    ['passbook.fused_graph', await readName(name, 'FusedGraph')],
    ['passbook.kernel', await readName(name, 'Kernel')],
  ]);
  const resubmitted = await server.submitGraph(await server.exportGraph(name));
  await server.runPasses(resubmitted, 'inline', 'fuse', 'unfold');
  assert.deepEqual((await readMetadata(resubmitted)).Gelu, [
    ['passbook.kernel', await readName(resubmitted, 'Kernel')],
  ]);
});

test('an inlined body may reuse outer names, return its input, and return one tensor twice', async () => {
  const createCall = (name, input, outputs) => {
    const nodes = [
      makeNode('t', 'BiasGelu', ['p', 'w'], {}, contrib),
      makeWeights('w', [4]),
      // Its branches define the name that the call's first output has outside.
      makeIfNode(
        'u',
        'flag',
        ...['Neg', 'Abs'].map((op) =>
          makeGraph([], [makeNode(outputs[0], op, ['t'])], [makeTensor(outputs[0], [2, 4])]),
        ),
      ),
    ];
    const body = makeGraph(['p'], nodes, ['t', 'p', 'u', 'u']);
    return makeNode(name, 'PartitionedCall', [input], {}, { outputs, graphs: { body } });
  };
  const outputs = ['a', 'b', 'c', 'd', 'e', 'f', 'g', 'h'];
  const source = makeGraph(
    [x, makeTensor('flag', [], 'bool')],
    [createCall('first', 'x', outputs.slice(0, 4)), createCall('second', 'd', outputs.slice(4))],
    outputs.map((name) => makeTensor(name, [2, 4])),
  );
  const name = await assertExport(source, ['inline'], 'BiasGelu If Identity Identity BiasGelu If Identity Identity');
  assert.equal(
    listOperators(decodeModel(await server.exportGraph(name, 'onnx', 1)).graph),
    'BiasGelu If Identity Identity BiasGelu If Identity Identity',
  );
});

test('the subgraphs of an inlined partition keep their names, also those that they share', async () => {
  const name = await assertExport(inlinedCases['a subgraph'][0], ['partition'], 'Tanh If');
  const { attribute } = (await exportModel(name)).graph.node[1];
  assert.deepEqual(
    attribute.map(({ g }) => [g.node[0].name, g.output[0].name]),
    [
      ['t', 't'],
      ['t', 't'],
    ],
  );
});

test('before opset 9 the integer constants of a kernel are initializers', async () => {
  // The kernel reads its operand in another shape, which requires a Reshape.
  const kernel = makeSimpleKernel('k', 'Neg', [8], [['x', [2, 4], { extents: [8] }]]);
  const source = makeGraph([x], [kernel], ['k'], { opset: 8 });
  const bytes = await server.exportGraph(await server.submitGraph(source));
  const { graph: root, functions } = decodeModel(bytes);
  assert.deepEqual([listOperators(root), root.initializer.length, functions], ['Reshape Neg', 1, []]);
  const feed = createFeed(source);
  assert.deepEqual(
    (await runModel(bytes, feed))[0].k.data,
    feed.x.data.map((value) => -value),
  );
});

test('before opset 9 an integer constant of a function is a Cast of a float64 one', async () => {
  const body = [makeInt64Vector('i', [-1, 2]), makeNode('b', 'Gather', ['a', 'i'], { axis: 1 })];
  const functions = [makeGraph(['a'], body, ['b'], { name: 'F', domain: 'local' })];
  const source = makeGraph([x], [makeNode('y', 'F', ['x'], {}, { domain: 'local' })], ['y'], { opset: 8, functions });
  const name = await assertExport(source, ['inline'], 'Gather');
  assert.equal(
    listOperators(decodeModel(await server.exportGraph(name, 'onnx', 1)).functions[0]),
    'Constant Cast Gather',
  );
});

test('IR 3 is raised to 4 only if a subgraph has an integer constant that must be an initializer', async () => {
  const exportBranches = async (nodes) => {
    const branch = makeGraph([], nodes, [makeTensor('t', [2, 4])]);
    const source = makeGraph(
      [x, makeTensor('flag', [], 'bool')],
      [makeIfNode('y', 'flag', branch, createBranch('Abs', 'x'))],
      ['y'],
      { opset: 8, model: { ir_version: 3 } },
    );
    const bytes = await server.exportGraph(await server.submitGraph(source));
    assert.deepEqual((await runModel(bytes, createFeed(source)))[0].y.dims, [2, 4]);
    const { irVersion, graph: root } = decodeModel(bytes);
    return [irVersion, listOperators(root.node[0].attribute.find(({ name }) => name === 'then_branch').g)];
  };
  assert.deepEqual(await exportBranches([makeInt64Vector('s', [2, 4]), makeNode('t', 'Reshape', ['x', 's'])]), [
    '4',
    'Reshape',
  ]);
  assert.deepEqual(await exportBranches([makeScalar('s', 2), makeNode('t', 'Add', ['x', 's'])]), ['3', 'Constant Add']);
});

test('an integer Constant node that was submitted before opset 9 stays one, and simplify adds none', async () => {
  const value = { name: 'value', type: 4, t: { dataType: 7, dims: [1], int64Data: [8] } };
  const nodes = [
    { opType: 'Constant', output: ['s'], attribute: [value] },
    { opType: 'Reshape', input: ['x', 's'], output: ['y'] },
    { opType: 'Shape', input: ['x'], output: ['z'] },
  ];
  const ports = {
    input: [makeValueInfo('x', 1, [2, 4])],
    output: [makeValueInfo('y', 1, [8]), makeValueInfo('z', 7, [2])],
  };
  const name = await server.submitGraph(
    makeOnnxModel({ node: nodes, ...ports }, { irVersion: 4, opsetImport: [{ version: 8 }] }),
  );
  assert.equal(listOperators((await exportModel(name)).graph), 'Constant Reshape Shape');
  await server.runPasses(name, 'simplify', 'partition');
  assert.equal(listOperators((await exportModel(name)).graph), 'Constant Reshape');
  await assertSameBehaviour(server, name, [createFeed({ inputs: [x] })]);
});

test('the input of a part does not keep a stale declared size', async () => {
  const stale = { ...makeTensor('indices', [2, 1], 'int64'), listed: true };
  const nodes = [makeNode('indices', 'NonZero', ['x'], {}, { outputs: [stale] }), makeNode('y', 'Neg', ['indices'])];
  const source = makeGraph([x], nodes, [makeTensor('y', [2, null], 'int64')], { opset: 13 });
  const name = await server.submitGraph(source);
  await server.runPasses(name, makePartitionPass(1));
  assert.equal((await assertPartsOutputs(server, name, createFeed(source))).length, 2);
});

test("a partition is written inline if the rank of a Scan's output may depend on its value_info", async () => {
  const createSource = (bodyOutput) => {
    const body = makeGraph([{ name: 'row', dtype: 'float32' }], [makeNode('o', 'Relu', ['row'])], [bodyOutput]);
    const nodes = [
      makeNode('r', 'Reshape', ['x', 'shape'], {}, { outputs: [{ ...makeTensor('r', [null, null]), listed: true }] }),
      makeNode('rows', 'Neg', ['r']),
      makeNode('y', 'Scan', ['rows'], { num_scan_inputs: 1 }, { graphs: { body } }),
    ];
    return makeGraph([x, makeTensor('shape', ['rank'], 'int64')], nodes, [makeTensor('y', [null, null])]);
  };
  const feed = { ...createFeed({ inputs: [x] }), shape: new ort.Tensor('int64', [4n, 2n], [2]) };
  for (const [bodyOutput, expectedOperators] of [
    [{ name: 'o', dtype: 'float32' }, 'Reshape Neg Scan'],
    [makeTensor('o', [null]), 'Partition_1 Scan'],
  ]) {
    const name = await server.submitGraph(createSource(bodyOutput));
    await server.runPasses(name, { name: 'partition', params: { unsupported: ['Scan', 'Relu'] } });
    await assertSameBehaviour(server, name, [feed]);
    assert.equal(listOperators((await exportModel(name)).graph), expectedOperators);
  }
});
