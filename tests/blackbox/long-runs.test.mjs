import assert from 'node:assert/strict';
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { PassThrough } from 'node:stream';
import { test } from 'node:test';
import { makeTransformer } from '../bench/models.mjs';
import { binaryPath, startSharedServer, startTestServer, waitUntil } from '../support/server.mjs';

const server = startSharedServer();
const [small, large] = [makeTransformer(1, 8), makeTransformer(20000, 8)];
const inBackground = { Prefer: 'respond-async' };
// Runs for seconds, which is far longer than any test waits.
const longRunRequest = { passes: Array(1000).fill('simplify') };
const getPassesPath = (name) => `/v1/graphs/${name}/passes`;
const queryRunStatuses = async (targetServer, name) =>
  (await targetServer.querySql('SELECT status FROM runs WHERE graph = ? ORDER BY id', name)).flat();
const waitForRun = (targetServer, id, isSatisfied) =>
  waitUntil(async () => {
    const run = await targetServer.requestJson('GET', `/v1/runs/${id}`);
    return isSatisfied(run) && run;
  });
const waitForRunEnd = (targetServer, id) => waitForRun(targetServer, id, (run) => run.status !== 'running');

// Waits until the upload is a job, and resolves to a function that completes the upload.
async function startPendingUpload(targetServer, name) {
  const body = new PassThrough();
  const response = targetServer.sendRequest('PUT', `/v1/graphs/${name}`, body);
  body.write(small.subarray(0, 100));
  await waitUntil(async () =>
    String(await targetServer.requestBytes('GET', '/metrics')).includes('passbook_writing_jobs 1'),
  );
  return () => {
    body.end(small.subarray(100));
    return response;
  };
}

test('a background run responds with 202, and has the same result as a synchronous run', async () => {
  const [name, duplicate] = [await server.submitGraph(small), await server.submitGraph(small)];
  const { status, headers, bytes } = await server.sendRequest(
    'POST',
    getPassesPath(name),
    { passes: ['simplify'] },
    inBackground,
  );
  const { run: id } = JSON.parse(bytes);
  assert.deepEqual([status, headers.location], [202, `/v1/runs/${id}`]);
  const run = await waitForRunEnd(server, id);
  assert.deepEqual(
    [run.status, run.version, run.report.after],
    ['committed', 2, (await server.runPasses(duplicate, 'simplify')).after],
  );
  assert.deepEqual(await server.querySql('SELECT run FROM history WHERE graph = ? AND version = 2', name), [[id]]);
  await server.assertError(409, /not running/, 'POST', `/v1/runs/${id}/cancel`);
});

test('an invalid request is rejected immediately, a failing pass fails its run, and a short run can be awaited', async () => {
  const name = await server.submitGraph(small);
  await server.assertError(400, /unknown pass/, 'POST', getPassesPath(name), { passes: ['simplfy'] }, inBackground);
  await server.assertError(404, /no graph/, 'POST', getPassesPath('absent'), { passes: ['simplify'] }, inBackground);
  const passes = ['simplify', { name: 'inline', params: { nodes: 'absent' } }];
  assert.match(
    (await waitForRunEnd(server, (await server.requestJson('POST', getPassesPath(name), { passes }, inBackground)).run))
      .error,
    /absent/,
  );
  const awaitedRun = await server.requestJson(
    'POST',
    getPassesPath(name),
    { passes: ['simplify'] },
    { Prefer: 'respond-async, wait=60' },
  );
  assert.equal(awaitedRun.version, 2);
  assert.deepEqual(await queryRunStatuses(server, name), ['committed', 'failed', 'committed']);
});

