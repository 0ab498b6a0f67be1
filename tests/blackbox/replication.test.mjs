// Replication with Litestream, to a directory.
import assert from 'node:assert/strict';
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { setTimeout } from 'node:timers/promises';
import { makeTransformer } from '../bench/models.mjs';
import { makeWeightsModel } from '../support/database.mjs';
import { Server, startTestServer, waitUntil } from '../support/server.mjs';
import { litestreamPath, litestreamSkipReason } from '../support/tools.mjs';

// Returns a function that stops Litestream.
function startLitestream(t, ...args) {
  const child = spawn(litestreamPath, args, { stdio: 'ignore' });
  const exited = once(child, 'exit');
  const stopReplication = () => {
    child.kill();
    return exited;
  };
  t.after(stopReplication);
  return stopReplication;
}

async function startReplicatedServer(t) {
  const server = await new Server().startProcess();
  const replica = `file://${join(server.directory, 'replica')}`;
  const stopLitestream = startLitestream(t, 'replicate', server.db, replica);
  t.after(() => server.stopAndDeleteFiles());
  // A restore fails until the snapshot has its final name.
  const snapshots = join(server.directory, 'replica/ltx/9');
  await waitUntil(() => existsSync(snapshots) && readdirSync(snapshots).some((name) => name.endsWith('.ltx')));
  return { server, replica, stopLitestream };
}

const queryHistory = (server) => server.querySql('SELECT graph, version, hash FROM history ORDER BY 1, 2');

test('a server delegates checkpoints to Litestream once the Litestream directory exists', async (t) => {
  const server = await startTestServer(t);
  mkdirSync(join(server.directory, '.passbook.db-litestream'));
  const before = readFileSync(server.db);
  await server.submitGraph(makeWeightsModel(2));
  await server.requestJson('POST', '/v1/gc');
  await setTimeout(1500);
  await server.stopProcess();
  assert.match(server.runCli('list').stdout, /g1/);
  assert.ok(readFileSync(server.db).equals(before));
  await server.startProcess();
});

test('both guards apply to a database that is opened through a symbolic link', async (t) => {
  const server = await startTestServer(t);
  await server.submitGraph(makeWeightsModel(1), 'g');
  await server.stopProcess();
  mkdirSync(join(server.directory, 'links'));
  symlinkSync('../passbook.db', join(server.directory, 'links/first.db'));
  symlinkSync('first.db', join(server.directory, 'links/second.db'));
  const runThroughLink = (...args) => server.runCli(...args, '--db', 'links/second.db');
  const contents = readFileSync(server.db);

  writeFileSync(`${server.db}-txid`, '');
  assert.match(runThroughLink('delete', 'g').stderr, /is a replica/);
  writeFileSync(join(server.directory, 'large.onnx'), makeWeightsModel(40));
  assert.match(runThroughLink('submit', 'large.onnx').stderr, /is a replica/);
  assert.match(runThroughLink('sql', 'SELECT name FROM graphs').stdout, /^g$/m);
  rmSync(`${server.db}-txid`);

  mkdirSync(join(server.directory, '.passbook.db-litestream'));
  assert.equal(runThroughLink('fork', 'g', 'h').status, 0);
  assert.ok(readFileSync(server.db).equals(contents));
  await server.startProcess();
});

test('a restore has the whole history, after large uploads, gc and a crash', {
  skip: litestreamSkipReason,
}, async (t) => {
  const { server, replica, stopLitestream } = await startReplicatedServer(t);
  await server.submitGraph(makeWeightsModel(40), 'dropped');
  await server.submitGraph(makeWeightsModel(3, 2), 'kept');
  await server.runPasses(await server.submitGraph(makeTransformer(300, 8)), 'simplify', 'partition');
  await server.requestJson('DELETE', '/v1/graphs/dropped');
  await server.requestJson('POST', '/v1/gc');
  assert.equal(server.runCli('revert', 'g1', '1').status, 0);
  const [history, kept] = [await queryHistory(server), await server.exportGraph('kept')];
  await server.stopProcess('SIGKILL');
  await stopLitestream();
  await server.startProcess();

  const restored = new Server();
  execFileSync(litestreamPath, ['restore', '-o', restored.db, replica]);
  await restored.startProcess();
  t.after(() => restored.stopAndDeleteFiles());
  assert.ok(statSync(restored.db).size < 10 << 20);
  assert.deepEqual(await queryHistory(restored), history);
  assert.ok((await restored.exportGraph('kept')).equals(kept));
  assert.deepEqual((await restored.requestJson('POST', '/v1/check', { replay: true })).problems, []);
  assert.equal((await restored.runPasses('g1', 'simplify')).version, 5);
});

test('a read-only replica follows the primary, and rejects writes', { skip: litestreamSkipReason }, async (t) => {
  const { server, replica } = await startReplicatedServer(t);
  const follower = new Server();
  startLitestream(t, 'restore', '-f', '-follow-interval', '50ms', '-o', follower.db, replica);
  await waitUntil(() => existsSync(`${follower.db}-txid`));
  await follower.startProcess({ options: ['--read-only'] });
  t.after(() => follower.stopAndDeleteFiles());
  // The first change leaves the file size, and therefore the header, unchanged.
  for (const modifyDatabase of [
    () => server.submitGraph(makeTransformer(10, 2), 'g'),
    () => server.submitGraph(makeWeightsModel(3), 'g'),
    () => server.requestJson('POST', '/v1/graphs/g/revert', { version: 1 }),
  ]) {
    await modifyDatabase();
    const history = String(await queryHistory(server));
    await waitUntil(async () => String(await queryHistory(follower)) === history);
    assert.ok((await follower.exportGraph('g')).equals(await server.exportGraph('g')));
  }
  // An export in progress completes, although its weights have been deleted by then.
  const heavy = await server.exportGraph(await server.submitGraph(makeWeightsModel(20, 2), 'heavy'));
  await waitUntil(async () => (await queryHistory(follower)).length === 4);
  const download = await follower.openRequest('GET', '/v1/graphs/heavy/export');
  await server.requestJson('DELETE', '/v1/graphs/heavy');
  await server.requestJson('POST', '/v1/gc');
  await setTimeout(2000);
  assert.equal((await queryHistory(follower)).length, 4);
  assert.ok(Buffer.concat(await download.toArray()).equals(heavy));
  await waitUntil(async () => (await queryHistory(follower)).length === 3);
  assert.equal((await follower.requestJson('POST', '/v1/check', {})).ok, true);
  await follower.assertError(403, /read-only/, 'DELETE', '/v1/graphs/g');
  assert.match(follower.runCli('delete', 'g').stderr, /is a replica/);
  assert.match(follower.runCli('history', 'g').stdout, /revert/);
});
