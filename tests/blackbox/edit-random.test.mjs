// Properties of edits and rules over seeded random graphs. PASSBOOK_SEEDS=2000 runs more of them.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeInt64Vector, makeNode, makeScalar, makeWeights, Random } from '../support/graphs.mjs';
import { decodeModel } from '../support/onnx.mjs';
import { createRandomGraph, listSeeds } from '../support/random-graph.mjs';
import { assertSameBehaviour, assertSameOutputs, createFeed, runModel } from '../support/runtime.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const sizes = { n: 2, m: 5, 'x.2': 3 };
const makeEditPass = (steps) => ({ name: 'edit', params: { steps } });
const sendPassRequest = (name, body) => server.sendRequest('POST', `/v1/graphs/${name}/passes`, body);
const listAllNodes = ({ nodes }) =>
  nodes.flatMap((item) => [item, ...Object.values(item.graphs ?? {}).flatMap(listAllNodes)]);

function createRandomSteps(random, source) {
  const nodes = listAllNodes(source);
  const pickNodeName = () => random.pickItem(nodes.filter(({ op }) => op !== 'Const')).name;
  const makeInsertSteps = (from, added) => [
    { do: 'add', nodes: added },
    { do: 'rewire', from, to: added.at(-1).name },
  ];
  const choices = [
    () => [{ do: 'bypass', select: pickNodeName() }],
    () => [{ do: 'rewire', from: pickNodeName(), to: pickNodeName() }],
    () => [{ do: 'rewire', select: pickNodeName(), input: 0, to: pickNodeName() }],
    () => [
      {
        do: 'replace',
        select: pickNodeName(),
        nodes: { op: random.pickItem(['Tanh', 'Transpose', 'Softmax']), inputs: ['$0'] },
      },
    ],
    (from, to) => makeInsertSteps(from, [makeNode(to, 'Transpose', [from])]),
    (from, to) => makeInsertSteps(from, [makeNode(to, 'Concat', [from, from], { axis: -1 })]),
    (from, to) => makeInsertSteps(from, [makeNode(to, 'Abs', [from])]),
    (from, to) =>
      makeInsertSteps(from, [makeInt64Vector(`${to}_sizes`, [-1]), makeNode(to, 'Reshape', [from, `${to}_sizes`])]),
    () => [
      {
        do: 'set_weight',
        select: random.pickItem(nodes).name,
        value: makeWeights('w', [random.nextInteger(1, 2), 1]).attrs.value,
      },
    ],
    (from) => [{ do: 'add_output', output: from }],
    (from, to) => [{ do: 'rename', tensor: from, to }],
    () => [{ do: 'add_control', select: pickNodeName(), after: pickNodeName() }],
    () => [{ do: 'remove', select: pickNodeName() }],
  ];
  return Array.from({ length: random.nextInteger(1, 2) }, (_, i) =>
    random.pickItem(choices)(pickNodeName(), `new${i}`),
  ).flat();
}

// Makes every declared tensor an output, without a type that the runtime could assume.
async function assertDeclaredTypes(name, feed) {
  const { output, valueInfo } = decodeModel(await server.exportGraph(name)).graph;
  const untypedGraph = JSON.parse(await server.exportGraph(name, 'json'), (key, value) =>
    key === 'listed' ? false : value,
  );
  untypedGraph.outputs = [...new Set([...output, ...valueInfo].map((item) => item.name))].map((item) => ({
    name: item,
  }));
  const stripOutputTypes = ({ nodes }) => {
    for (const item of nodes) {
      item.outputs = item.outputs?.map((port) => port.name ?? port);
      Object.values(item.graphs ?? {}).forEach(stripOutputTypes);
    }
  };
  stripOutputTypes(untypedGraph);
  // Random edits often produce mismatched operands.
  const [actual] = await runModel(await server.exportGraph(await server.submitGraph(untypedGraph)), feed).catch(
    () => [],
  );
  for (const { name: tensor, type } of actual ? [...output, ...valueInfo] : []) {
    const declaredDims = type.tensorType.shape?.dim.map(({ dimValue, dimParam }, axis) =>
      Number(dimValue ?? sizes[dimParam] ?? actual[tensor].dims[axis]),
    );
    if (declaredDims) assert.deepEqual([tensor, declaredDims], [tensor, actual[tensor].dims]);
  }
  return actual;
}

