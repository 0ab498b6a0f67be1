// The blame of a node: its changes, sources and successors.
import type { ComponentChildren } from 'preact';
import { formatCount, formatNumber, formatTimestamp, truncateEnd } from '../format';
import type { Difference, NodeResponse, RelatedNode } from '../responses';
import { links } from '../route';
import { usePagination } from '../widgets';

export function Differences({ differences }: { differences: Difference[] }) {
  const [visible, moreButton] = usePagination(differences, 12);
  return (
    <div class="differences">
      {visible.map((difference) => (
        <div key={difference}>
          <span class="muted">{difference.field}</span>
          {difference.from !== null && <del>{truncateEnd(difference.from, 400)}</del>}
          {difference.to !== null && <ins>{truncateEnd(difference.to, 400)}</ins>}
          {difference.differing !== undefined &&
            `${formatCount(difference.differing)} differ, by at most ${formatNumber(difference.largest_difference ?? 0)}`}
        </div>
      ))}
      {moreButton}
    </div>
  );
}

// A deleted graph is not linked, since another graph may have reused its name.
function GraphLink({ href, isDeleted, children }: { href: string; isDeleted: boolean; children: ComponentChildren }) {
  return isDeleted ? <span>{children} (graph deleted)</span> : <a href={href}>{children}</a>;
}

function RelatedNodes({ heading, graph, nodes }: { heading: string; graph: string; nodes: RelatedNode[] }) {
  const [visible, moreButton] = usePagination(nodes, 6);
  if (!nodes.length) return null;
  return (
    <>
      <h4>{heading}</h4>
      <ul>
        {visible.map(({ graph: graphName = graph, deleted_at, version, id, name, op }) => (
          <li key={`${graphName} ${version} ${id}`}>
            <GraphLink isDeleted={!!deleted_at} href={links.drawing(graphName, { version, node: id })}>
              {name || `#${id}`}
            </GraphLink>{' '}
            <span class="muted">
              {op}, v{version}
            </span>
          </li>
        ))}
      </ul>
      {moreButton}
    </>
  );
}

export function Blame({ graph, node }: { graph: string; node: NodeResponse }) {
  const [changes, moreButton] = usePagination(node.changes.toReversed(), 8);
  const sources = node.sources.filter(({ id }) => id !== node.id);
  return (
    <>
      <ol class="blame">
        {changes.map(
          ({ graph: graphName, deleted_at, version, change, pass, rule, actor, created_at, message, fields }) => (
            <li key={`${graphName} ${deleted_at} ${version}`} class={change}>
              <GraphLink
                isDeleted={!!deleted_at}
                href={
                  version > 1
                    ? links.diff(graphName, { to: version, node: node.id })
                    : links.drawing(graphName, { version, node: node.id })
                }
              >
                {(graphName !== graph || deleted_at) && `${graphName} `}v{version}
              </GraphLink>{' '}
              {change} by <strong>{pass}</strong>
              {rule && rule !== pass && `, rule ${rule}`}
              <div class="muted">
                {actor}, {formatTimestamp(created_at)}
                {message && `: ${message}`}
              </div>
              {fields && (
                <details>
                  <summary>{truncateEnd(fields.map(({ field }) => field).join(', '), 44)}</summary>
                  <Differences differences={fields} />
                </details>
              )}
            </li>
          ),
        )}
      </ol>
      {moreButton}
      <RelatedNodes heading="Came from" graph={graph} nodes={sources} />
      <RelatedNodes heading="Went into" graph={graph} nodes={node.heirs} />
    </>
  );
}
