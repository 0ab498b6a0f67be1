// The graph model: the outline of one version, or the union of two versions for a diff, as linked objects.

import { fetchJson, getGraphPath } from '../api';
import type { Change, GraphSource } from '../drawing/scene';
import type { Diff, Difference, OutlineNode, OutlineScope } from '../responses';

export interface Edge {
  source: Node;
  port: number; // negative for a control edge
  target: Node;
  index: number;
  capture?: Node;
  change?: Change;
}

export interface Node extends OutlineNode {
  scope: Scope;
  bodies: Scope[];
  incoming: Edge[];
  outgoing: Edge[];
  isInlined: boolean; // a constant that is drawn as a row inside each consumer
  change?: Change;
  differences?: Difference[];
}

export interface Scope extends Omit<OutlineScope, 'nodes' | 'owner'> {
  owner?: Node;
  nodes: Node[];
}

export interface Model {
  nodes: Map<number, Node>;
  scopes: Map<number, Scope>;
  scopeChanges: Difference[];
}

export const ROOT_SCOPE_ID = 1;

export const getNodeName = (node: Node) => node.name || node.outputs[0]?.name || node.op;
export const getEdgeTensor = (edge: Edge): Node['outputs'][number] | undefined => edge.source.outputs[edge.port];

const indexNodesById = (scopes: OutlineScope[]) =>
  new Map(scopes.flatMap(({ nodes }) => nodes.map((node) => [node.id, node])));

// Returns the scopes of `after`, with each removed node inserted before the next remaining node of its scope in
// `before`.
function mergeScopes(before: OutlineScope[], after: OutlineScope[], remaining: Map<number, unknown>): OutlineScope[] {
  const scopes = new Map(after.map((scope) => [scope.id, scope]));
  for (const old of before) {
    const current = scopes.get(old.id) ?? { ...old, nodes: [] };
    const currentIds = new Set(current.nodes.map(({ id }) => id));
    const preceding = new Map<number, OutlineNode[]>();
    let removedNodes: OutlineNode[] = [];
    for (const node of old.nodes) {
      if (!remaining.has(node.id)) removedNodes.push(node);
      if (!currentIds.has(node.id) || !removedNodes.length) continue;
      preceding.set(node.id, removedNodes);
      removedNodes = [];
    }
    const nodes = current.nodes.flatMap((node) => [...(preceding.get(node.id) ?? []), node]);
    scopes.set(old.id, { ...current, nodes: nodes.concat(removedNodes) });
  }
  return [...scopes.values()];
}

function linkScopes(outline: OutlineScope[]): Model {
  const model: Model = { nodes: new Map(), scopes: new Map(), scopeChanges: [] };
  for (const outlineScope of outline) {
    const scope: Scope = { ...outlineScope, owner: undefined, nodes: [] };
    scope.nodes = outlineScope.nodes.map((node) =>
      Object.assign(node, { scope, bodies: [], incoming: [], outgoing: [], isInlined: false }),
    );
    for (const node of scope.nodes) model.nodes.set(node.id, node);
    model.scopes.set(scope.id, scope);
  }
  for (const { id, owner = 0 } of outline) {
    const scope = model.scopes.get(id) as Scope;
    scope.owner = model.nodes.get(owner);
    scope.owner?.bodies.push(scope);
  }
  return model;
}

// The key of an operand includes its index. Control edges and captures are unordered, so theirs does not.
const computeEdgeKeys = (inputs: OutlineNode['inputs'] = []) =>
  inputs.map(([source, port = 0, capture], index) => `${source} ${port} ${port < 0 || capture ? '' : index}`);

function addEdge(model: Model, target: Node, index: number, input: Node['inputs'][number], change?: Change): void {
  const [id = 0, port = 0, capture = 0] = input;
  const source = model.nodes.get(id);
  if (!source) return;
  const edge = { source, port, target, index, capture: model.nodes.get(capture), change };
  target.incoming.push(edge);
  source.outgoing.push(edge);
}

function addDiffEdges(model: Model, target: Node, before?: OutlineNode, after?: OutlineNode): void {
  const [old, current] = [computeEdgeKeys(before?.inputs), computeEdgeKeys(after?.inputs)];
  const [oldKeys, currentKeys] = [new Set(old), new Set(current)];
  for (const [index, input] of after?.inputs.entries() ?? [])
    addEdge(model, target, index, input, oldKeys.has(current[index]) ? undefined : 'added');
  for (const [index, input] of before?.inputs.entries() ?? [])
    if (!currentKeys.has(old[index])) addEdge(model, target, index, input, 'removed');
}

function buildDiffModel(before: OutlineScope[], after: OutlineScope[], diff: Diff): Model {
  const [old, current] = [indexNodesById(before), indexNodesById(after)];
  const model = linkScopes(mergeScopes(before, after, current));
  for (const node of model.nodes.values()) {
    node.change = !old.has(node.id) ? 'added' : !current.has(node.id) ? 'removed' : undefined;
    addDiffEdges(model, node, old.get(node.id), current.get(node.id));
  }
  for (const { id, changes } of diff.nodes.changed) {
    const node = model.nodes.get(id) as Node;
    node.change = changes.every(({ field }) => /^(in|out)put \d+ type$/.test(field)) ? 'retyped' : 'changed';
    node.differences = changes;
  }
  model.scopeChanges = diff.scopes.changed.flatMap(({ id, name, changes }) =>
    changes.map((change) => ({ ...change, field: `${name ?? `scope ${id}`}: ${change.field}` })),
  );
  return model;
}

async function fetchModel({ graph, version, from }: GraphSource): Promise<Model> {
  const fetchOutline = async (outlineVersion: number) =>
    (
      await fetchJson<{ scopes: OutlineScope[] }>(getGraphPath(graph, '/outline'), {
        query: { version: outlineVersion },
      })
    ).scopes;
  if (from !== undefined) {
    const diff = fetchJson<Diff>(getGraphPath(graph, '/diff'), { query: { from, to: version } });
    return buildDiffModel(...(await Promise.all([fetchOutline(from), fetchOutline(version), diff])));
  }
  const model = linkScopes(await fetchOutline(version));
  for (const node of model.nodes.values())
    for (const [index, input] of node.inputs.entries()) addEdge(model, node, index, input);
  return model;
}

export async function loadModel(source: GraphSource): Promise<Model> {
  const model = await fetchModel(source);
  for (const node of model.nodes.values()) {
    const { op, incoming, outgoing } = node;
    node.isInlined =
      op === 'Const' && !incoming.length && outgoing.length > 0 && outgoing.every(({ port }) => port >= 0);
  }
  return model;
}
