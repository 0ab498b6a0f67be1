// Reads and modifies a database file directly, without Passbook.
import { execFileSync } from 'node:child_process';
import { createCipheriv, createHash } from 'node:crypto';
import { makeOnnxModel, makeValueInfo } from './onnx.mjs';

export const runSqlite = (file, ...commands) =>
  execFileSync('sqlite3', [file, ...commands], { encoding: 'utf8', stdio: 'pipe' }).trim();

const computeSha256 = (...parts) => createHash('sha256').update(Buffer.concat(parts)).digest();
const encodeInt64 = (value) => Buffer.from(BigInt64Array.of(BigInt(value)).buffer);

function encodeCell([column, value]) {
  if (value === null) return Buffer.of(5);
  if (column === 'duration_ms') return Buffer.concat([Buffer.of(2), Buffer.from(Float64Array.of(value).buffer)]);
  if (typeof value === 'number') return Buffer.concat([Buffer.of(1), encodeInt64(value)]);
  return Buffer.concat([
    Buffer.of(typeof value === 'string' ? 3 : 4),
    encodeInt64(Buffer.byteLength(value)),
    Buffer.from(value),
  ]);
}

// Recomputes the hash of `version` of the first graph from its rows, to simulate tampering.
export function recomputeVersionHash(file, version) {
  const selectRows = (sql) => JSON.parse(runSqlite(file, '.mode json', sql) || '[]');
  const encodeRows = (rows) => rows.flatMap(({ graph, born, died, ...row }) => Object.entries(row)).map(encodeCell);
  const added = [
    `SELECT node, change, rule FROM change_rows WHERE graph = 1 AND version = ${version}`,
    `SELECT node, from_node FROM origin_rows WHERE graph = 1 AND version = ${version}`,
    ...['scope', 'node', 'edge', 'tensor'].map(
      (kind) => `SELECT * FROM ${kind}_rows WHERE graph = 1 AND born = ${version}`,
    ),
  ].map((sql) => computeSha256(...encodeRows(selectRows(sql))));
  const ended = ['scope', 'node'].map((kind) =>
    computeSha256(
      ...selectRows(`SELECT id FROM ${kind}_rows WHERE graph = 1 AND died = ${version}`).map(({ id }) =>
        encodeInt64(id),
      ),
    ),
  );
  const record = selectRows(`SELECT p.hash AS parent, g.name, r.hash, v.version, v.pass, v.params, v.actor, v.message,
    v.created_at, v.run, v.nodes, v.duration_ms, v.next_node, v.next_scope FROM version_rows v, version_rows p, graph_rows g, run_rows r
    WHERE v.graph = 1 AND v.version = ${version} AND p.graph = 1 AND p.version = v.version - 1 AND g.id = 1 AND r.id = v.run`);
  const [{ revision }] = selectRows(`SELECT revision FROM version_rows WHERE graph = 1 AND version = ${version}`);
  let rows = computeSha256(...added, ...ended);
  if (revision > 1) rows = computeSha256(...encodeRows([{ rows, revision }])).toString('hex');
  const hash = computeSha256(...encodeRows(record), encodeCell(['rows', rows])).toString('hex');
  runSqlite(file, `UPDATE version_rows SET hash = '${hash}' WHERE graph = 1 AND version = ${version}`);
}

// Returns a model of one tensor whose chunks are all distinct, also from those of another `seed`.
export function makeWeightsModel(megabytes, seed = 1) {
  const size = megabytes << 20;
  const rawData = createCipheriv('aes-128-ctr', Buffer.alloc(16, seed), Buffer.alloc(16)).update(Buffer.alloc(size));
  return makeOnnxModel({
    initializer: [{ name: 'w', dataType: 2, dims: [size], rawData }],
    output: [makeValueInfo('w', 2, [size])],
  });
}
