// Edge bundling. The long arcs of one source share a bundle, from which each branches at a junction just above its
// target. A tensor that every layer reads, such as a mask, is then drawn as one line.

export interface Arc {
  from: number; // box indexes are in topological order
  to: number;
  bundle: number;
  labelWidth: number;
}

export interface Hop {
  from: string;
  to: string;
  labelWidth: number;
}

// dagre's time is superlinear in the number of rows that the bundles span.
const MAX_SPANNED_ROWS = 900;

function assignRows(boxCount: number, forward: Arc[]): number[] {
  const rows = new Array<number>(boxCount).fill(0);
  for (const { from, to } of forward.toSorted((a, b) => a.to - b.to)) rows[to] = Math.max(rows[to], rows[from] + 1);
  // A box without predecessors moves down to the row above its first consumer.
  const sourceRows = new Map<number, number>();
  for (const { from, to } of forward)
    if (!rows[from]) sourceRows.set(from, Math.min(sourceRows.get(from) ?? boxCount, rows[to] - 1));
  return rows.map((row, box) => sourceRows.get(box) ?? row);
}

const createLastHop = (from: string, { to, labelWidth }: Arc): Hop => ({ from, to: String(to), labelWidth });

// `bundle` must be sorted by the rows of its targets.
function addBundleHops(bundle: Arc[], rows: number[], hops: Map<Arc, Hop[]>): void {
  const trunk: Hop[] = [];
  let end = String(bundle[0].from);
  for (const arc of bundle) {
    const junction = `junction ${arc.bundle} ${rows[arc.to]}`;
    if (junction !== end && arc !== bundle.at(-1)) {
      trunk.push({ from: end, to: junction, labelWidth: 0 });
      end = junction;
    }
    hops.set(arc, [...trunk, createLastHop(end, arc)]);
  }
}

// Omits backward arcs, which occur only in a diff, and the longest bundles beyond MAX_SPANNED_ROWS.
export function splitArcsIntoHops(boxCount: number, arcs: Arc[]): Map<Arc, Hop[]> {
  const forward = arcs.filter(({ from, to }) => from < to);
  const rows = assignRows(boxCount, forward);
  const countSpannedRows = ({ from, to }: Arc) => rows[to] - rows[from] - 1;
  const hops = new Map(
    forward.filter((arc) => !countSpannedRows(arc)).map((arc) => [arc, [createLastHop(String(arc.from), arc)]]),
  );
  const longArcs = forward.filter(countSpannedRows).sort((a, b) => countSpannedRows(a) - countSpannedRows(b));
  const getBundleLength = (bundle: Arc[]) => countSpannedRows(bundle[bundle.length - 1]);
  let totalLength = 0;
  for (const bundle of [...Map.groupBy(longArcs, (arc) => arc.bundle).values()].sort(
    (a, b) => getBundleLength(a) - getBundleLength(b),
  )) {
    totalLength += getBundleLength(bundle);
    if (totalLength <= MAX_SPANNED_ROWS) addBundleHops(bundle, rows, hops);
  }
  return hops;
}
