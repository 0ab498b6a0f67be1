// Creates plans, and verifies them by running them.
import assert from 'node:assert/strict';
import { spawnSync } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { makeGraph, makeNode, makeTensor, makeWeights } from './graphs.mjs';
import { readNpz, writeNpz } from './mpi.mjs';
import { assertSameOutputs, createFeed, ort, runModel } from './runtime.mjs';
import { binaryPath } from './server.mjs';

// The text of each plan of createPlan(), since parsing it rounds large integers.
const planTexts = new WeakMap();

// Returns the nodes that Main launches on rank 0, in the host's order.
function listLaunches({ traceEvents }) {
  const slices = traceEvents.filter(({ ph, pid }) => ph === 'X' && pid === 0);
  const initEnd = slices.find(({ cat, name }) => cat === 'stage' && name === 'Init').args.sequence;
  return slices
    .filter(({ cat, args }) => cat === 'Launch' && args.sequence > initEnd)
    .sort((a, b) => a.args.sequence - b.args.sequence)
    .map(({ name }) => name);
}

// Loads the plan once for each of `seeds`, and runs it on each feed; the seed null runs the streams as threads. It
// starts the worker of `execute` directly, so that all runs share one process. Returns a result for each seed.
function runPlan(directory, plan, feeds, outputNames, seeds) {
  const getPath = (name) => join(directory, name);
  const sessions = seeds.map((seed) => ({
    seed,
    trace: `trace-${seed}.json`,
    runs: feeds.map((_, i) => ({ inputs: `inputs-${i}.npz`, outputs: `outputs-${seed}-${i}.npz`, count: 1 })),
  }));
  const task = { model: 'plan.json', is_plan: true, outputs: outputNames, sessions };
  writeFileSync(getPath('plan.json'), Buffer.isBuffer(plan) ? plan : (planTexts.get(plan) ?? JSON.stringify(plan)));
  writeFileSync(getPath('task0.json'), JSON.stringify(task));
  for (const [i, feed] of feeds.entries()) writeNpz(getPath(`inputs-${i}.npz`), feed);
  const { status, signal, stderr } = spawnSync(binaryPath, ['execute-worker', directory], { encoding: 'utf8' });
  // A crash is not an AssertionError, which tests expect of a defective plan.
  if (status !== 0 && !/^passbook: .*\n$/.test(stderr))
    throw new Error(`the executor ended with ${signal ?? status}: ${stderr}`);
  assert.equal(stderr, '');
  return sessions.map(({ seed, trace, runs }) => ({
    seed,
    outputs: runs.map(({ outputs }) => readNpz(getPath(outputs))),
    launched: listLaunches(JSON.parse(readFileSync(getPath(trace)))),
  }));
}

export class Planner {
  constructor(server) {
    this.server = server;
  }

  // `streams: 0` omits assign-streams. Resolves to the graph's name, its plan, and each pass's report.
  async createPlan(source, { streams = 3, ordered = false, first = [], alignment = 16 } = {}) {
    const name = await this.server.submitGraph(source);
    const { passes } = await this.server.runPasses(
      name,
      ...first,
      ...(streams ? [{ name: 'assign-streams', params: { streams } }] : []),
      { name: 'lower', params: { alignment } },
      { name: 'schedule', params: { ordered } },
      'check-plan',
    );
    const reports = Object.fromEntries(passes.map((pass) => [pass.name, pass]));
    const text = await this.server.exportGraph(name, 'plan');
    const plan = JSON.parse(text);
    planTexts.set(plan, text);
    return { name, plan, reports };
  }

  // Runs the plan in `orders` random orders, and on threads. Each run must give ONNX Runtime's outputs for `model`,
  // which defaults to `source`.
  async assertPlanOutputs(source, { model, feeds = [createFeed(source)], orders = 8, ...options } = {}) {
    const planned = await this.createPlan(source, options);
    const onnx = await this.server.exportGraph(model ? await this.server.submitGraph(model) : planned.name, 'onnx', 1);
    const expected = await runModel(onnx, ...feeds);
    return { ...planned, expected, launches: await this.runPlanOrders(planned.plan, feeds, expected, orders) };
  }

  // `plan` is an export or its parsed form. Resolves to the order of the launches for each seed.
  async runPlanOrders(plan, feeds, expected, orders) {
    const directory = mkdtempSync(join(this.server.directory, 'plan-'));
    // A plan that a test has parsed itself may be defective, and a race on threads is undefined behaviour.
    const isChecked = Buffer.isBuffer(plan) || planTexts.has(plan);
    const seeds = [...Array.from({ length: orders }, (_, i) => i + 1), ...(isChecked ? [null] : [])];
    try {
      const results = runPlan(directory, plan, feeds, Object.keys(expected[0]), seeds);
      for (const { outputs } of results)
        for (const [i, actual] of outputs.entries()) assertSameOutputs(actual, expected[i]);
      return results.filter(({ seed }) => seed !== null).map(({ launched }) => launched);
    } finally {
      rmSync(directory, { recursive: true });
    }
  }
}

export const findKernels = (plan, kernel, stage = 'main') =>
  plan.kernels.filter((entry) => entry.kernel === kernel && entry.stage === stage);

// Returns the only kernel of type `kernel` of the compute node `node`.
export function findKernel(plan, node, kernel = 'Launch') {
  const matches = plan.kernels.filter((entry) => entry.kernel === kernel && entry.node === node);
  if (matches.length !== 1) throw new Error(`node ${node} has ${matches.length} ${kernel} kernels, expected 1`);
  return matches[0];
}

// Returns whether a path of signals leads from the kernel `from` to the kernel `to`.
export function isReachable(plan, from, to) {
  const watchers = new Map(plan.kernels.map((kernel) => [kernel.id, kernel.watchers]));
  const reached = new Set(from.watchers);
  for (const id of reached) for (const next of watchers.get(id)) reached.add(next);
  return reached.has(to.id);
}

export const makeEditPass = (...steps) => ({ name: 'edit', params: { steps } });
export const makeDropEdgeStep = (before, after) => ({ do: 'drop_control', select: after.id, after: before.id });
export const makeInt64Tensor = (value) => new ort.Tensor('int64', [BigInt(value)], []);

// Two paths of unequal cost from one tensor, and their sum.
export function makeDiamondGraph(shape = [8, 64]) {
  const nodes = [
    makeWeights('w', [64, 64]),
    makeNode('top', 'Relu', ['x']),
    makeNode('short', 'Neg', ['top']),
    makeNode('long1', 'MatMul', ['top', 'w']),
    makeNode('long2', 'Tanh', ['long1']),
    makeNode('long3', 'Sigmoid', ['long2']),
    makeNode('sum', 'Add', ['short', 'long3']),
    makeNode('y', 'Abs', ['sum']),
  ];
  return makeGraph([makeTensor('x', shape)], nodes, ['y']);
}

// Checks that `passes` fail with status 422 and `detail`, and store nothing.
export const assertPassError = (server, name, detail, ...passes) =>
  server.assertError(422, detail, 'POST', `/v1/graphs/${name}/passes`, { passes });
