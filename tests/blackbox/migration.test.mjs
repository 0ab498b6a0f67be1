// Upgrading a database of format 3, and the revisions of passes.
import assert from 'node:assert/strict';
import { copyFileSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { after, before, test } from 'node:test';
import { makeWeightsModel, recomputeVersionHash, runSqlite } from '../support/database.mjs';
import { makeGraph, makeIfNode, makeNode, makeTensor, makeWeights } from '../support/graphs.mjs';
import { repositoryRoot, Server } from '../support/server.mjs';

const source = new Server();
after(() => source.stopAndDeleteFiles());
const format3Path = join(source.directory, 'format3.db');

const buildBranch = (name, size) =>
  makeGraph([], [makeWeights(name, [size]), makeNode(`${name}_sum`, 'ReduceSum', [name])], [`${name}_sum`]);
const model = makeGraph(
  [makeTensor('x', [16]), makeTensor('c', [], 'bool')],
  [
    makeWeights('w', [16]),
    makeNode('negated', 'Neg', ['w']),
    makeNode('same', 'Identity', ['x']),
    makeNode('y', 'Add', ['same', 'negated']),
    makeIfNode('z', 'c', buildBranch('a', 9), buildBranch('b', 10)),
  ],
  ['y', 'z'],
);

// Creates the schema from the first three migrations, and copies the columns that it has from `currentPath`.
function writeFormat3(path, currentPath) {
  const migrations = readdirSync(join(repositoryRoot, 'migrations')).sort().slice(0, 3);
  runSqlite(
    path,
    'PRAGMA page_size = 32768; PRAGMA auto_vacuum = INCREMENTAL',
    ...migrations.map((name) => `.read '${join(repositoryRoot, 'migrations', name)}'`),
    `PRAGMA application_id = ${0x50415353}; PRAGMA user_version = 3; PRAGMA journal_mode = WAL`,
  );
  const inserts = runSqlite(
    path,
    `SELECT format('INSERT INTO %s SELECT %s FROM current.%s;', t.name, group_concat(c.name), t.name)
     FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table' AND t.name LIKE '%rows' GROUP BY t.name`,
  );
  runSqlite(path, `ATTACH '${currentPath}' AS current; ${inserts}`);
}

const describeVersions = async (server) => {
  const versions = await server.querySql('SELECT graph, version FROM history ORDER BY 1, 2');
  return Promise.all(versions.map(([name, version]) => server.exportGraph(name, 'onnx', version)));
};

// "g" has a submit, two passes and a revert. "orphan" is a fork of a graph that was deleted in format 3.
before(async () => {
  await source.startProcess();
  await source.submitGraph(model, 'g');
  await source.runPasses('g', 'eliminate-identity', 'simplify');
  await source.requestJson('POST', '/v1/graphs/g/revert', { version: 2 });
  await source.requestJson('POST', '/v1/graphs/g/fork', { name: 'fork', version: 3 });
  await source.submitGraph(makeWeightsModel(3), 'heavy');
  await source.requestJson('POST', '/v1/graphs/heavy/fork', { name: 'orphan' });
  await source.requestJson('DELETE', '/v1/graphs/heavy');
  await source.submitGraph(makeWeightsModel(2, 2), 'heavy');
  await source.submitGraph(makeWeightsModel(1, 3), 'unused');
  await source.requestJson('DELETE', '/v1/graphs/unused');

  const currentPath = join(source.directory, 'current.db');
  assert.equal(source.runCli('backup', currentPath).status, 0);
  const deletions = ['node', 'edge', 'tensor', 'scope', 'change', 'origin', 'version'].map(
    (kind) => `DELETE FROM ${kind}_rows WHERE graph NOT IN (SELECT id FROM graph_rows)`,
  );
  runSqlite(currentPath, ...deletions, 'UPDATE version_rows SET revision = min(revision, 1)');
  for (const version of [2, 3, 4]) recomputeVersionHash(currentPath, version);
  writeFormat3(format3Path, currentPath);
});

async function startUpgradedServer(t) {
  const server = new Server();
  copyFileSync(format3Path, server.db);
  await server.startProcess();
  t.after(() => server.stopAndDeleteFiles());
  return server;
}

test('the upgrade keeps the hashes, and gc then deletes only unused weights', async (t) => {
  const server = await startUpgradedServer(t);
  const hashes = 'SELECT graph, version, hash FROM history ORDER BY 1, 2';
  assert.equal(runSqlite(server.db, hashes), runSqlite(format3Path, hashes));
  const references = 'SELECT graph, hex(hash), bytes, version FROM weight_rows';
  assert.deepEqual(await server.querySql(references), await source.querySql(references));
  assert.equal((await server.requestJson('POST', '/v1/gc')).chunks, 1);
  assert.deepEqual(await describeVersions(server), await describeVersions(source));
  assert.deepEqual((await server.requestJson('POST', '/v1/check', {})).problems, []);
});

test('the upgrade records the parents of forks, but not a later graph of the same name', async (t) => {
  const server = await startUpgradedServer(t);
  await server.requestJson('DELETE', '/v1/graphs/g');
  const listAncestors = (name) =>
    server.querySql('SELECT DISTINCT in_graph FROM blame WHERE graph = ? ORDER BY 1', name);
  assert.deepEqual(await listAncestors('fork'), [['fork'], ['g']]);
  assert.deepEqual(await listAncestors('orphan'), [['orphan']]);
  assert.deepEqual((await server.requestJson('POST', '/v1/check', {})).problems, []);
});

test('versions of another revision are not replayed, and later ones are', async (t) => {
  const server = await startUpgradedServer(t);
  await server.runPasses('g', 'simplify');
  const revisions = (await server.querySql("SELECT revision FROM history WHERE graph = 'g' ORDER BY version")).flat();
  assert.deepEqual(revisions.slice(0, 4), [null, 1, 1, null]);
  assert.ok(revisions[4] > 1);
  // Revision 1 of simplify gave another result.
  runSqlite(server.db, "UPDATE node_rows SET op = 'Sub' WHERE graph = 1 AND name = 'y' AND born = 3");
  for (const version of [3, 4, 5]) recomputeVersionHash(server.db, version);
  const { ok, replayed, not_replayed } = await server.requestJson('POST', '/v1/check', { replay: true });
  assert.deepEqual({ ok, replayed, not_replayed }, { ok: true, replayed: 2, not_replayed: 2 });
  const { status, stdout } = server.runCli('check', 'g', '--replay');
  assert.equal(status, 0);
  assert.match(stdout, /replayed 2, not replayed 2/);
});

test('a process of format 3 cannot commit a version to an upgraded database', async (t) => {
  const server = await startUpgradedServer(t);
  const columns = runSqlite(format3Path, "SELECT group_concat(name) FROM pragma_table_info('version_rows')");
  const insert = `INSERT INTO version_rows (${columns}) SELECT ${columns.replace('version', '99')} FROM version_rows LIMIT 1`;
  assert.throws(() => runSqlite(server.db, insert), /NOT NULL constraint failed: version_rows.revision/);
});

test('a server stops writing once a newer release has migrated its database', async (t) => {
  const server = await startUpgradedServer(t);
  runSqlite(server.db, 'PRAGMA user_version = 99');
  await server.assertError(500, /newer Passbook/, 'DELETE', '/v1/graphs/g');
});

test('backup copies an older format and check verifies it, and neither changes the file', () => {
  const contents = readFileSync(format3Path);
  assert.equal(source.runCli('backup', 'copy.db', '--db', format3Path).status, 0);
  assert.equal(
    runSqlite(join(source.directory, 'copy.db'), '.sha3sum', 'PRAGMA user_version'),
    `${runSqlite(format3Path, '.sha3sum')}\n3`,
  );
  assert.match(source.runCli('check', '--db', format3Path).stdout, /^ok: graphs [1-9]/);
  assert.match(source.runCli('serve', '--read-only', '--db', format3Path).stderr, /older format 3/);
  assert.ok(readFileSync(format3Path).equals(contents));
});
