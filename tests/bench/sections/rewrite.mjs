// Times one rule on a deep Llama, against onnxscript's rewriter. PASSBOOK_LLAMA names an exported model to use
// instead.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { makeNode } from '../../support/graphs.mjs';
import { measureMilliseconds, runWithServer, saveModel, scratchDirectory, uploadModel } from '../harness.mjs';
import { Exporter } from '../models.mjs';

function makeLlamaModel(layers, width) {
  const e = new Exporter();
  const addProjection = (x) => e.addOp('MatMul', [x, e.addWeights([width, width])]);
  const addRmsNorm = (x) => {
    const mean = e.addOp('ReduceMean', [e.addOp('Pow', [x, e.addFloatConstant(2)])], { axes: [-1], keepdims: 1 });
    const scale = e.addOp('Div', [
      e.addFloatConstant(1),
      e.addOp('Sqrt', [e.addOp('Add', [mean, e.addFloatConstant(1e-6)])]),
    ]);
    return e.addOp('Mul', [e.addWeights([width]), e.addOp('Mul', [x, scale])]);
  };
  let x = 'x';
  for (let layer = 0; layer < layers; layer++) {
    x = e.addOp('Add', [x, e.addAttention(addRmsNorm(x), width)]);
    const input = addRmsNorm(x);
    const gate = addProjection(input);
    x = e.addOp('Add', [
      x,
      addProjection(e.addOp('Mul', [e.addOp('Mul', [gate, e.addOp('Sigmoid', [gate])]), addProjection(input)])),
    ]);
  }
  return e.buildModel(addRmsNorm(x), ['batch', 'sequence', width]);
}

const rule = {
  name: 'rms',
  match: [
    makeNode('square', 'Pow', ['x', 'two']),
    makeNode('mean', 'ReduceMean', ['square'], { axes: [-1], keepdims: 1 }),
    makeNode('sum', 'Add', ['mean', 'epsilon']),
    makeNode('root', 'Sqrt', ['sum']),
    makeNode('scale', 'Div', ['one', 'root']),
    makeNode('y', 'Mul', ['x', 'scale']),
  ],
  where: { two: { value: 2 }, one: { value: 1 }, epsilon: { value: '$epsilon' } },
  replace: makeNode('y', 'RmsNorm', ['x'], { epsilon: '$epsilon' }, { domain: 'acme' }),
};

// The same rule for onnxscript. Prints the match count, and the times of the rules alone, of the public call, and from
// file to file.
const peer = `
import json, sys, time, onnx
from onnxscript import ir, rewriter
from onnxscript.rewriter import pattern

def number(value):
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None or tensor.size != 1 else tensor.numpy().item()

def match(op, x, two, epsilon, one):
    mean = op.ReduceMean(op.Pow(x, two), axes=[-1], keepdims=1)
    return op.Mul(x, op.Div(one, op.Sqrt(op.Add(mean, epsilon))))

def where(context, two, epsilon, one, **others):
    return number(two) == 2 and number(one) == 1 and number(epsilon) is not None

def replace(op, x, epsilon, **others):
    return op.RmsNorm(x, epsilon=number(epsilon), _domain="acme")

rules = pattern.RewriteRuleSet([pattern.RewriteRule(match, replace, where)], commute=True)

def timed(work):
    start = time.perf_counter()
    return work(), 1000 * (time.perf_counter() - start)

proto, loading = timed(lambda: onnx.load(sys.argv[1]))
result, call = timed(lambda: rewriter.rewrite(proto, pattern_rewrite_rules=rules))
_, saving = timed(lambda: onnx.save(result, sys.argv[2]))
model = ir.serde.deserialize_model(proto)
matches, applying = timed(lambda: rules.apply_to_model(model))
print(json.dumps([matches, applying, call, loading + call + saving]))
`;

// Returns the same measurements for Passbook. The request also counts FLOPs before and after, and commits.
function measurePassbook(path) {
  return runWithServer(async (server) => {
    let [report, request] = [];
    const totalTime = await measureMilliseconds(async () => {
      await uploadModel(server, path);
      request = await measureMilliseconds(async () => {
        [report] = (await server.runPasses('g', { name: 'rewrite', params: { rules: [rule] } })).passes;
      });
      writeFileSync(join(scratchDirectory, 'ours.onnx'), await server.exportGraph('g'));
    });
    return [report.stats.rules.rms, report.duration_ms, request, totalTime];
  });
}

async function measureMinimums(measureRun) {
  const runs = [await measureRun(), await measureRun(), await measureRun()];
  return runs[0].map((_, i) => Math.min(...runs.map((run) => run[i])));
}

export default async function measureRewrite() {
  const path = process.env.PASSBOOK_LLAMA ?? saveModel('llama', makeLlamaModel(150, 32));
  const python = process.env.PASSBOOK_PEERS_PYTHON;
  const [matches, pass, request, totalTime] = await measureMinimums(() => measurePassbook(path));
  const runPeerScript = () => String(execFileSync(python, ['-c', peer, path, join(scratchDirectory, 'peer.onnx')]));
  const peerTimes = python && (await measureMinimums(() => JSON.parse(runPeerScript().trim().split('\n').at(-1))));
  if (peerTimes) assert.equal(peerTimes[0], matches);
  return [
    ['the pass / apply_to_model', pass, peerTimes?.[1]],
    ['the request / rewrite(ModelProto)', request, peerTimes?.[2]],
    ['file to file', totalTime, peerTimes?.[3]],
  ].map(([measurement, time, peerTime]) => ({
    what: measurement,
    matches,
    'ours ms': time,
    ...(peerTime && { 'onnxscript ms': peerTime, 'speed-up': peerTime / time }),
  }));
}
