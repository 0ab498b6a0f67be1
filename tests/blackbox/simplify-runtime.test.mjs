// ONNX Runtime's optimiser makes the same fusions in a simplified model as in the original.
import assert from 'node:assert/strict';
import { mkdtempDisposableSync, readFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import {
  makeConstant,
  makeGraph,
  makeInt64Vector,
  makeNode,
  makeScalar,
  makeTensor,
  makeWeights,
} from '../support/graphs.mjs';
import { decodeModel } from '../support/onnx.mjs';
import { assertRewrite, ort } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makeScalarNodes = (name, op, input, value) => [
  makeScalar(`${name}.c`, value),
  makeNode(name, op, [input, `${name}.c`]),
];

// Returns the GELU and normalisation operators that the runtime's optimiser leaves in `model`.
async function listFusedOperators(model) {
  using directory = mkdtempDisposableSync(join(tmpdir(), 'passbook-'));
  const optimizedModelFilePath = join(directory.path, 'optimised.onnx');
  const session = await ort.InferenceSession.create(model, {
    graphOptimizationLevel: 'extended',
    logSeverityLevel: 4,
    optimizedModelFilePath,
  });
  await session.release();
  return decodeModel(readFileSync(optimizedModelFilePath))
    .graph.node.map(({ opType }) => opType)
    .filter((op) => /Gelu|Norm/.test(op));
}

async function assertFusionsKept(source, expectedOperators, expectedFusions) {
  const { name } = await assertRewrite(server, 'simplify', source, expectedOperators);
  for (const version of [1, undefined])
    assert.deepEqual(await listFusedOperators(await server.exportGraph(name, 'onnx', version)), expectedFusions);
}

test('the last factor of a GELU merges with neither a Conv nor another factor', async () => {
  const gelu = [
    ...makeScalarNodes('scaled', 'Div', 'x', Math.SQRT2),
    makeNode('erf', 'Erf', ['scaled']),
    ...makeScalarNodes('gate', 'Add', 'erf', 1),
    makeNode('product', 'Mul', ['x', 'gate']),
    ...makeScalarNodes('gelu', 'Mul', 'product', 0.5),
  ];
  for (const [consumer, expectedOperators] of [
    [[makeWeights('w', [2, 2, 3]), makeNode('y', 'Conv', ['gelu', 'w'])], 'Add Conv Div Erf Mul Mul'],
    [makeScalarNodes('y', 'Mul', 'gelu', 0.25), 'Add Div Erf Mul Mul Mul'],
  ])
    await assertFusionsKept(
      makeGraph([makeTensor('x', [1, 2, 5])], [...gelu, ...consumer], ['y'], { opset: 17 }),
      expectedOperators,
      ['Gelu'],
    );
});

test('a normalisation that the opset cannot express keeps a scale of ones and a bias of zeros', async () => {
  const nodes = [
    makeNode('mean', 'ReduceMean', ['x'], { axes: [-1] }),
    makeNode('centred', 'Sub', ['x', 'mean']),
    ...makeScalarNodes('square', 'Pow', 'centred', 2),
    makeNode('variance', 'ReduceMean', ['square'], { axes: [-1] }),
    ...makeScalarNodes('sum', 'Add', 'variance', 1e-5),
    makeNode('deviation', 'Sqrt', ['sum']),
    makeNode('quotient', 'Div', ['centred', 'deviation']),
    makeConstant('ones', [1, 1, 1], [3]),
    makeConstant('zeros', [0, 0, 0], [3]),
    makeNode('scaled', 'Mul', ['quotient', 'ones']),
    makeNode('y', 'Add', ['scaled', 'zeros']),
  ];
  await assertFusionsKept(
    makeGraph([makeTensor('x', [1, 2, 3])], nodes, ['y'], { opset: 14 }),
    'Add Add Div Mul Pow ReduceMean ReduceMean Sqrt Sub',
    ['LayerNormalization'],
  );
});

test('a residual connection fuses into SkipLayerNormalization only if it did in the original', async () => {
  const makeResidualGraph = (shape, branch) =>
    makeGraph(
      [makeTensor('x', shape)],
      [
        ...branch,
        makeNode('residual', 'Add', ['x', 'branch']),
        makeWeights('scale', [4]),
        makeWeights('bias', [4]),
        makeNode('y', 'LayerNormalization', ['residual', 'scale', 'bias']),
      ],
      ['y'],
      { opset: 17 },
    );
  const reshapedBranch = [
    makeNode('sizes', 'Shape', ['x']),
    makeInt64Vector('indices', [0, 1]),
    makeNode('leading', 'Gather', ['sizes', 'indices']),
    makeInt64Vector('width', [4]),
    makeNode('target', 'Concat', ['leading', 'width'], { axis: 0 }),
    makeNode('curve', 'Tanh', ['x']),
    makeNode('branch', 'Reshape', ['curve', 'target']),
  ];
  const symbolicShape = ['batch', 'sequence', 4];
  await assertFusionsKept(makeResidualGraph(symbolicShape, reshapedBranch), 'LayerNormalization Sum Tanh', [
    'LayerNormalization',
  ]);
  for (const source of [
    makeResidualGraph([1, 2, 4], reshapedBranch),
    makeResidualGraph(symbolicShape, [makeNode('branch', 'Tanh', ['x'])]),
  ])
    await assertFusionsKept(source, 'Add LayerNormalization Tanh', ['SkipLayerNormalization']);
  await assertRewrite(
    server,
    { name: 'simplify', params: { skip: ['residual-sum'] } },
    makeResidualGraph(symbolicShape, reshapedBranch),
    'Add LayerNormalization Tanh',
  );
});
