// Converts the open part of a tree to boxes and edge paths in absolute coordinates.
import type { Box, Colouring, EdgePath, Point, Size } from '../drawing/scene';
import { buildRoutedPath, buildUnroutedPath, clampBetween, straightenEnds } from './curves';
import { buildFrame, type Frame, MARGIN, transformRoute, translatePoint } from './frames';
import { buildNodeLabel } from './labels';
import { buildLinksByBox, getLinkChange, type Link } from './links';
import type { Item, Tree } from './tree';

export interface Geometry extends Size {
  boxes: Box[];
  edgePaths: EdgePath[];
}

// Returns the point at which `link` meets the child box on `side`, or the frame's border if that side has no box.
function computeEndpoint(frame: Frame, link: Link, side: 'from' | 'to', bend?: Point): Point {
  const item = link[side];
  const child = item && frame.children.get(item);
  if (!child) return { x: frame.borderPorts.get(link.source) ?? 0, y: side === 'from' ? 0 : frame.label.height };
  const { width, height } = child.frame.label;
  const nearest = bend ? clampBetween(bend.x - child.position.x, MARGIN, width - MARGIN) : width / 2;
  return translatePoint(
    { x: child.frame.borderPorts.get(link.source) ?? nearest, y: side === 'from' ? height : 0 },
    child.position,
  );
}

function buildEdgePath(frame: Frame, { link, text, route }: Frame['links'][number], position: Point): EdgePath {
  const { source, targets, edges, to } = link;
  const start = translatePoint(computeEndpoint(frame, link, 'from', route?.bends[0]), position);
  const end = translatePoint(computeEndpoint(frame, link, 'to', route?.bends.at(-1)), position);
  const absoluteRoute = transformRoute(route, (point) => translatePoint(point, position));
  if (
    absoluteRoute &&
    (!link.from || !to || [link.from, to].some((item) => frame.children.get(item)?.frame.label.open))
  )
    straightenEnds(start, absoluteRoute.bends, end);
  return {
    path: absoluteRoute ? buildRoutedPath(start, absoluteRoute.bends, end) : buildUnroutedPath(start, end),
    endpointKeys: [source, ...targets].map(({ key }) => key),
    label: text && absoluteRoute ? { ...absoluteRoute.bends[absoluteRoute.labelIndex], text } : undefined,
    change: getLinkChange(link),
    isControl: edges.every(({ port }) => port < 0),
    isUnrouted: !absoluteRoute,
    hasArrow: to !== undefined && targets.has(to),
  };
}

function flattenFrame(frame: Frame, position: Point, geometry: Geometry): void {
  for (const link of frame.links) geometry.edgePaths.push(buildEdgePath(frame, link, position));
  for (const child of frame.children.values()) {
    const childPosition = translatePoint(child.position, position);
    geometry.boxes.push({ ...child.frame.label, ...childPosition });
    flattenFrame(child.frame, childPosition, geometry);
  }
}

export function computeGeometry(tree: Tree, open: Set<Item>, colouring: Colouring): Geometry {
  const links = buildLinksByBox(tree, open);
  function layOutItem(item: Item): Frame {
    const label = buildNodeLabel(item, open.has(item), colouring);
    if (label.open) return buildFrame(label, item.children, item.children.map(layOutItem), links.get(item) ?? []);
    return { label, children: new Map(), links: [], borderPorts: new Map() };
  }
  const root = layOutItem(tree.root);
  const geometry = { width: root.label.width, height: root.label.height, boxes: [], edgePaths: [] };
  flattenFrame(root, { x: 0, y: 0 }, geometry);
  return geometry;
}
