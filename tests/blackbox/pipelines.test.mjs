// Named pipelines: their versions, and the runs that reference them.
import assert from 'node:assert/strict';
import { createHash } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const source = makeGraph(
  [makeTensor('x', [4])],
  [makeNode('a', 'Identity', ['x']), makeNode('y', 'Relu', ['a'])],
  ['y'],
);
const savePipeline = (name, body, headers) => server.requestJson('PUT', `/v1/pipelines/${name}`, body, headers);
const runPipeline = (name, pipeline) => server.requestJson('POST', `/v1/graphs/${name}/passes`, { pipeline });
const toTanh = {
  name: 'edit',
  params: {
    steps: [{ do: 'replace', select: { sql: "SELECT id FROM nodes WHERE op = 'Relu'" }, nodes: { op: 'Tanh' } }],
  },
};

test('each change adds a version, and a run references the version that it used', async () => {
  const first = await server.sendRequest('PUT', '/v1/pipelines/deploy', { passes: ['simplify'] });
  const hash = createHash('sha256').update('["simplify"]').digest('hex');
  assert.deepEqual([first.status, JSON.parse(first.bytes)], [201, { name: 'deploy', version: 1, hash, changed: true }]);
  const second = await savePipeline(
    'deploy',
    { passes: ['simplify', toTanh], expect_version: 1, message: 'smooth' },
    { 'Passbook-Actor': 'nightly' },
  );
  const reordered = await savePipeline('deploy', { passes: ['simplify', { params: toTanh.params, name: 'edit' }] });
  assert.deepEqual(reordered, { ...second, changed: false });

  const [newest, oldest] = [await server.submitGraph(source), await server.submitGraph(source)];
  const responses = [await runPipeline(newest, 'deploy'), await runPipeline(oldest, 'deploy@1')];
  assert.deepEqual([await server.listOperators(newest), await server.listOperators(oldest)], ['Tanh', 'Relu']);
  assert.deepEqual(responses[1].pipeline, { name: 'deploy', version: 1, hash });
  const { request } = await server.requestJson('GET', `/v1/runs/${responses[0].run}`);
  assert.deepEqual(request, {
    pipeline: { name: 'deploy', version: 2, hash: second.hash },
    passes: ['simplify', toTanh],
  });
  const referencedVersions = await server.querySql(
    `SELECT h.graph, h.version, r.version, p.actor FROM history h JOIN pipeline_runs r USING (run)
     JOIN pipelines p ON p.name = r.pipeline AND p.version = r.version AND p.hash = r.hash ORDER BY run, h.version`,
  );
  assert.deepEqual(referencedVersions, [
    [newest, 2, 2, 'nightly'],
    [newest, 3, 2, 'nightly'],
    [oldest, 2, 1, 'anonymous'],
  ]);
  assert.deepEqual((await server.requestJson('GET', '/v1/pipelines/deploy?version=1')).passes, ['simplify']);
  assert.deepEqual(
    (await server.requestJson('GET', '/v1/pipelines/deploy/history')).versions.map((item) => item.message),
    [null, 'smooth'],
  );
});

test('a retired name is unavailable until it is saved again, and its versions are kept', async () => {
  const name = await server.submitGraph(source);
  const listPipelines = async () =>
    (await server.requestJson('GET', '/v1/pipelines')).pipelines
      .filter((item) => item.name === 'old')
      .map((item) => item.version);
  await savePipeline('old', { passes: ['dce'] });
  await server.requestJson('DELETE', '/v1/pipelines/old');
  assert.deepEqual(await listPipelines(), []);
  await server.assertError(404, /retired by version 2/, 'POST', `/v1/graphs/${name}/passes`, { pipeline: 'old' });
  assert.equal((await runPipeline(name, 'old@1')).pipeline.version, 1);
  await savePipeline('old', { passes: ['dce'] });
  assert.deepEqual(await listPipelines(), [3]);
});

test('invalid pipelines are not stored, and invalid references do not run', async () => {
  const path = `/v1/graphs/${await server.submitGraph(source)}/passes`;
  const rules = [{ name: 'r', match: makeNode('y', 'Relu', ['x']), replace: makeNode('y', 'Abs', ['z']) }];
  await savePipeline('good', { passes: ['dce'] });
  await server.assertError(400, /unknown pass "simplfy"/, 'PUT', '/v1/pipelines/bad', { passes: ['simplfy'] });
  await server.assertError(400, /rules\[0\] \(r\): "replace": unknown tensor "z"/, 'PUT', '/v1/pipelines/bad', {
    passes: [{ name: 'rewrite', params: { rules } }],
  });
  await server.assertError(400, /steps\[0\] \(remove\): "select" is missing/, 'PUT', '/v1/pipelines/bad', {
    passes: [{ name: 'edit', params: { steps: [{ do: 'remove' }] } }],
  });
  await server.assertError(409, /at version 1/, 'PUT', '/v1/pipelines/good', { passes: ['cse'], expect_version: 0 });
  await server.assertError(404, /no pipeline "bad"/, 'POST', path, { pipeline: 'bad' });
  await server.assertError(404, /no version 2/, 'POST', path, { pipeline: 'good@2' });
  await server.assertError(400, /NAME@VERSION/, 'POST', path, { pipeline: 'good@last' });
  await server.assertError(400, /either/, 'POST', path, { pipeline: 'good', passes: ['dce'] });
});

test('the command line saves, shows and runs pipelines', () => {
  const getCommandOutput = (...args) => {
    const { status, stdout, stderr } = server.runCli(...args);
    assert.equal(status, 0, stderr);
    return stdout;
  };
  writeFileSync(join(server.directory, 'source.json'), JSON.stringify(source));
  assert.equal(getCommandOutput('save-pipeline', 'cli', '-p', 'simplify', '--param', 'skip=cse'), 'cli: version 1\n');
  writeFileSync(join(server.directory, 'saved.json'), `\ufeff${getCommandOutput('pipeline', 'cli', '--json')}\r\n`);
  assert.equal(
    getCommandOutput('save-pipeline', 'cli', 'saved.json', '--url', server.url),
    'cli: no change from version 1\n',
  );
  assert.match(getCommandOutput('run', 'source.json', '--pipeline', 'cli@1'), /^simplify: .*source: version 2\n$/s);
  assert.match(getCommandOutput('pipelines'), /^cli +1 +tester/m);
  assert.equal(getCommandOutput('retire-pipeline', 'cli'), 'cli: version 2\n');
  assert.match(getCommandOutput('pipelines', 'cli'), /^ *2 +tester/m);
});
