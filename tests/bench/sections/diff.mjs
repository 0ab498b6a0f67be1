// The time of a small diff and of a blame must not grow with the graph size. Matching a renamed copy is linear.
import { makeGraph, makeNode, makeTensor } from '../../support/graphs.mjs';
import { measureMilliseconds, measureMinimum, runWithServer } from '../harness.mjs';

function makeLadderGraph(size, prefix, alpha) {
  const getNodeName = (i) => (i < 0 ? 'x' : `${prefix}${i}`);
  const makeLadderNode = (_, i) =>
    i % 2
      ? makeNode(getNodeName(i), 'Add', [getNodeName(i - 1), getNodeName(i - 2)])
      : makeNode(getNodeName(i), 'Elu', [getNodeName(i - 1)], { alpha: i === size / 2 ? alpha : 1 });
  return makeGraph([makeTensor('x', [4])], Array.from({ length: size }, makeLadderNode), [
    makeTensor(getNodeName(size - 1), [4]),
  ]);
}

async function measureDiff(server, nodes) {
  const measureRequest = (runs, path) =>
    measureMinimum(runs, () => measureMilliseconds(() => server.requestBytes('GET', `/v1/graphs/g/${path}`)));
  await server.submitGraph(makeLadderGraph(nodes, 'n', 1), 'g');
  await server.submitGraph(makeLadderGraph(nodes, 'n', 2), 'g');
  await server.submitGraph(makeLadderGraph(nodes, 'renamed', 2), 'other');
  const [[id]] = await server.querySql("SELECT node FROM changes WHERE graph = 'g' AND version = 2");
  const row = { nodes, 'renamed copy ms': await measureRequest(2, 'diff?other=other') };
  // Later versions with many scopes must not slow down the diff either.
  await server.runPasses('g', { name: 'partition', params: { limits: { nodes: 10 } } });
  row['small diff ms'] = await measureRequest(50, 'diff?from=1&to=2');
  row['blame by id ms'] = await measureRequest(20, `nodes/${id}`);
  row['blame by name ms'] = await measureRequest(3, `blame?node=n${nodes / 2}`);
  return row;
}

export default async function measureDiffScaling() {
  const rows = [];
  for (const nodes of [2000, 20000, 200000]) rows.push(await runWithServer((server) => measureDiff(server, nodes)));
  return rows.map((row) => ({ ...row, 'small diff / first': row['small diff ms'] / rows[0]['small diff ms'] }));
}
