// Reads an export in the format "ranks", and runs pipeline stages without MPI.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { mkdtempSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { decodeModel, encodeModel } from './onnx.mjs';
import { assertSameOutputs, runModel } from './runtime.mjs';

// Resolves to the manifest, in which each rank also has its `path` and its decoded `model`.
export async function readRanks(server, name) {
  const directory = mkdtempSync(join(server.directory, 'ranks-'));
  execFileSync('tar', ['x', '-C', directory], { input: await server.exportGraph(name, 'ranks') });
  const manifest = JSON.parse(readFileSync(join(directory, 'manifest.json')));
  for (const rank of manifest.ranks) {
    rank.path = join(directory, rank.file);
    rank.model = decodeModel(readFileSync(rank.path));
  }
  return manifest;
}

export const listCommunications = ({ model }) => model.graph.node.filter(({ domain }) => domain === 'passbook');

export function getAttribute(node, attributeName) {
  const { i, s } = node.attribute.find(({ name }) => name === attributeName);
  return s?.length ? String(Buffer.from(s)) : Number(i);
}

function renameTensors(graph, rename) {
  for (const item of [...graph.input, ...graph.output, ...graph.valueInfo, ...graph.initializer])
    item.name = rename(item.name);
  for (const node of graph.node) {
    Object.assign(node, { name: '', input: node.input.map(rename), output: node.output.map(rename) });
    for (const { g } of node.attribute) if (g) renameTensors(g, rename);
  }
}

// A blocking Send and its Recv finish together, so both tokens wait for both sides. Ranks that would deadlock
// therefore give a cycle, which ONNX Runtime rejects.
function connectTransfer(nodes) {
  const [send, receive] = ['Send', 'Recv'].map((op) => nodes.find(({ opType }) => opType === op));
  assert.equal(nodes.length, 2);
  assert.equal(getAttribute(send, 'peer'), getAttribute(receive, 'rank'));
  assert.equal(getAttribute(receive, 'peer'), getAttribute(send, 'rank'));
  const [token] = send.output;
  return [
    { opType: 'Identity', input: [send.input[0]], output: [receive.output[0]] },
    { opType: 'Sub', input: [send.input[1], receive.input[1]], output: [`${token}/difference`] },
    {
      opType: 'ReduceSum',
      input: [`${token}/difference`],
      output: [token],
      attribute: [{ name: 'keepdims', type: 'INT', i: 0 }],
    },
    { opType: 'Identity', input: [token], output: [receive.output[1]] },
  ];
}

// Returns one standard model with all the stages, in which rank R's tensor T is named "R:T".
function linkStages(ranks) {
  const models = ranks.map(({ model }) => structuredClone(model));
  for (const [index, { graph }] of models.entries()) renameTensors(graph, (name) => name && `${index}:${name}`);
  const collect = (field) => models.flatMap(({ graph }) => graph[field]);
  const transfers = Map.groupBy(
    models.flatMap((model) => listCommunications({ model })),
    (node) => getAttribute(node, 'ordinal'),
  );
  const graph = {
    name: 'linked',
    node: [
      ...collect('node').filter(({ domain }) => domain !== 'passbook'),
      ...[...transfers.values()].flatMap(connectTransfer),
    ],
    ...Object.fromEntries(['input', 'output', 'initializer', 'valueInfo'].map((field) => [field, collect(field)])),
  };
  return encodeModel({ ...models[0], graph });
}

// Checks that the stages compute what version 1 does, and resolves to the manifest's ranks.
export async function assertStageOutputs(server, name, feed) {
  const { ranks } = await readRanks(server, name);
  const rankFeeds = ranks.flatMap(({ inputs }, index) => inputs.map((input) => [`${index}:${input}`, feed[input]]));
  const [results] = await runModel(linkStages(ranks), Object.fromEntries(rankFeeds));
  const [expected] = await runModel(await server.exportGraph(name, 'onnx', 1), feed);
  const findResult = (output) => results[`${ranks.findIndex(({ outputs }) => outputs.includes(output))}:${output}`];
  assertSameOutputs(Object.fromEntries(Object.keys(expected).map((output) => [output, findResult(output)])), expected);
  return ranks;
}
