// The command line on a full disk. A file size limit of 0 fails the same writes, and needs no mount.
import assert from 'node:assert/strict';
import { execFile, spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { rmSync, statSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { promisify } from 'node:util';
import { makeWeightsModel } from '../support/database.mjs';
import { binaryPath, Server } from '../support/server.mjs';

// `signal` stops the server, `prepareDatabase` runs before the reads, and `freeSpace` before the later writer.
const setups = {
  'the -shm file cannot be allocated': { signal: 'SIGTERM' },
  'the data is in the log that a crash left': {
    signal: 'SIGKILL',
    prepareDatabase: (server) => assert.ok(statSync(server.db).size < 3 << 20),
  },
  'no file can be created': {
    signal: 'SIGTERM',
    prepareDatabase: (server) => symlinkSync('missing/log', `${server.db}-wal`),
    freeSpace: (server) => rmSync(`${server.db}-wal`),
  },
};

const makeLimitedCommand = (...args) => ['prlimit', ['--fsize=0', binaryPath, ...args]];

for (const [description, { signal, prepareDatabase, freeSpace }] of Object.entries(setups)) {
  test(`reads work, and are isolated from a later writer, when ${description}`, async (t) => {
    const server = await new Server().startProcess();
    t.after(() => rmSync(server.directory, { recursive: true }));
    const expected = await server.exportGraph(await server.submitGraph(makeWeightsModel(3), 'g'));
    await server.submitGraph(makeWeightsModel(1, 3), 'other');
    await server.stopProcess(signal);
    prepareDatabase?.(server);
    const options = { cwd: server.directory, encoding: 'utf8' };

    const reads = [
      [['list'], /other/],
      [['blame', 'g', 'w'], /added by submit/],
      [['sql', 'SELECT count(*) FROM history'], /2/],
      [['check', '--replay'], /^ok: graphs 2/],
    ];
    await Promise.all(
      reads.map(async ([args, output]) =>
        assert.match((await promisify(execFile)(...makeLimitedCommand(...args), options)).stdout, output),
      ),
    );
    const write = spawnSync(...makeLimitedCommand('delete', 'g'), options);
    assert.deepEqual([write.status, /disk .* is full/.test(write.stderr)], [2, true], write.stderr);

    // The export blocks on its pipe, in the first of its three chunks.
    const reader = spawn(...makeLimitedCommand('export', 'g', '--format', 'onnx'), options);
    t.after(() => reader.kill());
    await once(reader.stdout, 'readable');
    freeSpace?.(server);
    writeFileSync(join(server.directory, 'new.onnx'), makeWeightsModel(4, 2));
    for (const args of [['delete', 'g'], ['gc'], ['submit', 'new.onnx'], ['gc']])
      assert.equal(server.runCli(...args).status, 0, args.join(' '));
    assert.ok(Buffer.concat(await reader.stdout.toArray()).equals(expected));
    assert.match(server.runCli('check').stdout, /^ok: graphs 2/);
  });
}
