// The default name of a submitted file's graph.
import assert from 'node:assert/strict';
import { mkdirSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { test } from 'node:test';
import { gzipSync } from 'node:zlib';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const makeJson = (size) => JSON.stringify(makeGraph([makeTensor('x', [size])], [makeNode('y', 'Relu', ['x'])], ['y']));

function submitFile(path, contents, ...options) {
  mkdirSync(join(server.directory, dirname(path)), { recursive: true });
  writeFileSync(join(server.directory, path), contents);
  const { status, stdout, stderr } = server.runCli('submit', path, '--json', ...options);
  assert.equal(status, 0, stderr);
  return { ...JSON.parse(stdout), stderr };
}

for (const mode of ['db', 'url']) {
  test(`only a different file under the same default name is reported, with --${mode}`, () => {
    const submitSizedGraph = (directory, size, ...options) =>
      submitFile(`${directory}/${mode}.json`, makeJson(size), `--${mode}`, server[mode], ...options).stderr;
    assert.equal(submitSizedGraph('a', 1), '');
    assert.equal(submitSizedGraph('./a', 2), '');
    assert.equal(submitSizedGraph('b', 2), '');
    assert.match(
      submitSizedGraph('b', 3),
      /came from another file, and b\/\w+\.json now continues its history; give --name/,
    );
    assert.equal(submitSizedGraph('b', 4), '');
    assert.equal(submitSizedGraph('a', 5, '--name', mode), '');
  });
}

test('a gzipped file has the name of the uncompressed one', () => {
  for (const [path, expected] of [
    ['net.json.gz', 'net'],
    ['net-1.5.JSON.GZ', 'net-1.5'],
    ['plain.gz', 'plain'],
  ])
    assert.equal(submitFile(path, gzipSync(makeJson(1))).graph, expected);
});
