// Profiles: what they measure, how long they stay valid, and the passes that use them.
import assert from 'node:assert/strict';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test as anyTest } from 'node:test';
import { runSqlite } from '../support/database.mjs';
import { makeConstant, makeGraph, makeNode, makeScalar, makeTensor, makeWeights, Random } from '../support/graphs.mjs';
import { writeNpz } from '../support/mpi.mjs';
import { ort, runModel } from '../support/runtime.mjs';
import { startSharedServer, startTestServer } from '../support/server.mjs';
import { runtimeSkipReason } from '../support/tools.mjs';

const server = startSharedServer();
const defineRuntimeTest = (name, body) => anyTest(name, { skip: runtimeSkipReason }, body);
const postRequest = (name, route, body = {}) => server.requestJson('POST', `/v1/graphs/${name}/${route}`, body);
const assertPassError = (name, detail, ...passes) =>
  server.assertError(422, detail, 'POST', `/v1/graphs/${name}/passes`, { passes });
const makeEditPass = (...steps) => ({ name: 'edit', params: { steps } });
const makeFloat16Pass = (params) => ({ name: 'convert-precision', params: { dtype: 'float16', ...params } });
const stagesByTime = { name: 'partition', params: { devices: 2, balance: 'time' } };
const x = makeTensor('x', ['batch', 2]);
const inputs = { x: [[1, -2]] };

const makeLayers = (alpha = 0.5) =>
  makeGraph(
    [x],
    [
      makeConstant('w', [1, 2, 3, 4, 5, 6], [2, 3]),
      makeNode('product', 'MatMul', ['x', 'w']),
      makeNode('copy', 'Identity', ['product']),
      makeNode('leaky', 'LeakyRelu', ['copy'], { alpha }),
      makeNode('y', 'Abs', ['leaky']),
    ],
    ['y'],
  );

async function submitProfiled(graph = makeLayers(), body = { inputs }) {
  const name = await server.submitGraph(graph);
  await postRequest(name, 'profile', body);
  return name;
}

function saveSample(file, values, key = 'x') {
  writeNpz(join(server.directory, file), { [key]: new ort.Tensor('float32', values, [values.length / 2, 2]) });
  return file;
}

async function assertReplays(name) {
  const { problems, replayed } = await server.requestJson('POST', '/v1/check', { graph: name, replay: true });
  assert.deepEqual(problems, []);
  assert.ok(replayed > 0);
}

defineRuntimeTest('a profile of several files has the FLOPs, the largest size and the range of each node', async () => {
  const name = await server.submitGraph(makeLayers());
  const files = [saveSample('a.npz', [1, -2]), saveSample('b.npz', [0, 1, 2, 0]), saveSample('c.npz', [0, -Infinity])];
  const options = ['--url', server.url, '--json'];
  const { stdout, stderr } = server.runCli(
    'profile',
    name,
    '--inputs',
    files[0],
    '--inputs',
    ...files.slice(1),
    ...options,
  );
  assert.equal(stderr, '');
  assert.partialDeepStrictEqual(JSON.parse(stdout), { version: 1, samples: 3, nodes: 5 });
  const columns = 'name, flops, output_bytes, min, max, not_finite, duration_us >= 0';
  assert.deepEqual(await server.querySql(`SELECT ${columns} FROM profiles WHERE graph = ? AND name != 'copy'`, name), [
    ['x', 0, 16, -2, 2, 1, null],
    ['product', 12, 24, -9, 6, 3, 1],
    ['leaky', 3, 24, -4.5, 6, 3, 1],
    ['y', 3, 24, 2, 6, 3, 1],
  ]);
  assert.deepEqual(await server.querySql('SELECT count(*) FROM history WHERE graph = ?', name), [[1]]);

  await postRequest(name, 'profile', readFileSync(join(server.directory, 'a.npz')));
  assert.deepEqual(await server.querySql("SELECT samples, max FROM profiles WHERE graph = ? AND name = 'x'", name), [
    [1, 1],
  ]);
});

defineRuntimeTest('the ranges of random samples equal those computed from the samples', async () => {
  const random = new Random(5);
  const rows = Array.from({ length: 20 }, (_, i) => random.nextFloats(2, -(1.5 ** i), 2 ** i).map(Math.fround));
  const name = await submitProfiled(makeLayers(), { inputs: rows.map((row) => ({ x: [row] })) });
  const [[min, max, samples]] = await server.querySql(
    "SELECT min, max, samples FROM profiles WHERE graph = ? AND name = 'x'",
    name,
  );
  assert.deepEqual([min, max, samples], [Math.min(...rows.flat()), Math.max(...rows.flat()), 20]);
});

