import assert from 'node:assert/strict';
import { test } from 'node:test';
import { makeGraph, makeNode, makeTensor } from '../support/graphs.mjs';
import { startSharedServer } from '../support/server.mjs';

const server = startSharedServer();
const names = Array.from({ length: 300 }, (_, index) => `determinant${index}`);
const nodes = names.map((name) => makeNode(name, 'Det', ['x']));
const graph = makeGraph([makeTensor('x', [2, 2])], nodes, names);

for (const [pass, key, value] of [
  ['convert-opset', 'opset', 10],
  ['legalize', 'unsupported', 'Det'],
])
  test(`a failure of ${pass} lists every node: in the problem, in the run, and on the command line`, async () => {
    const name = await server.submitGraph(graph);
    const passes = [{ name: pass, params: { [key]: value } }];
    const { status, bytes } = await server.sendRequest('POST', `/v1/graphs/${name}/passes`, { passes });
    const problem = JSON.parse(bytes);
    assert.equal(status, 422);
    assert.deepEqual(
      problem.nodes.map((node) => `${node.op} ${node.name}`).sort(),
      names.map((label) => `Det ${label}`).sort(),
    );
    const [[id]] = await server.querySql('SELECT max(id) FROM runs');
    assert.deepEqual((await server.requestJson('GET', `/v1/runs/${id}`)).report, { nodes: problem.nodes });
    const result = server.runCli(
      'run-pass',
      name,
      '-p',
      pass,
      '--param',
      `${key}=${value}`,
      '--dry-run',
      '--url',
      server.url,
    );
    assert.equal(result.status, 2);
    assert.deepEqual(result.stderr.match(/determinant\d+/g).sort(), names.toSorted());
    assert.equal((await server.requestJson('POST', '/v1/check', {})).ok, true);
  });
