// With PASSBOOK_CORPUS set, the small requests of the tests are saved there as seeds for the fuzzers.
import { createHash } from 'node:crypto';
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

const directory = process.env.PASSBOOK_CORPUS;
const seen = new Map();

function saveSeed(target, line, body) {
  const seed = Buffer.concat([Buffer.from(`${line}\n`), body]);
  if (seed.length > 8192) return;
  mkdirSync(join(directory, target), { recursive: true });
  writeFileSync(join(directory, target, createHash('sha1').update(seed).digest('hex')), seed);
}

export function recordSeed(method, path, body) {
  if (!directory) return;
  const bytes = Buffer.from(body ?? '');
  const [graphPath, name, rest] = path.match(/^\/v1\/graphs\/([^/?]+)(\/passes)?/) ?? [];
  saveSeed('api', `${method} ${graphPath ? path.replace(name, 'g') : path}`, bytes);
  for (const [archive] of String(bytes).matchAll(/UEsD[\w+/=]+/g))
    saveSeed('passes', 'npz', Buffer.from(archive, 'base64'));
  if (graphPath && method === 'PUT') seen.set(name, { model: bytes, passes: [] });
  else if (rest && seen.has(name) && /^\{"passes":\[.*\]\}$/.test(bytes))
    seen.get(name).passes.push(String(bytes).slice(11, -2));
  else return;
  saveSeed('passes', `[${seen.get(name).passes}]`, seen.get(name).model);
}
