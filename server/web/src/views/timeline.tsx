// The timeline: a graph's versions, and the controls that add a version.
import { useContext, useState } from 'preact/hooks';
import { downloadFile, fetchJson, getGraphPath } from '../api';
import { formatBytes, formatCount, formatDuration, formatJson, formatTimestamp, truncateEnd } from '../format';
import { CanWriteContext, useAction, useLoad } from '../hooks';
import type { QueryResult, Version } from '../responses';
import { links } from '../route';
import { DataTable, ErrorMessage, Select, usePagination } from '../widgets';
import { Chart } from './chart';
import { PassForm } from './pass-form';
import { Submit } from './submit';

// WEIGHT_GROWTH_SQL gives each version's change in the bytes of constants and input defaults. It reads only the changed
// nodes.
const buildWeightBytesSql = (version: string) => `
  coalesce((SELECT t.bytes FROM nodes_at n JOIN tensors_at t ON (t.graph, t.version, t.node) = (n.graph, n.version, n.id)
            WHERE n.graph = c.graph AND n.version = ${version} AND n.id = c.node AND n.marks ->> 'copy_of' IS NULL
              AND (n.op = 'Const' OR n.op = 'Data' AND n.attrs -> 'default' IS NOT NULL)), 0)`;
const WEIGHT_GROWTH_SQL = `SELECT version, sum(${buildWeightBytesSql('c.version')} - ${buildWeightBytesSql('c.version - 1')})
                FROM changes c WHERE graph = ? GROUP BY version`;

async function fetchWeightBytes(graph: string, versions: Version[]): Promise<number[]> {
  const { rows } = await fetchJson<QueryResult>('sql', { body: { sql: WEIGHT_GROWTH_SQL, params: [graph] } });
  const growth = new Map(rows as [number, number][]);
  let total = 0;
  return versions.map(({ version }) => {
    total += growth.get(version) ?? 0;
    return total;
  });
}

interface OpenApi {
  paths: Record<string, { get: { parameters: { name?: string; schema: { enum: string[] } }[] } }>;
}

async function fetchExportFormats(): Promise<string[] | undefined> {
  const { paths } = await fetchJson<OpenApi>('openapi.json');
  return paths['/v1/graphs/{name}/export'].get.parameters.find(({ name }) => name === 'format')?.schema.enum;
}

interface RowProps {
  graph: string;
  entry: Version;
  weight?: number;
  onDownload(): void;
  onRevert?(): void;
}

function VersionRow({ graph, entry, weight, onDownload, onRevert }: RowProps) {
  const { version } = entry;
  return (
    <tr>
      <th scope="row">
        <a href={links.drawing(graph, { version })}>v{version}</a>
      </th>
      <td class="wraps">
        <strong>{entry.pass}</strong> <code class="muted">{truncateEnd(formatJson(entry.params), 300)}</code>
        {entry.message && <div>{entry.message}</div>}
      </td>
      <td>
        {entry.actor}
        <div class="muted">{formatTimestamp(entry.created_at)}</div>
      </td>
      <td class="number">{formatDuration(entry.duration_ms)}</td>
      <td class="number">{formatCount(entry.nodes)}</td>
      <td class="number">{weight !== undefined && formatBytes(weight)}</td>
      <td class="actions">
        {version > 1 && <a href={links.diff(graph, { from: version - 1, to: version })}>Diff</a>}
        {onRevert && (
          <button type="button" onClick={onRevert}>
            Revert
          </button>
        )}
        <button type="button" onClick={onDownload}>
          Download
        </button>
      </td>
    </tr>
  );
}

export function Timeline({ graph, versions, onWrite }: { graph: string; versions: Version[]; onWrite(): void }) {
  const canWrite = useContext(CanWriteContext);
  const head = versions.length;
  const weights = useLoad(() => fetchWeightBytes(graph, versions), [head]);
  const formats = useLoad(fetchExportFormats, []);
  const [format, setFormat] = useState('onnx');
  const [visible, moreButton] = usePagination(versions.toReversed(), 100);
  const action = useAction();
  const downloadVersion = (version: number) =>
    downloadFile(getGraphPath(graph, '/export'), { query: { version, format } });
  const revertToVersion = (version: number) =>
    fetchJson(getGraphPath(graph, '/revert'), { body: { version, expect_version: head } }).finally(onWrite);
  return (
    <div class="sheet wide">
      <section class="stack" aria-label="Versions">
        <div class="charts">
          <Chart graph={graph} title="Nodes" values={versions.map(({ nodes }) => nodes)} formatValue={formatCount} />
          <Chart graph={graph} title="Bytes of weights" values={weights.value ?? []} formatValue={formatBytes} />
        </div>
        <div class="row spread">
          <h1>Versions</h1>
          {action.isBusy && <progress aria-label="Working" />}
          <Select label="Download as" value={format} options={formats.value ?? [format]} onChange={setFormat} />
        </div>
        <ErrorMessage error={action.error ?? weights.error} />
        <DataTable headings={['Version', 'Pass', 'Actor', '#Duration', '#Nodes', '#Weights', '#Actions']}>
          {visible.map((entry) => (
            <VersionRow
              key={entry.version}
              graph={graph}
              entry={entry}
              weight={weights.value?.[entry.version - 1]}
              onDownload={() => action.startAction(() => downloadVersion(entry.version))}
              onRevert={
                canWrite && entry.version < head
                  ? () => action.startAction(() => revertToVersion(entry.version))
                  : undefined
              }
            />
          ))}
        </DataTable>
        {moreButton}
      </section>
      {canWrite && (
        <aside class="stack">
          <PassForm graph={graph} head={head} onRun={onWrite} />
          <Submit graph={graph} existingNames={[graph]} onSubmitted={onWrite} />
        </aside>
      )}
    </div>
  );
}
