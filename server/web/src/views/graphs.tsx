// The list of graphs.
import { useState } from 'preact/hooks';
import { fetchAllPages } from '../api';
import { formatCount, formatTimestamp } from '../format';
import { useLoad } from '../hooks';
import type { GraphListEntry } from '../responses';
import { links, type Route, updateQuery } from '../route';
import { DataTable, ErrorMessage, usePagination } from '../widgets';
import { Submit } from './submit';

export function Graphs({ query: { filter = '' } }: Pick<Route, 'query'>) {
  const [submitCount, setSubmitCount] = useState(0);
  const graphs = useLoad(() => fetchAllPages<GraphListEntry>('graphs', 'graphs'), [submitCount]);
  const matching = graphs.value?.filter(({ name }) => name.toLowerCase().includes(filter.toLowerCase())) ?? [];
  const [visible, moreButton] = usePagination(matching, 200);
  return (
    <div class="sheet">
      <div class="row spread">
        <h1>Graphs</h1>
        <input
          type="search"
          aria-label="Filter by name"
          placeholder="Filter by name"
          value={filter}
          onInput={(event) => updateQuery({ filter: event.currentTarget.value })}
        />
      </div>
      {graphs.value && (
        <Submit
          existingNames={graphs.value.map(({ name }) => name)}
          onSubmitted={() => setSubmitCount((count) => count + 1)}
        />
      )}
      <ErrorMessage error={graphs.error} />
      {graphs.value && !visible.length && (
        <p class="muted">{filter ? 'No graph name matches the filter.' : 'No graphs yet.'}</p>
      )}
      {visible.length > 0 && (
        <DataTable headings={['Name', '#Nodes', 'Latest version', 'Actor', 'Updated']}>
          {visible.map(({ name, version, nodes, pass, actor, updated_at }) => (
            <tr key={name}>
              <th scope="row">
                <a href={links.drawing(name, { version })}>{name}</a>
              </th>
              <td class="number">{formatCount(nodes)}</td>
              <td>
                <a href={links.timeline(name)}>
                  {version} · {pass}
                </a>
              </td>
              <td>{actor}</td>
              <td class="muted">{formatTimestamp(updated_at)}</td>
            </tr>
          ))}
        </DataTable>
      )}
      {moreButton}
    </div>
  );
}
