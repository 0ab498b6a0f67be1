// The side panel's details of the selected node or group.
import type { ComponentChildren } from 'preact';
import { fetchJson, getGraphPath } from '../api';
import { formatCount, formatJson, truncateEnd } from '../format';
import { useLoad } from '../hooks';
import type { Fields, NodeResponse } from '../responses';
import { getLinkWithQuery, links } from '../route';
import { DefinitionList, ErrorMessage, usePagination } from '../widgets';
import { Blame, Differences } from './blame';
import type { Connection, GraphSource, Selection } from './scene';
import { Weights } from './statistics';

export function Section({
  title,
  isVisible,
  children,
}: {
  title: string;
  isVisible: unknown;
  children: ComponentChildren;
}) {
  return isVisible ? (
    <section aria-label={title}>
      <h3>{title}</h3>
      {children}
    </section>
  ) : null;
}

function FieldList({ title, fields = {} }: { title: string; fields?: Fields }) {
  const [visible, moreButton] = usePagination(Object.entries(fields), 10);
  return (
    <Section title={title} isVisible={visible.length}>
      <DefinitionList pairs={visible.map(([name, value]) => [name, truncateEnd(formatJson(value), 600)])} />
      {moreButton}
    </Section>
  );
}

type LinkBuilder = (key: string | number) => string;

function Tensor({
  connection: { name, type, nodes, change },
  getLink,
}: {
  connection: Connection;
  getLink: LinkBuilder;
}) {
  const [visible, moreButton] = usePagination(nodes, 8);
  return (
    <li class={change}>
      {name} <code class="muted">{type}</code>
      <div class="row chips">
        {visible.map((node) => (
          <a key={node} href={getLink(node.id)} title={node.label}>
            {node.op}
          </a>
        ))}
        {moreButton}
      </div>
    </li>
  );
}

function Tensors({ title, connections, getLink }: { title: string; connections: Connection[]; getLink: LinkBuilder }) {
  const [visible, moreButton] = usePagination(connections, 20);
  return (
    <Section title={title} isVisible={visible.length}>
      <ul class="tensors">
        {visible.map((connection) => (
          <Tensor key={connection} connection={connection} getLink={getLink} />
        ))}
      </ul>
      {moreButton}
    </Section>
  );
}

const useNode = (graph: string, version: number, id: string | number) =>
  useLoad(
    (signal) => fetchJson<NodeResponse>(getGraphPath(graph, `/nodes/${id}`), { query: { version }, signal }),
    [version, id],
  );

interface Props {
  source: GraphSource;
  selection: Selection;
  getLink: LinkBuilder;
}

function NodeDetails({ source, node, getLink }: Omit<Props, 'selection'> & { node: NonNullable<Selection['node']> }) {
  const { graph, from = source.version } = source;
  const weightsVersion = node.change === 'removed' ? from : source.version;
  // The later version also lists the successors of a removed node.
  const { value, error } = useNode(graph, Math.max(from, source.version), node.id);
  return (
    <>
      <div class="row chips">
        <a href={getLinkWithQuery({ around: node.id })}>Neighbourhood</a>
        {node.calls && <a href={getLinkWithQuery({ node: node.calls, around: undefined })}>Function</a>}
      </div>
      <ErrorMessage error={error} />
      <Section title="Differences" isVisible={node.differences.length}>
        <Differences differences={node.differences} />
      </Section>
      <FieldList
        title="Attributes"
        fields={value && { ...(value.domain && { domain: value.domain }), ...value.attrs }}
      />
      <FieldList title="Marks" fields={value?.marks} />
      <Section title="Blame" isVisible={value}>
        {value && <Blame graph={graph} node={value} />}
      </Section>
      <Section title="Weights" isVisible={node.weights.length}>
        {node.weights.map((owner) => (
          <Weights key={owner.id} graph={graph} version={weightsVersion} owner={owner} />
        ))}
      </Section>
      <Tensors title="Inputs" connections={node.inputs} getLink={getLink} />
      <Tensors title="Outputs" connections={node.outputs} getLink={getLink} />
    </>
  );
}

export function Inspector({
  source,
  selection: { title, name, ancestors, scopeAttrs, contents, node },
  getLink,
}: Props) {
  return (
    <>
      <nav class="crumbs" aria-label="Enclosing boxes">
        {ancestors.map((ancestor) => (
          <a key={ancestor.key} href={getLinkWithQuery({ node: ancestor.key })}>
            {ancestor.title}
          </a>
        ))}
      </nav>
      <h2>
        {title} {node && <span class="muted">#{node.id}</span>}{' '}
        {node?.change && <span class={`badge ${node.change}`}>{node.change}</span>}
      </h2>
      <p class="name">{name}</p>
      {node && <NodeDetails source={source} node={node} getLink={getLink} />}
      <FieldList title="Scope" fields={scopeAttrs} />
      <Section title="Contents" isVisible={contents.length}>
        <DefinitionList pairs={contents.map(([op, nodes]) => [op, formatCount(nodes)])} />
      </Section>
    </>
  );
}

// Shown when the URL selects a node that is not in this version.
export function MissingNode({ source: { graph, version }, id }: { source: GraphSource; id: string }) {
  const { value, error } = useNode(graph, version, id);
  if (!value) return <ErrorMessage error={error} />;
  return (
    <>
      <h2>{value.op}</h2>
      <p class="name">{value.name}</p>
      <p>
        This node was last in{' '}
        <a href={links.drawing(graph, { version: value.version, node: id })}>version {value.version}</a>.
      </p>
      <Section title="Blame" isVisible>
        <Blame graph={graph} node={value} />
      </Section>
    </>
  );
}
