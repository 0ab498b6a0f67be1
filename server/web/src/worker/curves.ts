// SVG paths for edges.
import type { Point } from '../drawing/scene';
import { ROW_GAP } from './layout';

const HALF_ROW_GAP = ROW_GAP / 2;
const formatPoint = (x: number, y: number) => `${x.toFixed(1)} ${y.toFixed(1)}`;

export const clampBetween = (value: number, a: number, b: number) =>
  Math.min(Math.max(value, Math.min(a, b)), Math.max(a, b));

// Clamps the first and last bend between their neighbours. dagre routes to the centre of an open box, which is a detour
// if the edge's border port is elsewhere.
export function straightenEnds(start: Point, bends: Point[], end: Point): void {
  for (const i of [0, bends.length - 1])
    bends[i].x = clampBetween(bends[i].x, (bends[i - 1] ?? start).x, (bends[i + 1] ?? end).x);
}

// The path is vertical within a row and moves horizontally only between rows, so it crosses no box.
export function buildRoutedPath(start: Point, bends: Point[], end: Point): string {
  const points = [start, ...bends, end];
  let path = `M${formatPoint(start.x, start.y)}`;
  for (let i = 1; i < points.length - 1; i += 2) {
    const [above, { x, y }, below] = [points[i - 1].x, points[i], points[i + 1].x];
    if (above === x && x === below) continue;
    // The tangent at the bend follows the edge's horizontal direction, and is vertical where that direction reverses.
    const [before, after] = [x - above, below - x];
    const tangentX = before * after > 0 ? (Math.sign(before) * Math.min(Math.abs(before), Math.abs(after))) / 2 : 0;
    const tangentY = tangentX ? HALF_ROW_GAP / 6 : HALF_ROW_GAP / 2;
    path += `L${formatPoint(above, y - HALF_ROW_GAP)}C${formatPoint(above, y - HALF_ROW_GAP / 3)} ${formatPoint(x - tangentX, y - tangentY)} ${formatPoint(x, y)}`;
    path += `C${formatPoint(x + tangentX, y + tangentY)} ${formatPoint(below, y + HALF_ROW_GAP / 2)} ${formatPoint(below, y + HALF_ROW_GAP - 4)}`;
  }
  return `${path}L${formatPoint(end.x, end.y)}`;
}

export const buildUnroutedPath = (start: Point, end: Point) =>
  `M${formatPoint(start.x, start.y)}C${formatPoint(start.x, start.y + 80)} ${formatPoint(end.x, end.y - 80)} ${formatPoint(end.x, end.y)}`;
