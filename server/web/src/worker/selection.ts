// Describes the selected node or group, and searches for nodes.
import type { Connection, NodeReference, Selection, WorkerMethods } from '../drawing/scene';
import { formatJson } from '../format';
import { formatItemTitle, getInlineValues } from './labels';
import { type Edge, getEdgeTensor, getNodeName, type Model, type Node } from './model';
import { collectAncestors, collectNodes, findItem, type Item, type Tree } from './tree';

const [MAX_MATCHES, MAX_WEIGHTS] = [50, 4];

const createReference = (node: Node): NodeReference => ({ id: node.id, label: getNodeName(node), op: node.op });

function describeTensor(tensor?: Node['outputs'][number]): Pick<Connection, 'name' | 'type'> {
  if (!tensor) return { name: '', type: 'control edge' };
  return { name: tensor.name, type: [tensor.type, tensor.attrs && formatJson(tensor.attrs)].filter(Boolean).join(' ') };
}

function describeOutputs({ outputs, outgoing }: Node): Connection[] {
  const connections: Connection[] = [undefined, ...outputs].map((tensor) => ({ ...describeTensor(tensor), nodes: [] }));
  for (const { port, target, change } of outgoing)
    if (change !== 'removed' || target.change === 'removed') connections[port + 1]?.nodes.push(createReference(target));
  return connections.filter(({ name, nodes }) => name || nodes.length);
}

function findWeights(node: Node): NodeReference[] {
  const hasWeights = (owner: Node) => (owner.op === 'Const' && !getInlineValues(owner)) || owner.attrs?.default;
  const constants = node.incoming.map(({ source }) => source).filter(({ isInlined }) => isInlined);
  return [...new Set([node, ...constants])]
    .filter((owner) => hasWeights(owner) && (owner.change === 'removed') === (node.change === 'removed'))
    .slice(0, MAX_WEIGHTS)
    .map(createReference);
}

function describeNode(node: Node): Selection['node'] {
  const describeInput = (edge: Edge) => ({
    ...describeTensor(getEdgeTensor(edge)),
    nodes: [createReference(edge.source)],
    change: edge.change,
  });
  return {
    id: node.id,
    change: node.change,
    differences: node.differences ?? [],
    inputs: node.incoming.map(describeInput),
    outputs: describeOutputs(node),
    weights: findWeights(node),
    calls: node.calls ? `s${node.calls}` : undefined,
  };
}

function countOperators(item?: Item): Selection['contents'] {
  const counts = new Map<string, number>();
  for (const { op } of item?.children.flatMap(collectNodes) ?? []) counts.set(op, (counts.get(op) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]);
}

export function resolveKey(model: Model, tree: Tree, key = ''): { node?: Node; item?: Item } {
  const node = model.nodes.get(Number(key));
  return { node, item: node ? findItem(tree, node) : tree.items.get(key) };
}

export function describeSelection(model: Model, tree: Tree, key?: string): Selection | undefined {
  const { node, item } = resolveKey(model, tree, key);
  if (!key || (!node && !item)) return undefined;
  return {
    key,
    box: item?.key,
    ancestors: collectAncestors(item)
      .slice(0, -1)
      .reverse()
      .map((ancestor) => ({ key: ancestor.key, title: formatItemTitle(ancestor) })),
    title: node?.op ?? (item?.kind === 'scope' ? 'Scope' : 'Group'),
    name: node ? getNodeName(node) : formatItemTitle(item as Item),
    scopeAttrs: (node ? node.bodies[0] : item?.scope)?.attrs,
    contents: countOperators(item?.key === key ? item : undefined),
    node: node && describeNode(node),
  };
}

// Every term of `text` must occur in the node's name, operator or output names. Exact name matches rank first, then
// other exact matches, then substring matches.
export function searchNodes(model: Model, text: string): ReturnType<WorkerMethods['searchNodes']> {
  const query = text.trim().toLowerCase();
  const terms = query.split(/\s+/);
  const [nameMatches, exactMatches, partialMatches]: Node[][] = [[], [], []];
  for (const node of query ? model.nodes.values() : []) {
    const fields = [node.name, node.op, ...node.outputs.map(({ name }) => name)].map((field) => field.toLowerCase());
    if (fields[0] === query || `#${node.id}` === query) nameMatches.push(node);
    else if (fields.includes(query)) exactMatches.push(node);
    else if (terms.every((term) => fields.some((field) => field.includes(term)))) partialMatches.push(node);
  }
  const matches = nameMatches.concat(exactMatches, partialMatches);
  return { total: matches.length, matches: matches.slice(0, MAX_MATCHES).map(createReference) };
}
