// The tree of nested boxes in which a model is drawn. Grouping bounds the number of children of each box.
import { groupItems } from './grouping';
import { getNodeName, type Model, type Node, ROOT_SCOPE_ID, type Scope } from './model';

export interface Item {
  key: string;
  kind: 'node' | 'scope' | 'prefix' | 'range';
  title: string;
  lastTitle?: string; // of a range: the title of its last member
  node?: Node;
  scope?: Scope;
  children: Item[];
  parent?: Item;
}

export interface Tree {
  root: Item;
  items: Map<string, Item>; // from top to bottom
  initiallyOpen: Set<Item>;
}

type OpenPredicate = (item: Item, depth: number) => boolean;

const [MAX_INITIAL_BOXES, MAX_INITIAL_DEPTH] = [220, 2];
const MAX_NEIGHBOURS = 40;
// In an execution graph, these stages are wide enough to push Main out of the viewport.
const INITIALLY_CLOSED_OPS: unknown[] = ['Init', 'DeInit'];

const createLeafItem = (node: Node): Item => ({
  key: String(node.id),
  kind: 'node',
  title: getNodeName(node),
  node,
  children: [],
});

function createScopeItem(scope: Scope): Item {
  const children = groupItems(scope.nodes.filter((node) => !node.isInlined).map(createNodeItem));
  return { key: `s${scope.id}`, kind: 'scope', title: scope.slot ?? scope.name ?? '', scope, children };
}

function createNodeItem(node: Node): Item {
  const bodies = node.bodies.map(createScopeItem);
  return { ...createLeafItem(node), children: bodies.length === 1 ? bodies[0].children : groupItems(bodies) };
}

// Returns `item` and its descendants in pre-order.
export function collectDescendants(
  item: Item,
  shouldEnter: (item: Item) => boolean = () => true,
  items: Item[] = [],
): Item[] {
  items.push(item);
  if (shouldEnter(item)) for (const child of item.children) collectDescendants(child, shouldEnter, items);
  return items;
}

// The parent comes first, and the root last.
export const collectAncestors = (item?: Item): Item[] =>
  item?.parent ? [item.parent, ...collectAncestors(item.parent)] : [];

// Returns the item's node, preceded by the inlined constants whose first consumer it is.
function getItemNodes({ node }: Item): Node[] {
  if (!node) return [];
  const constantEdges = node.incoming.filter((edge) => edge.source.outgoing[0] === edge && edge.source.isInlined);
  return [...constantEdges.map(({ source }) => source), node];
}

export const collectNodes = (item: Item) => collectDescendants(item).flatMap(getItemNodes);

export function findItem(tree: Tree, node: Node): Item | undefined {
  const drawnNodes = node.isInlined ? node.outgoing.map(({ target }) => target) : [node];
  return drawnNodes.map(({ id }) => tree.items.get(String(id))).find(Boolean);
}

// Opens the tree level by level, while the box count stays within MAX_INITIAL_BOXES.
function selectInitiallyOpen(root: Item, shouldOpen: OpenPredicate): Set<Item> {
  const open = new Set([root]);
  let level = root.children;
  for (let boxCount = level.length, depth = 0; level.length; depth++) {
    const opening = level.filter((item) => item.children.length && shouldOpen(item, depth));
    level = opening.flatMap(({ children }) => children);
    boxCount += level.length;
    if (boxCount > MAX_INITIAL_BOXES) break;
    for (const item of opening) open.add(item);
  }
  return open;
}

function createTree(root: Item, shouldOpen: OpenPredicate): Tree {
  const allItems = collectDescendants(root);
  for (const item of allItems) for (const child of item.children) child.parent = item;
  return {
    root,
    items: new Map(allItems.map((item) => [item.key, item])),
    initiallyOpen: selectInitiallyOpen(root, shouldOpen),
  };
}

export function buildFullTree(model: Model, isDiff: boolean): Tree {
  const root = createScopeItem(model.scopes.get(ROOT_SCOPE_ID) as Scope);
  const functions = [...model.scopes.values()]
    .filter(({ id, owner }) => id !== ROOT_SCOPE_ID && !owner)
    .map(createScopeItem);
  if (functions.length)
    root.children.push({ key: 'functions', kind: 'range', title: 'Functions', children: groupItems(functions) });
  if (isDiff) return createTree(root, (item) => item.children.flatMap(collectNodes).some(({ change }) => change));
  return createTree(
    root,
    ({ kind, node }, depth) =>
      kind !== 'range' && !INITIALLY_CLOSED_OPS.includes(node?.op) && depth < MAX_INITIAL_DEPTH,
  );
}

// Returns a flat tree of the MAX_NEIGHBOURS nodes nearest to `centre`, found breadth-first.
export function buildNeighbourhoodTree(model: Model, centre: Node): Tree {
  const neighbours = new Set(
    centre.isInlined ? centre.outgoing.slice(0, MAX_NEIGHBOURS).map(({ target }) => target) : [centre],
  );
  for (const { incoming, outgoing } of neighbours)
    for (const next of [...incoming.map(({ source }) => source), ...outgoing.map(({ target }) => target)])
      if (neighbours.size < MAX_NEIGHBOURS && !next.isInlined) neighbours.add(next);
  const children = [...model.nodes.values()].filter((node) => neighbours.has(node)).map(createLeafItem);
  return createTree({ key: 'around', kind: 'scope', title: '', children }, () => false);
}