test('after any edit, the declared types of an export are correct, and simplify keeps the outputs', async () => {
  let checked = 0;
  for (const seed of listSeeds(120)) {
    const source = createRandomGraph(seed, 10);
    const [name, steps, feed] = [
      await server.submitGraph(source),
      createRandomSteps(new Random(seed), source),
      createFeed(source, sizes, seed),
    ];
    await server.runPasses(name, 'infer-shapes');
    const { status } = await sendPassRequest(name, { passes: [makeEditPass(steps)] });
    try {
      assert.ok(status < 500);
      if (status !== 200 || !(await assertDeclaredTypes(name, feed))) continue;
      const [edited] = await runModel(await server.exportGraph(name), feed);
      await server.runPasses(name, 'simplify');
      assertSameOutputs((await runModel(await server.exportGraph(name), feed))[0], edited);
      checked += 1;
    } catch (error) {
      // Operands in an untaken branch may be mismatched too, which the runtime detects from the actual sizes.
      if (/Op \(If\).*Op \((Add|Sub|Mul|Div|Max|MatMul|Concat|Where|Transpose)\)/.test(error.message)) continue;
      assert.fail(`seed ${seed}: ${JSON.stringify(steps)}: ${error.message}`);
    }
  }
  assert.ok(checked > listSeeds(120).length / 4);
});

const makeRule = (match, replace, where) => ({ match, replace, where });
const rules = [
  makeRule(makeNode('y', 'Sub', ['a', 'b']), [makeNode('n', 'Neg', ['b']), makeNode('y', 'Add', ['a', 'n'])]),
  makeRule(makeNode('y', 'Relu', ['a']), [makeScalar('zero', 0), makeNode('y', 'Max', ['a', 'zero'])], {
    a: { dtype: 'float32' },
  }),
  makeRule(
    [makeNode('n', 'Neg', ['a']), makeNode('y', 'Mul', ['n', 'b'])],
    [makeNode('m', 'Mul', ['a', 'b']), makeNode('y', 'Neg', ['m'])],
  ),
  makeRule(
    [makeNode('n', 'Neg', ['a']), makeNode('y', 'Transpose', ['n'], { perm: '$perm' })],
    [makeNode('t', 'Transpose', ['a'], { perm: '$perm' }), makeNode('y', 'Neg', ['t'])],
    { n: { shared: true } },
  ),
  makeRule(makeNode('y', 'Mul', ['a', 'one']), makeNode('y', 'Identity', ['a']), { one: { filled: 1 } }),
  makeRule(makeNode('y', 'Identity', ['a']), makeNode('y', 'Identity', ['a'])),
];
const rewrite = { name: 'rewrite', params: { rules } };

test('valid rules keep the outputs, and reach a fixed point', async () => {
  const appliedRules = new Set();
  for (const seed of listSeeds(60)) {
    const source = createRandomGraph(seed);
    const name = await server.submitGraph(source);
    const [first, second] = (await server.runPasses(name, rewrite, rewrite)).passes;
    await assertSameBehaviour(server, name, [createFeed(source, sizes, seed)]).catch((error) =>
      assert.fail(`seed ${seed}: ${error.message}`),
    );
    assert.equal(second.changed, false, `seed ${seed}`);
    for (const ruleName of Object.keys(first.stats.rules)) appliedRules.add(ruleName);
  }
  assert.ok(appliedRules.size >= rules.length - 1);
});

test('dry runs and failed runs leave the in-memory graph unchanged', async () => {
  for (const seed of listSeeds(40)) {
    const source = createRandomGraph(seed);
    const [testedName, referenceName] = [await server.submitGraph(source), await server.submitGraph(source)];
    const steps = createRandomSteps(new Random(seed), source);
    for (const passes of [
      [makeEditPass(steps)],
      [rewrite, 'cse', makeEditPass(steps)],
      ['simplify'],
      ['dce', makeEditPass([...steps, { do: 'remove', select: 'x' }])],
    ]) {
      await sendPassRequest(testedName, { passes, dry_run: true });
      assert.equal(
        String(await server.exportGraph(testedName, 'json')),
        String(await server.exportGraph(referenceName, 'json')),
        `seed ${seed}`,
      );
    }
    for (const name of [testedName, referenceName]) await server.runPasses(name, rewrite, 'simplify');
    assert.deepEqual(await server.exportGraph(testedName), await server.exportGraph(referenceName), `seed ${seed}`);
  }
});