test('a long run reports its progress, does not block reads, and stores nothing when it is cancelled', async () => {
  const name = await server.submitGraph(large);
  const exported = await server.exportGraph(name);
  const { run: id } = await server.requestJson('POST', getPassesPath(name), longRunRequest, inBackground);
  const { progress } = await waitForRun(server, id, (run) => run.progress.step > 1);
  assert.deepEqual([progress.pass, progress.steps], ['simplify', 1000]);
  assert.deepEqual(await server.exportGraph(name), exported);
  assert.equal(server.runCli('cancel', String(id), '--url', server.url).status, 0);
  assert.equal((await waitForRunEnd(server, id)).status, 'cancelled');
  assert.deepEqual(await server.exportGraph(name), exported);
  assert.equal((await server.runPasses(name, 'simplify')).version, 2);
});

test('a queued run can be cancelled while the preceding run continues', async () => {
  const name = await server.submitGraph(large);
  const { run: first } = await server.requestJson('POST', getPassesPath(name), longRunRequest, inBackground);
  await waitForRun(server, first, (run) => run.progress.step > 0);
  const { run: second } = await server.requestJson('POST', getPassesPath(name), { passes: ['dce'] }, inBackground);
  for (const id of [second, first]) {
    await server.requestBytes('POST', `/v1/runs/${id}/cancel`);
    assert.equal((await waitForRunEnd(server, id)).status, 'cancelled');
  }
  assert.deepEqual(await queryRunStatuses(server, name), ['committed', 'cancelled', 'cancelled']);
});

test('requests with one Idempotency-Key run once and get one response, also concurrently and after a restart', async () => {
  for (const [method, path, body] of [
    ['PUT', '/v1/graphs/once', large],
    ['POST', getPassesPath('once'), { passes: ['simplify'] }],
    ['POST', '/v1/graphs/once/revert', { version: 1, expect_version: 2 }],
    ['POST', getPassesPath('once'), { passes: [{ name: 'inline', params: { nodes: 'absent' } }] }],
  ]) {
    const sendRequest = () =>
      server.sendRequest(method, path, body, { 'Idempotency-Key': `${path} ${JSON.stringify(body.passes)}` });
    const responses = await Promise.all([sendRequest(), sendRequest(), sendRequest()]);
    await server.stopProcess('SIGKILL');
    await server.startProcess();
    responses.push(await sendRequest());
    assert.equal(new Set(responses.map(({ status, bytes }) => `${status} ${bytes}`)).size, 1);
    assert.equal(responses.filter(({ headers }) => headers['idempotent-replayed']).length, 3);
  }
  assert.deepEqual(await queryRunStatuses(server, 'once'), ['committed', 'committed', 'committed', 'failed']);
});

test('a key belongs to one request of one actor, and a rejected request does not consume the key', async () => {
  const key = { 'Idempotency-Key': 'k' };
  const altered = Buffer.from(large);
  altered[altered.length >> 1] ^= 1;
  await server.assertError(400, /./, 'PUT', '/v1/graphs/keyed', large.subarray(0, -9), key);
  await server.requestBytes('PUT', '/v1/graphs/keyed', large, key);
  await server.assertError(422, /different request/, 'PUT', '/v1/graphs/keyed', altered, key);
  await server.assertError(422, /different request/, 'PUT', '/v1/graphs/other', large, key);
  await server.requestBytes('PUT', '/v1/graphs/other', small, { ...key, 'Passbook-Actor': 'second' });
  await server.assertError(400, /255 bytes/, 'PUT', '/v1/graphs/other', small, { 'Idempotency-Key': 'k'.repeat(256) });
});

test('a retry after a crash returns the result of a committed run, and repeats an uncommitted run', async () => {
  const name = await server.submitGraph(large);
  const sendRequest = (body, key, overrides) =>
    server.requestJson('POST', getPassesPath(name), body, { 'Idempotency-Key': key, ...overrides });
  const first = await sendRequest({ passes: ['cse'] }, 'short');
  const { run: id } = await sendRequest(longRunRequest, 'long', inBackground);
  assert.equal((await sendRequest(longRunRequest, 'long', inBackground)).run, id);
  await server.stopProcess('SIGKILL');
  execFileSync('sqlite3', [server.db, 'UPDATE retry_rows SET status = NULL, answer = NULL, body = NULL']);
  await server.startProcess();
  assert.deepEqual(await sendRequest({ passes: ['cse'] }, 'short'), first);
  assert.match((await server.requestJson('GET', `/v1/runs/${id}`)).error, /server stopped/);
  const { run: second } = await sendRequest(longRunRequest, 'long', inBackground);
  assert.ok(second > id);
  await server.requestBytes('POST', `/v1/runs/${second}/cancel`);
  await waitForRunEnd(server, second);
});

