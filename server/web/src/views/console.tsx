// The SQL console.
import { useEffect, useState } from 'preact/hooks';
import { downloadFile, fetchAllPages, fetchJson } from '../api';
import { formatCountWithNoun, formatJson, truncateEnd } from '../format';
import { useAction, useLoad } from '../hooks';
import type { GraphListEntry, Json, QueryResult } from '../responses';
import { links, navigateTo, type Route } from '../route';
import { DataTable, ErrorMessage, Select, usePagination } from '../widgets';
import { EXAMPLES } from './examples';

interface Result extends QueryResult {
  sql: string;
  graph?: string; // the graph that the query refers to, if there is exactly one
}

const buildRequestBody = (sql: string, graph?: string) => ({
  sql,
  params: sql.includes(':graph') ? { graph } : undefined,
});

async function runQuery(sql: string, selectedGraph: string | undefined, signal: AbortSignal): Promise<Result> {
  const table = await fetchJson<QueryResult>('sql', { body: buildRequestBody(sql, selectedGraph), signal });
  const graphNames = new Set(
    [...sql.matchAll(/\bgraph\s*=\s*'([^']*)'|:graph\b/gi)].map((match) => match[1] ?? selectedGraph),
  );
  return { ...table, sql, graph: graphNames.size === 1 ? [...graphNames][0] : undefined };
}

// `id` is a node id only in a query of nodes or nodes_at, since runs and scopes have that column too.
const isNodeColumn = (column: string, sql: string) =>
  /^(src|dst|owner|capture|(.*_)?node)$/.test(column) ||
  (column === 'id' && /\b(from|join)\s+nodes(_at)?\b/i.test(sql));

function getCellLink({ columns, sql, graph: queryGraph }: Result, row: Json[], index: number): string | undefined {
  const [column, value] = [columns[index], row[index]];
  const graph = row[columns.indexOf('graph')] ?? queryGraph;
  const version = row[columns.indexOf('version')];
  if (typeof graph !== 'string') return undefined;
  if (column === 'graph') return links.timeline(graph);
  if (typeof value !== 'number' || !isNodeColumn(column, sql)) return undefined;
  // The node of `from_node` or of a removal exists only in the version before the row's.
  const isFromPreviousVersion = column === 'from_node' || row[columns.indexOf('change')] === 'removed';
  return links.drawing(graph, {
    version: typeof version === 'number' ? version - Number(isFromPreviousVersion) : undefined,
    node: value,
  });
}

function Rows({ result }: { result: Result }) {
  const [visible, moreButton] = usePagination(result.rows, 200);
  const headings = result.columns.map((name, index) =>
    typeof visible[0]?.[index] === 'number' ? `#${name}` : ` ${name}`,
  );
  return (
    <>
      <DataTable headings={headings}>
        {visible.map((row) => (
          <tr key={row}>
            {row.map((value, index) => {
              const [link, text] = [getCellLink(result, row, index), truncateEnd(formatJson(value), 2000)];
              return (
                <td
                  key={headings[index]}
                  class={typeof value === 'number' ? 'number' : value === null ? 'muted' : 'wraps'}
                >
                  {link ? <a href={link}>{text}</a> : text}
                </td>
              );
            })}
          </tr>
        ))}
      </DataTable>
      {moreButton}
    </>
  );
}

export function Console({ query: { q: sql = '', graph: selectedGraph } }: Pick<Route, 'query'>) {
  const graphs = useLoad(() => fetchAllPages<GraphListEntry>('graphs', 'graphs'), []);
  const names = graphs.value?.map(({ name }) => name) ?? [];
  const graph = selectedGraph ?? names[0];
  const [editorText, setEditorText] = useState(sql);
  const [runCount, setRunCount] = useState(0);
  const result = useLoad(async (signal) => (sql ? runQuery(sql, graph, signal) : undefined), [sql, graph, runCount]);
  const saveAction = useAction();
  useEffect(() => setEditorText(sql), [sql]);

  function submitQuery(event: Event): void {
    event.preventDefault();
    if (editorText === sql) setRunCount(runCount + 1);
    else navigateTo(links.sql({ graph, q: editorText }));
  }
  const saveCsv = () => downloadFile('sql', { body: { ...buildRequestBody(sql, graph), format: 'csv' } }, 'rows.csv');

  return (
    <div class="sheet">
      <div class="row spread">
        <h1>SQL</h1>
        <Select
          label=":graph"
          value={graph}
          options={names}
          onChange={(name) => navigateTo(links.sql({ graph: name, q: editorText }))}
        />
      </div>
      <nav class="row chips" aria-label="Examples">
        {Object.entries(EXAMPLES).map(([title, q]) => (
          <a key={title} href={links.sql({ graph, q })} aria-current={q === sql}>
            {title}
          </a>
        ))}
      </nav>
      <form class="stack" onSubmit={submitQuery}>
        <textarea
          class="query"
          aria-label="Query"
          rows={6}
          spellcheck={false}
          placeholder="SELECT id, name, op FROM nodes WHERE graph = :graph"
          value={editorText}
          onInput={(event) => setEditorText(event.currentTarget.value)}
          onKeyDown={(event) => event.key === 'Enter' && (event.ctrlKey || event.metaKey) && submitQuery(event)}
        />
        <div class="row">
          <button type="submit" class="primary" title="Ctrl+Enter">
            Run
          </button>
          {result.value && (
            <button type="button" onClick={() => saveAction.startAction(saveCsv)}>
              Download CSV
            </button>
          )}
          <span class="muted" role="status">
            {sql && result.isBusy ? 'Running…' : result.value && formatCountWithNoun(result.value.rows.length, 'row')}
          </span>
        </div>
      </form>
      <ErrorMessage error={result.error ?? saveAction.error} />
      {result.value && <Rows key={result.value} result={result.value} />}
    </div>
  );
}
