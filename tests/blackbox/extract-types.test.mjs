// The types that extract gives its inputs and outputs, and the names that several branches use.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeIfNode, makeInt64Vector, makeNode, makeTensor, makeWeights } from '../support/graphs.mjs';
import { assertPassError } from '../support/plans.mjs';
import { createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makeExtractPass = (params) => ({ name: 'extract', params });
const getOutputs = async (name) => (await server.requestJson('GET', `/v1/graphs/${name}`)).outputs;

test('the operators of ai.onnx.ml have the types that ONNX Runtime gives them', async () => {
  const makeMlNode = (op, input, attrs, outputs = [op]) =>
    makeNode(op, op, [input].flat(), attrs, { domain: 'ai.onnx.ml', outputs });
  const leaf = {
    nodes_treeids: [0],
    nodes_nodeids: [0],
    nodes_featureids: [0],
    nodes_modes: ['LEAF'],
    nodes_values: [0.5],
    nodes_truenodeids: [0],
    nodes_falsenodeids: [0],
  };
  const sixWeights = [0.5, 1.5, -0.5, 0.25, 2.5, -1.5];
  const nodes = [
    makeInt64Vector('columns', [1, 0, 1]),
    makeMlNode('Scaler', 'x', { offset: [0.5], scale: [1.5] }),
    makeMlNode('Normalizer', 'x', { norm: 'L1' }),
    makeMlNode('Binarizer', 'x', {}),
    makeMlNode('Imputer', 'x', { imputed_value_floats: [0.5] }),
    makeMlNode('ArrayFeatureExtractor', ['x', 'columns'], {}),
    makeMlNode('FeatureVectorizer', ['x', 'x'], { inputdimensions: [2, 2] }),
    makeMlNode('LinearRegressor', 'x', { coefficients: sixWeights, targets: 3 }),
    makeMlNode('SVMRegressor', 'x', { coefficients: [0.5, 1.5], rho: [0.5], kernel_params: [0.5, 0.5, 1.5] }),
    makeMlNode(
      'LinearClassifier',
      'x',
      { coefficients: sixWeights, intercepts: [0.5, 0.5, 0.5], classlabels_ints: [0, 1, 2] },
      ['label', 'scores'],
    ),
    makeMlNode('TreeEnsembleRegressor', 'x', {
      ...leaf,
      n_targets: 2,
      target_treeids: [0],
      target_nodeids: [0],
      target_ids: [0],
      target_weights: [0.5],
    }),
    makeMlNode(
      'TreeEnsembleClassifier',
      'x',
      {
        ...leaf,
        classlabels_strings: ['a', 'b', 'c'],
        class_treeids: [0],
        class_nodeids: [0],
        class_ids: [0],
        class_weights: [0.5],
      },
      ['word', 'votes'],
    ),
    makeMlNode('OneHotEncoder', 'label', { cats_int64s: [0, 1, 2, 3] }),
    makeMlNode('CategoryMapper', 'label', { cats_int64s: [0], cats_strings: ['a'] }),
    makeMlNode('LabelEncoder', 'word', { keys_strings: ['a'], values_floats: [0.5] }),
  ];
  const outputs = nodes.flatMap((item) => item.outputs ?? []);
  const source = makeGraph([makeTensor('x', [5, 2])], nodes, ['x'], {
    opsets: [
      { domain: '', version: 17 },
      { domain: 'ai.onnx.ml', version: 3 },
    ],
  });
  const name = await server.submitGraph(source);
  await server.runPasses(name, makeExtractPass({ outputs }));
  const [results] = await runModel(await server.exportGraph(name), createFeed(source));
  assert.deepEqual(
    await getOutputs(name),
    outputs.map((output) => makeTensor(output, results[output].dims, results[output].type)),
  );
});

test('a ZipMap has a type', async () => {
  const zip = makeNode('maps', 'ZipMap', ['x'], { classlabels_strings: ['a', 'b'] }, { domain: 'ai.onnx.ml' });
  const name = await server.submitGraph(makeGraph([makeTensor('x', [5, 2])], [zip], ['x']));
  await server.runPasses(name, makeExtractPass({ outputs: ['maps'] }));
  assert.match(JSON.stringify(await getOutputs(name)), /sequence.*map.*string.*float32/);
});

test('a tensor after an unknown operator gets the dtype that adjacent nodes imply', async () => {
  const nodes = [
    makeWeights('w', [2, 2, 1, 1]),
    makeNode('inverse', 'Inverse', ['x'], {}, { domain: 'com.microsoft' }),
    makeNode('positive', 'Relu', ['inverse']),
    makeNode('y', 'Conv', ['positive', 'w']),
    makeNode('opaque', 'Inverse', ['x'], {}, { domain: 'com.microsoft' }),
  ];
  const source = makeGraph([makeTensor('x', [1, 2, 3, 3])], nodes, ['y']);
  for (const output of ['inverse', 'positive', 'y']) {
    const name = await server.submitGraph(source);
    await server.runPasses(name, makeExtractPass({ outputs: [output] }));
    const [results] = await runModel(await server.exportGraph(name), createFeed(source));
    assert.deepEqual([(await getOutputs(name))[0].dtype, results[output].type], ['float32', 'float32']);
  }
  await assertPassError(
    server,
    await server.submitGraph(source),
    /the type of tensor "opaque" is not known/,
    makeExtractPass({ outputs: ['opaque'] }),
  );
});

const buildBranch = (first, unique, last) =>
  makeGraph([], [makeNode('a', first, ['x']), makeNode(unique, 'Abs', ['a']), makeNode('o', last, [unique])], ['o']);
const merged = makeGraph(
  [makeTensor('x', ['n', 4]), makeTensor('flag', [], 'bool')],
  [makeIfNode('y', 'flag', buildBranch('Relu', 'm', 'Tanh'), buildBranch('Neg', 'k', 'Exp'))],
  ['y'],
);

test('a name that both branches use resolves to the branch of the other names, or to the one in "body"', async () => {
  for (const [params, expected] of [
    [{ inputs: ['a'], outputs: ['k'] }, 'Abs'],
    [{ inputs: ['m'], outputs: ['o'] }, 'Tanh'],
    [{ outputs: ['a', 'k'] }, 'Abs Neg'],
    [{ inputs: ['a'], outputs: ['o'], body: 'y:else_branch' }, 'Abs Exp'],
    [{ outputs: ['m', 'k'] }, 'Abs Abs Neg Relu'],
  ]) {
    const name = await server.submitGraph(merged);
    await server.runPasses(name, makeExtractPass(params));
    assert.equal(await server.listOperators(name), expected);
    const { inputs } = await server.requestJson('GET', `/v1/graphs/${name}`);
    const [results] = await runModel(await server.exportGraph(name), createFeed({ inputs }));
    assert.deepEqual(Object.keys(results), params.outputs);
  }
});

test('an ambiguous name is rejected, and the error lists the candidate bodies', async () => {
  const name = await server.submitGraph(merged);
  await assertPassError(
    server,
    name,
    /tensor "o"; choose one with "body": .*"y:else_branch"/,
    makeExtractPass({ outputs: ['o'] }),
  );
  const passes = [makeExtractPass({ outputs: ['o'], body: 'y:else_brunch' })];
  await server.assertError(400, /did you mean "y:else_branch"/, 'POST', `/v1/graphs/${name}/passes`, { passes });
});
