// Maps the model's edges to the visible boxes, and splits each edge into one link for every open box that contains a
// part of it.
import type { Edge, Node } from './model';
import { collectAncestors, collectDescendants, type Item, type Tree } from './tree';

// The part of an edge that is inside one open box. An undefined `from` or `to` is that box's border. At a border or an
// open child, the edge continues through a border port that all links with the same `source` share.
export interface Link {
  from?: Item;
  to?: Item;
  source: Item;
  targets: Set<Item>;
  edges: Edge[];
}

export const getLinkChange = ({ edges }: Link) =>
  edges.every(({ change }) => change === edges[0].change) ? edges[0].change : undefined;

const getSingleBodyNodes = ({ bodies }: Node) => (bodies.length === 1 ? bodies[0].nodes : []);

// Returns the Data and NetOutput nodes of the node's only body, to which its edges attach while it is open.
function findBodyEndpoints(node: Node) {
  const inputs = getSingleBodyNodes(node).filter(({ op }) => op === 'Data');
  return {
    inputs: new Map(inputs.map((input) => [input.attrs?.index, input])),
    output: getSingleBodyNodes(node).findLast(({ op }) => op === 'NetOutput'),
  };
}

function collectVisibleEdges(tree: Tree, open: Set<Item>): Map<Item, Map<Item, Edge[]>> {
  const boxes = new Map<Node | undefined, Item>();
  for (const box of collectDescendants(tree.root, (item) => open.has(item)))
    for (const { node } of open.has(box) ? [box] : collectDescendants(box)) if (node) boxes.set(node, box);
  const bodyEndpoints = new Map(
    [...open].flatMap(({ node }) => (node ? [[node, findBodyEndpoints(node)] as const] : [])),
  );
  const bySource = new Map<Item, Map<Item, Edge[]>>();
  for (const node of boxes.keys()) {
    const endpoints = node && bodyEndpoints.get(node);
    for (const edge of node?.incoming ?? []) {
      const isData = edge.port >= 0;
      const from = boxes.get((isData && bodyEndpoints.get(edge.source)?.output) || edge.source);
      const to = boxes.get((isData && endpoints && (edge.capture ?? endpoints.inputs.get(edge.index))) || node);
      if (from && to && from !== to)
        getOrInsert(
          getOrInsert(bySource, from, () => new Map()),
          to,
          () => [],
        ).push(edge);
    }
  }
  return bySource;
}

function getOrInsert<Key, Value>(map: Map<Key, Value>, key: Key, createValue: () => NoInfer<Value>): Value {
  if (!map.has(key)) map.set(key, createValue());
  return map.get(key) as Value;
}

export function buildLinksByBox(tree: Tree, open: Set<Item>): Map<Item, Link[]> {
  const links = new Map<Item, Map<string, Link>>();
  for (const [source, targets] of collectVisibleEdges(tree, open)) {
    for (const [target, edges] of targets) {
      const addLink = (box: Item, from?: Item, to?: Item) => {
        const createLink = () => ({ from, to, source, targets: new Set<Item>(), edges: [] });
        const link = getOrInsert(
          getOrInsert(links, box, () => new Map()),
          `${source.key} ${from?.key} ${to?.key}`,
          createLink,
        );
        link.targets.add(target);
        for (const edge of edges) link.edges.push(edge);
      };
      const [sourcePath, targetPath] = [source, target].map((end) => [end, ...collectAncestors(end)]);
      let common = tree.root;
      while (sourcePath.length && sourcePath.at(-1) === targetPath.at(-1))
        [common] = [sourcePath.pop() as Item, targetPath.pop()];
      // In a diff, one endpoint can contain the other, if a node moved into a box that it had an edge to.
      if (!sourcePath.length || !targetPath.length) continue;
      addLink(common, sourcePath.at(-1), targetPath.at(-1));
      for (let i = 1; i < sourcePath.length; i++) addLink(sourcePath[i], sourcePath[i - 1], undefined);
      for (let i = 1; i < targetPath.length; i++) addLink(targetPath[i], undefined, targetPath[i - 1]);
    }
  }
  return new Map([...links].map(([box, byKey]) => [box, [...byKey.values()]]));
}
