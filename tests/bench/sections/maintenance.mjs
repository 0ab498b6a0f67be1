// Times check, backup and gc as the weights grow, against a file copy that is flushed to disk.
import { execFileSync } from 'node:child_process';
import { statSync } from 'node:fs';
import { makeWeightsModel } from '../../support/database.mjs';
import { makeGraph, makeTensor } from '../../support/graphs.mjs';
import { measureMilliseconds, runWithServer } from '../harness.mjs';

// Returns the maximum latency of a small commit while the task runs.
async function measureMaxCommitLatency(server, task) {
  let [isDone, slowest] = [false, 0];
  const finished = task.finally(() => {
    isDone = true;
  });
  while (!isDone)
    slowest = Math.max(
      slowest,
      await measureMilliseconds(() => server.submitGraph(makeGraph([makeTensor('x', [1])], [], ['x']))),
    );
  await finished;
  return slowest;
}

async function measureMaintenance(server, megabytes) {
  // The retained graph is stored after the deleted one, so gc has to move all of its pages.
  for (const [seed, name] of ['goes', 'stays'].entries())
    await server.submitGraph(makeWeightsModel(megabytes / 2, seed), name);
  await server.requestJson('POST', '/v1/gc');
  const copyDatabase = () =>
    execFileSync('dd', [`if=${server.db}`, `of=${server.db}.copy`, 'bs=1M', 'conv=fsync', 'status=none']);
  const row = {
    'MB of weights': megabytes,
    'copy ms': await measureMilliseconds(copyDatabase),
    'backup ms': await measureMilliseconds(() => server.runCli('backup', 'backup.db')),
    'check ms': await measureMilliseconds(() => server.requestJson('POST', '/v1/check', {})),
  };
  await server.requestJson('DELETE', '/v1/graphs/goes');
  const gc = measureMilliseconds(() => server.requestJson('POST', '/v1/gc'));
  const slowest = await measureMaxCommitLatency(server, gc);
  return {
    ...row,
    'gc of half ms': await gc,
    'slowest commit meanwhile ms': slowest,
    'MB after': statSync(server.db).size >> 20,
  };
}

export default async () => {
  const rows = [];
  for (const megabytes of [100, 1000])
    rows.push(await runWithServer((server) => measureMaintenance(server, megabytes)));
  return rows;
};