defineRuntimeTest('the members of a partition have rows, and a fused graph has one', async () => {
  const name = await server.submitGraph(makeLayers());
  await server.runPasses(name, 'simplify', 'fuse', 'partition');
  assert.equal((await postRequest(name, 'profile', { samples: 2, sizes: { batch: 4 } })).samples, 2);
  const sql = 'SELECT op, output_bytes, duration_us >= 0 FROM profiles WHERE graph = ? AND op != ? ORDER BY op';
  assert.deepEqual(await server.querySql(sql, name, 'Data'), [
    ['FusedGraph', 48, 1],
    ['MatMul', 48, 1],
  ]);
});

defineRuntimeTest('bad calibration data is rejected by name, and the earlier profile stays', async () => {
  const graph = makeGraph([x, makeTensor('z', [1])], [makeNode('y', 'Add', ['x', 'z'])], ['y']);
  const name = await submitProfiled(graph, {});
  const assertRejected = (detail, body) => server.assertError(400, detail, 'POST', `/v1/graphs/${name}/profile`, body);
  await assertRejected(/item 1 of "inputs": the input "z" is missing/, { inputs: [{ ...inputs, z: [1] }, inputs] });
  await assertRejected(/input "x": the supplied tensor is float32\[3\]/, { inputs: { x: [1, 2, 3], z: [1] } });
  await assertRejected(/no sample/, { inputs: [] });
  await assertRejected(/"seed" is for seeded inputs/, { inputs, seed: 2 });
  const profileFile = (file) => server.runCli('profile', name, '--inputs', file, '--url', server.url).stderr;
  assert.match(profileFile(saveSample('names.npz', [1, 2], 'X')), /names\.npz.*unknown input "X"/);
  assert.match(profileFile(saveSample('nan.npz', [1, NaN])), /nan\.npz.*the input "x" has a NaN at index 1/);
  writeFileSync(join(server.directory, 'text.npz'), 'text');
  assert.match(profileFile('text.npz'), /text\.npz.*neither an \.npz archive nor/);
  assert.match(profileFile('absent.npz'), /cannot read absent\.npz/);
  assert.deepEqual(await server.querySql('SELECT DISTINCT samples FROM profiles WHERE graph = ?', name), [[3]]);
});

