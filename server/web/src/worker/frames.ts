// Computes the layout and size of each open box, bottom-up.
import { type NodeLabel, type Point, SIZES, type Size } from '../drawing/scene';
import type { Arc } from './bundling';
import { formatEdgeLabel, measureTextWidth } from './labels';
import { layOutBoxes, type Placement, type Route } from './layout';
import { getLinkChange, type Link } from './links';
import type { Item } from './tree';

// A laid-out box, with its children if it is open. Positions are relative to its top left corner.
export interface Frame {
  label: NodeLabel;
  children: Map<Item, { frame: Frame; position: Point }>;
  links: { link: Link; text: string; route?: Route }[];
  borderPorts: Map<Item, number>; // by source item: the x coordinate at which its links cross the border
}

export const MARGIN = 14;
const BORDER_SIZE = { width: 1, height: 1 };
export const translatePoint = (point: Point, offset: Point): Point => ({
  x: point.x + offset.x,
  y: point.y + offset.y,
});
export const transformRoute = (route: Route | undefined, transformPoint: (point: Point) => Point) =>
  route && { ...route, bends: route.bends.map(transformPoint) };

function computeBorderPorts(links: Frame['links'], width: number): Frame['borderPorts'] {
  const borderLinks = links.filter(({ link }) => !link.from || !link.to);
  const borderPorts = new Map<Item, number>();
  for (const [source, sourceLinks] of Map.groupBy(borderLinks, ({ link }) => link.source)) {
    const xCoordinates = sourceLinks.flatMap(({ link, route }) => route?.bends.at(link.from ? -1 : 0)?.x ?? []);
    borderPorts.set(source, xCoordinates.sort((a, b) => a - b)[xCoordinates.length >> 1] ?? width / 2);
  }
  return borderPorts;
}

function mirrorFrame(frame: Frame): void {
  const { width } = frame.label;
  for (const child of frame.children.values()) {
    child.position.x = width - child.position.x - child.frame.label.width;
    mirrorFrame(child.frame);
  }
  for (const entry of frame.links) entry.route = transformRoute(entry.route, ({ x, y }) => ({ x: width - x, y }));
  for (const [source, x] of frame.borderPorts) frame.borderPorts.set(source, width - x);
}

// The children of a box are laid out independently of its siblings. Mirrors each open child whose border ports are then
// closer to the links outside it.
function mirrorChildrenToFit({ children, links }: Frame): void {
  for (const [item, { frame, position }] of children) {
    let gain = 0;
    for (const { link, route } of frame.label.open ? links : []) {
      const bend = link.from === item ? route?.bends[0] : link.to === item ? route?.bends.at(-1) : undefined;
      const borderPort = frame.borderPorts.get(link.source);
      if (bend && borderPort !== undefined)
        gain -= (bend.x - position.x - frame.label.width / 2) * (borderPort - frame.label.width / 2);
    }
    if (gain > 0) mirrorFrame(frame);
  }
}

function buildArcs(items: Item[], links: Link[], texts: string[]): Arc[] {
  const itemIndexes = new Map<Item | undefined, number>(items.map((item, index) => [item, index + 1]));
  const bundleKeys = links.map((link) => `${link.source.key} ${getLinkChange(link)}`);
  const bundleIndexes = new Map(bundleKeys.map((name, index) => [name, index]));
  return links.map(({ from, to }, index) => ({
    from: itemIndexes.get(from) ?? 0,
    to: itemIndexes.get(to) ?? items.length + 1,
    bundle: bundleIndexes.get(bundleKeys[index]) ?? 0,
    labelWidth: measureTextWidth(texts[index]),
  }));
}

// Lays out the top and bottom borders as two extra boxes, so that links to and from them are routed. A box that ends up
// outside a border would obstruct those links, so a second layout constrains it with an arc.
function layOutBetweenBorders(sizes: Size[], arcs: Arc[]): Placement {
  const allSizes = [BORDER_SIZE, ...sizes, BORDER_SIZE];
  const bottom = allSizes.length - 1;
  const { positions } = layOutBoxes(allSizes, arcs);
  const [hasIncomingLink, hasOutgoingLink] = [
    arcs.some(({ from }) => from === 0),
    arcs.some(({ to }) => to === bottom),
  ];
  const constraints = positions.slice(1, -1).flatMap(({ y }, index): Arc[] => {
    const constraint = { from: index + 1, to: index + 1, bundle: arcs.length + index, labelWidth: 0 };
    if (hasIncomingLink && y <= positions[0].y) return [{ ...constraint, from: 0 }];
    return hasOutgoingLink && y >= positions[bottom].y ? [{ ...constraint, to: bottom }] : [];
  });
  return layOutBoxes(allSizes, [...arcs, ...constraints]);
}

export function buildFrame(label: NodeLabel, items: Item[], frames: Frame[], links: Link[]): Frame {
  const texts = links.map(({ from, to, edges }) => (from && to ? formatEdgeLabel(edges) : ''));
  const sizes = frames.map(({ label: { width, height } }) => ({ width, height }));
  const placement = layOutBetweenBorders(sizes, buildArcs(items, links, texts));
  const positions = placement.positions.slice(1, -1);
  const top = Math.min(...positions.map(({ y }) => y));
  const bottom = Math.max(...positions.map(({ y }, index) => y + sizes[index].height));
  const width = Math.max(placement.width + 2 * MARGIN, label.width);
  const origin = { x: (width - placement.width) / 2, y: SIZES.header + Math.min(top, 2 * MARGIN) + MARGIN / 2 - top };
  const translateToFrame = (point: Point) => translatePoint(point, origin);
  const routedLinks = links.map((link, index) => ({
    link,
    text: texts[index],
    route: transformRoute(placement.routes[index], translateToFrame),
  }));
  const frame = {
    label: { ...label, width, height: origin.y + bottom + (links.every(({ to }) => to) ? 1 : 3) * MARGIN },
    children: new Map(
      items.map((item, index) => [item, { frame: frames[index], position: translateToFrame(positions[index]) }]),
    ),
    links: routedLinks,
    borderPorts: computeBorderPorts(routedLinks, width),
  };
  mirrorChildrenToFit(frame);
  return frame;
}