test('starting a second server on the file does not affect the runs and keys of the first', async () => {
  const name = await server.submitGraph(large);
  const sendRequest = () =>
    server.requestJson('POST', getPassesPath(name), longRunRequest, { 'Idempotency-Key': 'live', ...inBackground });
  const { run: id } = await sendRequest();
  await waitForRun(server, id, (run) => run.progress?.pass);
  assert.match(server.runCli('serve', '--listen', new URL(server.url).host).stderr, /in use/);
  const { status } = await server.requestJson('GET', `/v1/runs/${id}`);
  assert.deepEqual([status, (await sendRequest()).run], ['running', id]);
  await server.requestBytes('POST', `/v1/runs/${id}/cancel`);
  assert.equal((await waitForRunEnd(server, id)).status, 'cancelled');
});

test('jobs above the limit get 503, while reads and lightweight routes are served', async (t) => {
  const narrow = await startTestServer(t, { options: ['--max-jobs', '1'] });
  const name = await narrow.submitGraph(small);
  const finishUpload = await startPendingUpload(narrow, 'slow');
  await narrow.assertError(503, /limit of 1 jobs/, 'POST', getPassesPath(name), { passes: ['simplify'] });
  assert.equal((await narrow.sendRequest('PUT', '/v1/graphs/more', small)).headers['retry-after'], '1');
  assert.equal((await finishUpload()).status, 201);
  for (let i = 0; i < 20; i++) await narrow.runPasses(name, 'simplify');
});

test('SIGTERM lets running jobs finish, and rejects new jobs', async (t) => {
  const stopping = await startTestServer(t);
  const finishUpload = await startPendingUpload(stopping, 'slow');
  const stopped = stopping.stopProcess();
  await waitUntil(async () => (await stopping.sendRequest('GET', '/v1/health')).status === 503);
  assert.match(String((await stopping.sendRequest('PUT', '/v1/graphs/late', small)).bytes), /is stopping/);
  assert.equal((await finishUpload()).status, 201);
  await stopped;
  await stopping.startProcess();
  assert.deepEqual(await stopping.querySql('SELECT name FROM graphs'), [['slow']]);
});

test('a run that exceeds the --drain timeout is cancelled', async (t) => {
  const stopping = await startTestServer(t, { options: ['--drain', '0'] });
  const name = await stopping.submitGraph(large);
  await stopping.requestBytes('POST', getPassesPath(name), longRunRequest, inBackground);
  await stopping.stopProcess();
  await stopping.startProcess();
  assert.deepEqual(await queryRunStatuses(stopping, name), ['committed', 'cancelled']);
});

test('on a terminal the command line shows progress, and Ctrl-C cancels', async () => {
  const name = await server.submitGraph(large);
  for (const target of [`--db ${server.db}`, `--url ${server.url}`]) {
    const command = `exec ${binaryPath} run-pass ${name} -p ${longRunRequest.passes} ${target}`;
    const terminal = spawn('script', ['-qec', command, '/dev/null']);
    let terminalOutput = '';
    terminal.stdout.on('data', (text) => {
      terminalOutput += text;
    });
    await waitUntil(() => /pass \d+ of 1000: simplify/.test(terminalOutput));
    terminal.stdin.write('\x03');
    await once(terminal, 'close');
    if (target.startsWith('--url')) assert.match(terminalOutput, /was cancelled/);
  }
  assert.deepEqual(await queryRunStatuses(server, name), ['committed', 'cancelled']);
});