defineRuntimeTest('a pass fails without a profile, and on a tensor that has changed since', async () => {
  const name = await server.submitGraph(makeLayers());
  await assertPassError(name, /has no profile; run `passbook profile/, stagesByTime);
  await assertPassError(name, /has no profile/, makeFloat16Pass({ max_error: 0.1 }));
  await postRequest(name, 'profile', { inputs });
  const changeAlpha = makeEditPass({ do: 'set_attr', select: 'leaky', attrs: { alpha: 0.25 } });
  await assertPassError(name, /stale: the node "leaky".*run profile again/, changeAlpha, stagesByTime);
  await server.runPasses(name, changeAlpha);
  await assertPassError(name, /stale: the node "leaky"/, stagesByTime);
  await postRequest(name, 'profile', { inputs });
  await postRequest(name, 'revert', { version: 1 });
  assert.deepEqual((await server.runPasses(name, stagesByTime)).passes[0].profile, { version: 1, remeasured: false });
});

defineRuntimeTest(
  'a profile outlives changes to other tensors, and is measured again after an exact pass',
  async () => {
    const extracted = await submitProfiled();
    const { passes } = await server.runPasses(
      extracted,
      { name: 'extract', params: { outputs: ['leaky'] } },
      stagesByTime,
    );
    assert.deepEqual(passes[1].profile, { version: 1, remeasured: false });
    const simplified = await submitProfiled();
    const report = await server.runPasses(simplified, 'simplify', stagesByTime);
    assert.deepEqual(report.passes[1].profile, { version: 1, remeasured: true });
    await postRequest(simplified, 'profile', { version: 1 });
    await assertReplays(simplified);
  },
);

defineRuntimeTest('partition and assign-streams use the stored times', async () => {
  const name = await submitProfiled();
  const [[total, slowest]] = await server.querySql(
    'SELECT sum(duration_us), max(duration_us) FROM profiles WHERE graph = ?',
    name,
  );
  const runDry = async (pass) => (await postRequest(name, 'passes', { passes: [pass], dry_run: true })).passes[0];
  const [first, second] = (await runDry(stagesByTime)).stats.stage_duration_us;
  assert.equal(first + second, total);
  const countPartitions = async (duration_us) =>
    (await runDry({ name: 'partition', params: { limits: { duration_us } } })).stats.partitions;
  assert.equal(await countPartitions(total), 1);
  assert.equal((await countPartitions(slowest)) > 1, total > slowest);
  assert.equal((await runDry({ name: 'assign-streams', params: { cost: 'time' } })).stats.work_ns, 1000 * total);
});

// A chain of products whose weights are exact in float16, with one that cancels after rounding.
function makeFragileChain(layerCount, fragileIndex) {
  const nodes = [];
  for (let i = 0; i < layerCount; i++) {
    const operand = i ? `layer${i - 1}` : 'x';
    const weights = i === fragileIndex ? [100.03, 100.03, -100, -100] : [1, 0, 0, 1];
    nodes.push(makeConstant(`w${i}`, weights, [2, 2]), makeNode(`layer${i}`, 'MatMul', [operand, `w${i}`]));
  }
  return makeGraph([x], nodes, [`layer${layerCount - 1}`]);
}

defineRuntimeTest('max_error keeps the one fragile node of many, in a logarithmic number of runs', async () => {
  const name = await submitProfiled(makeFragileChain(64, 41), { inputs: [{ x: [[1, 0]] }, { x: [[1, 1]] }] });
  const [{ search, stats, notes }] = (await server.runPasses(name, makeFloat16Pass({ max_error: 0.01 }))).passes;
  assert.deepEqual(
    search.kept.map((node) => node.name),
    ['layer41'],
  );
  assert.ok(search.unbounded_error > 0.5 && search.relative_l2_error <= 0.01);
  assert.ok(stats.model_runs <= 3 * Math.log2(64) + 10, `${stats.model_runs} runs`);
  assert.match(notes.find((note) => note.name === 'layer41').reason, /"max_error".*adds a relative error of/);
  const feed = { x: new ort.Tensor('float32', [1, 1], [1, 2]) };
  const [{ layer63 }] = await runModel(await server.exportGraph(name), feed);
  assert.ok(Math.abs(layer63.data[0] / 0.03 - 1) <= 0.01);
  await postRequest(name, 'profile', { version: 1 });
  await assertReplays(name);
});

defineRuntimeTest('a bound that cannot be met, or inputs that no longer fit, change nothing', async () => {
  const graph = makeGraph([x], [makeWeights('w', [2, 8]), makeNode('y', 'MatMul', ['x', 'w'])], ['y']);
  const name = await submitProfiled(graph);
  await assertPassError(
    name,
    /"max_error" is 1e-09, which cannot be met.*raise "max_error"/,
    makeFloat16Pass({ max_error: 1e-9 }),
  );
  await server.assertError(400, /greater than 0/, 'POST', `/v1/graphs/${name}/passes`, {
    passes: [makeFloat16Pass({ max_error: 0 })],
  });
  await server.submitGraph({ ...graph, inputs: [x, makeTensor('z', [1])] }, name);
  await assertPassError(name, /stale.*no longer fit.*"z" is missing/, makeFloat16Pass({ max_error: 0.1 }));
});

defineRuntimeTest('fork, backup, check, delete and gc handle profiles', async (t) => {
  const own = await startTestServer(t);
  const post = (path, body = {}) => own.requestJson('POST', `/v1/${path}`, body);
  const countBlobs = async () => (await own.querySql('SELECT count(*) FROM profile_blob_rows'))[0][0];
  await own.submitGraph(makeLayers(), 'parent');
  await post('graphs/parent/profile', { inputs });
  await post('graphs/parent/fork', { name: 'same' });
  await own.runPasses('parent', 'infer-shapes');
  await post('graphs/parent/fork', { name: 'later' });
  await own.requestJson('DELETE', '/v1/graphs/parent');
  await post('gc');
  assert.deepEqual(await own.querySql('SELECT graph, version, count(*) FROM profiles GROUP BY 1, 2'), [['same', 1, 5]]);
  await own.runPasses('later', stagesByTime);
  assert.deepEqual((await post('check', { replay: true })).problems, []);

  const checkAltered = (file, statement) => {
    own.runCli('backup', file, '--db', own.db);
    runSqlite(join(own.directory, file), statement);
    return own.runCli('check', '--db', file).stdout;
  };
  assert.match(checkAltered('intact.db', 'SELECT 1'), /^ok/);
  assert.match(
    checkAltered('rows.db', 'UPDATE profile_node_rows SET max = 0'),
    /same, version 1: the profile has been altered/,
  );
  assert.match(
    checkAltered('blobs.db', "UPDATE profile_blob_rows SET data = x'00'"),
    /later, version 2: the measurements/,
  );
  assert.match(checkAltered('missing.db', 'DELETE FROM measurement_rows'), /later, version 2: the measurements/);

  assert.equal(await countBlobs(), 3);
  for (const name of ['same', 'later']) await own.requestJson('DELETE', `/v1/graphs/${name}`);
  assert.ok((await post('gc')).bytes > 0);
  assert.equal(await countBlobs(), 0);
});

const makeScaling = (factors, dtype = 'float32') =>
  makeGraph(
    [makeTensor('x', [2, 2], dtype)],
    [makeConstant('k', factors, [2], dtype), makeNode('scaled', 'Mul', ['x', 'k']), makeNode('y', 'Relu', ['scaled'])],
    ['y'],
  );

defineRuntimeTest('compare reports the similarity of outputs and layers across dtypes', async () => {
  const name = await server.submitGraph(makeScaling([1, 1]));
  await server.submitGraph(makeScaling([1, 2], 'float16'), name);
  const settings = {
    inputs: {
      x: [
        [4, 3],
        [12, 0],
      ],
    },
  };
  const { verdict, outputs, layers } = await postRequest(name, 'compare', { ...settings, layers: true });
  assert.equal(verdict, 'different');
  assert.ok(Math.abs(outputs[0].relative_l2_error - 3 / 13) < 1e-6);
  assert.ok(Math.abs(outputs[0].cosine_similarity - 178 / 13 / 14) < 1e-6);
  assert.equal(outputs[0].top1_agreement, 0.5);
  assert.deepEqual(
    layers.map((layer) => [layer.name, layer.relative_l2_error]),
    ['scaled', 'y'].map((tensor) => [tensor, outputs[0].relative_l2_error]),
  );
  assert.equal((await postRequest(name, 'compare', { ...settings, max_error: 0.24 })).verdict, 'equal');
  assert.partialDeepStrictEqual(await postRequest(name, 'compare', { ...settings, max_error: 0.22 }), {
    reason: 'the output "y" has a relative L2 error of 0.231, and "max_error" is 0.22',
    first_divergence: { name: 'scaled' },
  });
  await server.assertError(400, /not both/, 'POST', `/v1/graphs/${name}/compare`, { max_error: 1, tolerance: 1 });
});

defineRuntimeTest('bisect finds a fault after a change of precision, and else that change', async () => {
  const graph = makeLayers();
  graph.nodes[0] = makeWeights('w', [2, 3]);
  const name = await server.submitGraph(graph);
  await server.runPasses(name, makeFloat16Pass(), makeEditPass({ do: 'add', nodes: [makeScalar('unused', 1)] }));
  assert.equal((await postRequest(name, 'bisect')).first_bad, 2);
  await server.runPasses(name, makeEditPass({ do: 'set_attr', select: 'leaky', attrs: { alpha: 0.25 } }), 'dce');
  assert.partialDeepStrictEqual(await postRequest(name, 'bisect'), { from: 1, reference: 2, first_bad: 4 });
  assert.equal((await postRequest(name, 'bisect', { max_error: 0.01 })).first_bad, 4);
});

defineRuntimeTest('submit --verify stores a file only if its outputs match', async () => {
  const name = await submitProfiled();
  const path = `/v1/graphs/${name}?verify=true`;
  await server.assertError(422, /verification failed.*diverges is "leaky"/, 'PUT', path, makeLayers(0.505));
  await server.assertError(404, /no graph "absent" to verify/, 'PUT', '/v1/graphs/absent?verify=true', makeLayers());
  writeFileSync(join(server.directory, 'step.json'), JSON.stringify(makeLayers(0.505)));
  const options = ['--name', name, '--verify', '--inputs', '@profile', '--url', server.url, '--json'];
  assert.match(
    server.runCli('submit', 'step.json', ...options, '--max-error', '0.005').stderr,
    /relative L2 error of 0.01,/,
  );
  const { version, verification } = JSON.parse(
    server.runCli('submit', 'step.json', ...options, '--max-error', '0.02').stdout,
  );
  assert.deepEqual([version, verification.verdict, verification.samples.length], [2, 'equal', 1]);
});
