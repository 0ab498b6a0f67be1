// Lays out the direct children of one open box with dagre. Each box has an independent layout, so the cost is bounded
// and opening one box does not reorder the children of another.
import { Graph, layout } from '@dagrejs/dagre';
import type { Point, Size } from '../drawing/scene';
import { type Arc, type Hop, splitArcsIntoHops } from './bundling';

export interface Route {
  bends: Point[]; // alternately between two rows and in a row
  labelIndex: number; // the index in `bends` of the label's position
}

export interface Placement {
  width: number;
  positions: Point[];
  routes: (Route | undefined)[]; // indexed like the arcs; undefined for an arc that is not routed
}

export const ROW_GAP = 42; // fits an edge label
const MAX_BOXES_FOR_TWO_LAYOUTS = 40;

function layOutAligned(sizes: Size[], arcs: Arc[], hops: Map<Arc, Hop[]>, align?: 'UL' | 'UR'): Placement {
  const graph = new Graph({ multigraph: true });

  graph.setGraph({ nodesep: 18, edgesep: 10, ranksep: ROW_GAP, rankalign: 'top', align });
  graph.setDefaultNodeLabel(() => ({ width: 1, height: 1 }));
  for (const [index, size] of sizes.entries()) graph.setNode(String(index), { ...size });
  const edges = new Map<Hop, { points: Point[] }>();
  for (const hop of new Set([...hops.values()].flat())) {
    const edge = { width: hop.labelWidth || 1, height: 0.01, labelpos: 'c', points: [] };
    edges.set(hop, edge);
    graph.setEdge(hop.from, hop.to, edge, String(edges.size));
  }
  layout(graph, { useDynamic: false });

  const getCentre = (name: string): Point => ({ x: graph.node(name).x, y: graph.node(name).y });
  const getBends = (hop: Hop) => edges.get(hop)?.points.slice(1, -1) ?? [];
  function buildRoute(path: Hop[]): Route {
    const bends = path.flatMap((hop) => [getCentre(hop.from), ...getBends(hop)]).slice(1);
    return { bends, labelIndex: bends.length - 1 - (getBends(path[path.length - 1]).length >> 1) };
  }
  return {
    width: graph.graph().width,
    positions: sizes.map(({ width, height }, index) => {
      const { x, y } = getCentre(String(index));
      return { x: x - width / 2, y: y - height / 2 };
    }),
    routes: arcs.map((arc) => hops.get(arc)).map((path) => path && buildRoute(path)),
  };
}

// dagre's default centring staggers a bundle that has many branches. Alignment to one side straightens it and alignment
// to the other worsens it, so both are tried and the narrower layout is used.
function computeLayout(sizes: Size[], arcs: Arc[]): Placement {
  const hops = splitArcsIntoHops(sizes.length, arcs);
  const hasBranches = [...hops.values()].some((path) => path.length > 3);
  if (!hasBranches || sizes.length > MAX_BOXES_FOR_TWO_LAYOUTS) return layOutAligned(sizes, arcs, hops);
  const [left, right] = [layOutAligned(sizes, arcs, hops, 'UL'), layOutAligned(sizes, arcs, hops, 'UR')];
  return left.width < right.width ? left : right;
}

// Models repeat their layers, so most layouts are cache hits.
const layoutCache = new Map<string, Placement>();

export function layOutBoxes(sizes: Size[], arcs: Arc[]): Placement {
  const key = JSON.stringify([sizes, arcs]);
  const placement = layoutCache.get(key) ?? computeLayout(sizes, arcs);
  layoutCache.set(key, placement);
  return placement;
}
