import assert from 'node:assert/strict';
import { execFile, execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import net from 'node:net';
import { join } from 'node:path';
import { test } from 'node:test';
import { makeTransformer } from '../bench/models.mjs';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { makeOnnxModel, makeValueInfo } from '../support/onnx.mjs';
import { binaryPath, startTestServer, waitUntil } from '../support/server.mjs';

const queryRowCounts = (server) =>
  server.querySql('SELECT (SELECT count(*) FROM history), (SELECT count(*) FROM chunk_rows)');
const isIdle = async (server) =>
  String(await server.requestBytes('GET', '/metrics')).includes('passbook_writing_jobs 0');

// All chunks differ.
function makeLargeModel(megabytes) {
  const rawData = Buffer.alloc(megabytes << 20, 'weights');
  for (let chunk = 0; chunk < megabytes; chunk++) rawData[chunk << 20] = chunk;
  return makeOnnxModel({
    initializer: [{ name: 'w', dataType: 2, dims: [rawData.length], rawData }],
    output: [makeValueInfo('w', 2, [rawData.length])],
  });
}

function assertDatabaseValid(server) {
  const { status, stdout, stderr } = server.runCli('check');
  assert.equal(status, 0, stdout + stderr);
}

test('a full disk fails the request, changes nothing, and does not block reads', async (t) => {
  const server = await startTestServer(t);
  const name = await server.submitGraph(makeTransformer(2000, 8));
  const [exported, before] = [await server.exportGraph(name), await queryRowCounts(server)];
  const limitFileSize = (bytes) => execFileSync('prlimit', [`--pid=${server.process.pid}`, `--fsize=${bytes}:`]);
  for (const sizeLimit of [0, 100000]) {
    limitFileSize(sizeLimit);
    for (const request of [
      ['PUT', '/v1/graphs/large', makeLargeModel(40)],
      ['PUT', '/v1/graphs/small', makeTransformer(2000, 16)],
      ['POST', `/v1/graphs/${name}/passes`, { passes: ['simplify'] }],
    ]) {
      const { status, bytes } = await server.sendRequest(...request);
      assert.deepEqual([status, /disk/.test(bytes)], [500, true], String(bytes));
    }
    assert.deepEqual(await server.exportGraph(name), exported);
  }
  limitFileSize('unlimited');
  assert.deepEqual(await queryRowCounts(server), before);
  assert.equal((await server.runPasses(name, 'simplify')).version, 2);
  assertDatabaseValid(server);
});

test('an upload that is aborted at any point stores nothing', async (t) => {
  const server = await startTestServer(t);
  await server.submitGraph(makeTransformer(1, 8), 'g');
  const [before, file] = [await queryRowCounts(server), makeLargeModel(40)];
  // Truncated here, an ONNX file is still a complete message: only the declared length reveals the truncation.
  const lastField = file.lastIndexOf(0x42);
  for (const sent of [0, 1000, 30 << 20, lastField, file.length - 1]) {
    for (const framing of [
      `Content-Length: ${file.length}\r\n\r\n`,
      `Transfer-Encoding: chunked\r\n\r\n${file.length.toString(16)}\r\n`,
    ]) {
      const socket = net.connect(new URL(server.url).port, '127.0.0.1').on('error', () => {});
      socket.write(`PUT /v1/graphs/g HTTP/1.1\r\nHost: localhost\r\n${framing}`);
      await once(socket.end(file.subarray(0, sent)).resume(), 'close');
      await waitUntil(() => isIdle(server));
      assert.deepEqual(await queryRowCounts(server), before);
    }
  }
  assertDatabaseValid(server);
});

test('16 clients and the command line race on one graph, and every acknowledged version is stored', async (t) => {
  const server = await startTestServer(t);
  const makeVariant = (alpha) =>
    makeGraph(
      [makeTensor('x', [4])],
      [makeNode('same', 'Identity', ['x']), makeNode('y', 'Elu', ['same'], { alpha })],
      ['y'],
    );
  await server.submitGraph(makeVariant(0.5), 'g');
  const acknowledged = [1];
  const recordVersion = (response) => {
    if (response.changed || response.passes?.[0].changed) acknowledged.push(response.version);
  };
  const sendWriteRequest = async (...request) => {
    const { status, bytes } = await server.sendRequest(...request);
    assert.ok([200, 409].includes(status), String(bytes));
    recordVersion(JSON.parse(bytes));
  };
  const runHttpClient = async (number) => {
    for (let round = 0; round < 6; round++) {
      const key = { 'Idempotency-Key': `${number} ${round}`, Prefer: 'respond-async, wait=60' };
      await sendWriteRequest('PUT', '/v1/graphs/g', makeVariant(number + round / 8));
      await sendWriteRequest('POST', '/v1/graphs/g/passes', { passes: ['simplify'] }, number % 2 ? key : {});
      await sendWriteRequest('POST', '/v1/graphs/g/revert', { version: 1 });
      for (const path of ['/v1/graphs/g/export', '/v1/graphs/g/diff?from=1', '/v1/graphs/g/history', '/metrics'])
        await server.requestBytes('GET', path);
      assert.deepEqual(await server.querySql("SELECT count(*) FROM nodes WHERE op = 'Elu'"), [[1]]);
    }
  };
  const runCliClient = async () => {
    for (let round = 0; round < 12; round++) {
      writeFileSync(join(server.directory, 'g.json'), JSON.stringify(makeVariant(100 + round)));
      const [stdout, stderr] = await new Promise((resolve) =>
        execFile(binaryPath, ['submit', 'g.json', '--name', 'g', '--json'], { cwd: server.directory }, (_, ...output) =>
          resolve(output),
        ),
      );
      if (stderr) assert.match(stderr, /^passbook: another writer changed the graph[^\n]*\n$/);
      else recordVersion(JSON.parse(stdout));
    }
  };
  await Promise.all([runCliClient(), ...Array.from({ length: 16 }, (_, number) => runHttpClient(number + 1))]);
  const versions = (await server.querySql('SELECT version FROM history ORDER BY version')).flat();
  assert.deepEqual(
    acknowledged.sort((a, b) => a - b),
    versions,
  );
  assert.ok(versions.length > 50);
  assertDatabaseValid(server);
});
