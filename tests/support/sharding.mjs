// Shards a graph, merges its ranks, and compares the result with the original.
import assert from 'node:assert/strict';
import { assertSameBehaviour, assertSameOutputs, createFeed, openSession } from './runtime.mjs';

export const makeShardPass = (params) => ({ name: 'shard', params });

// The head's collectives, sorted and joined by spaces.
export async function listCollectives(server, name) {
  const rows = await server.querySql("SELECT op FROM nodes WHERE graph = ? AND domain = 'passbook' ORDER BY op", name);
  return rows.flat().join(' ');
}

// Checks `expectedCollectives`, if given, after running `intermediatePasses` on the sharded graph. Resolves to
// the graph's name and the report of `shard`; the sharded graph is the version before the head.
export async function assertShardedOutputs(
  server,
  source,
  params,
  { expectedCollectives, sizes = [{}], intermediatePasses = [], feeds } = {},
) {
  const name = await server.submitGraph(source);
  const [report] = (await server.runPasses(name, makeShardPass(params), ...intermediatePasses)).passes;
  try {
    if (expectedCollectives !== undefined) assert.equal(await listCollectives(server, name), expectedCollectives);
    await server.runPasses(name, 'merge-ranks');
    await assertSameBehaviour(server, name, feeds ?? sizes.map((choice) => createFeed(source, choice)));
  } catch (error) {
    throw new Error(`${JSON.stringify(params)}: ${error.message}\n${await server.exportGraph(name, 'text', 2)}`);
  }
  return { name, report };
}

// Like assertShardedOutputs, but skips each of `feeds` that the original rejects, or whose outputs `isDefined`
// rejects. Resolves to the number of compared feeds.
export async function assertShardedOutputsOnValidFeeds(
  server,
  { source, params, feeds, tolerance, isDefined = () => true },
) {
  const name = await server.submitGraph(source);
  const original = await openSession(await server.exportGraph(name));
  await server.runPasses(name, makeShardPass(params), 'merge-ranks');
  let [merged, shapes, validCount] = [undefined, 'loading', 0];
  try {
    merged = await openSession(await server.exportGraph(name));
    for (const feed of feeds) {
      const expected = await original.run(feed).catch(() => undefined);
      if (!expected || !isDefined(expected)) continue;
      shapes = JSON.stringify(Object.values(feed).map(({ dims }) => dims));
      assertSameOutputs(await merged.run(feed), expected, tolerance);
      validCount++;
    }
  } catch (error) {
    const text = await server.exportGraph(name, 'text', 1);
    throw new Error(`${JSON.stringify(params)}, ${shapes}: ${error.message}\n${text}`);
  } finally {
    await Promise.all([original.release(), merged?.release()]);
  }
  return validCount;
}
