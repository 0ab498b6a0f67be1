// Groups a long list of items: first by the "/"-separated prefixes of their names, then into ranges that are split
// where few tensors are live. Each group is contiguous in topological order, so the groups form no cycle. Takes linear
// time.
import type { Node } from './model';
import type { Item } from './tree';

// A cost estimates how expensive an item is to lay out and to read.
const [MAX_BOX_COST, RANGE_COST, GROUP_COST] = [200, 100, 8];
const [MAX_RANGES, MIN_PREFIX_GROUP_SIZE, MAX_PREFIX_DEPTH, MAX_PINNED_INPUTS] = [12, 4, 12, 8];

interface Entry {
  item: Item;
  prefixes: string[];
  cutSize: number; // the number of tensors that cross a cut immediately before this entry
  first: Item;
  size: number;
}

const sumValues = (values: number[]) => values.reduce((totalCost, value) => totalCost + value, 0);
const getDrawnInputs = (node?: Node) => node?.incoming.filter(({ source }) => !source.isInlined) ?? [];
const getLayoutCost = ({ kind, node }: Item) =>
  kind === 'node' ? Math.min(1 + (getDrawnInputs(node).length >> 2), GROUP_COST) : GROUP_COST;
const getNamePrefixes = ({ title }: Item) => title.split('/').slice(0, -1).filter(Boolean).slice(0, MAX_PREFIX_DEPTH);

// Moves each node without drawn inputs, such as a dequantised weight, directly before its first consumer. Exporters
// emit those nodes much earlier.
function buildEntries(items: Item[]): Entry[] {
  const sourceItems = new Map(
    items.filter(({ node }) => node?.outgoing.length && !getDrawnInputs(node).length).map((item) => [item.node, item]),
  );
  const entries: Entry[] = [];
  const addEntry = (item: Item, prefixes: string[]) =>
    entries.push({ item, prefixes, cutSize: 0, first: item, size: 1 });
  const deferred = new Set(sourceItems.values());
  for (const item of items.filter((candidate) => !deferred.has(candidate))) {
    const prefixes = getNamePrefixes(item);
    for (const { source } of item.node?.incoming ?? []) {
      const producer = sourceItems.get(source);
      if (producer) addEntry(producer, prefixes);
      sourceItems.delete(source);
    }
    addEntry(item, prefixes);
  }
  for (const item of sourceItems.values()) addEntry(item, []);
  return entries;
}

function computeCutSizes(entries: Entry[]): void {
  const indexes = new Map(entries.map(({ item }, index) => [item.node, index]));
  const lastUseCounts = new Int32Array(entries.length);
  let liveCount = 0;
  for (const [index, entry] of entries.entries()) {
    entry.cutSize = liveCount;
    const lastUse =
      entry.item.node?.outgoing.reduce((max, { target }) => Math.max(max, indexes.get(target) ?? 0), 0) ?? 0;
    if (lastUse > index) lastUseCounts[lastUse]++;
    liveCount += Number(lastUse > index) - lastUseCounts[index];
  }
}

function createGroup(members: Entry[], heading: Pick<Item, 'kind' | 'title' | 'lastTitle'>): Entry {
  const size = sumValues(members.map((member) => member.size));
  return {
    ...members[0],
    size,
    item: { ...heading, key: `g${members[0].first.key}.${size}`, children: groupIntoRanges(members) },
  };
}

function createRange(members: Entry[]): Entry {
  const prefixes = members.filter(({ item }) => item.kind === 'prefix');
  const named = prefixes.length > 1 ? prefixes : members;
  return createGroup(members, {
    kind: 'range',
    title: named[0].item.title,
    lastTitle: named[named.length - 1].item.title,
  });
}

function groupIntoRanges(entries: Entry[]): Item[] {
  const costs = entries.map(({ item }) => getLayoutCost(item));
  const totalCost = sumValues(costs);
  if (totalCost <= MAX_BOX_COST) return entries.map(({ item }) => item);
  const rangeCount = Math.min(Math.ceil(totalCost / RANGE_COST), MAX_RANGES);
  // Chooses each cut as the smallest within a third of a range of the evenly spaced position.
  const cuts = [{ start: 0, cost: 0 }];
  let cumulativeCost = 0;
  for (const [entryIndex, { cutSize }] of entries.entries()) {
    const position = (rangeCount * cumulativeCost) / totalCost;
    const [cut, offset] = [Math.round(position), Math.abs(position - Math.round(position))];
    if (cut < rangeCount && offset < 1 / 3 && cutSize + offset < (cuts[cut]?.cost ?? Infinity))
      cuts[cut] = { start: entryIndex, cost: cutSize + offset };
    cumulativeCost += costs[entryIndex];
  }
  return cuts
    .map(({ start: entryIndex }, index) => entries.slice(entryIndex, cuts[index + 1]?.start))
    .map((members) => (members.length > 1 ? createRange(members) : members[0]).item);
}

// Returns the end index of the run of entries that have the prefix of entries[start] at `depth`. The run includes
// interior entries that have no prefix at that depth.
function findPrefixRunEnd(entries: Entry[], start: number, depth: number): number {
  const prefix = entries[start].prefixes[depth];
  let end = start + 1;
  for (
    let entryIndex = end;
    prefix && entryIndex < entries.length && (entries[entryIndex].prefixes[depth] ?? prefix) === prefix;
    entryIndex++
  )
    if (entries[entryIndex].prefixes[depth]) end = entryIndex + 1;
  return end;
}

function groupByPrefix(entries: Entry[], depth: number): Entry[] {
  const parts: Entry[][] = [];
  for (let start = 0, end = 0; start < entries.length; start = end) {
    end = findPrefixRunEnd(entries, start, depth);
    const run = entries.slice(start, end);
    const members = run.length < MIN_PREFIX_GROUP_SIZE ? run : groupByPrefix(run, depth + 1);
    // A group of nearly all entries would only add a level of nesting.
    const needsGroup = members.length > 1 && run.length >= MIN_PREFIX_GROUP_SIZE && run.length < 0.9 * entries.length;
    parts.push(needsGroup ? [createGroup(members, { kind: 'prefix', title: run[0].prefixes[depth] })] : members);
  }
  return parts.flat();
}

export function groupItems(items: Item[]): Item[] {
  if (sumValues(items.map(getLayoutCost)) <= MAX_BOX_COST) return items;
  const inputs = items.filter(({ node }) => node?.op === 'Data');
  const top = inputs.length <= MAX_PINNED_INPUTS ? inputs : [];
  const bottom = items.filter(({ node }) => node?.op === 'NetOutput');
  const entries = buildEntries(items.filter((item) => !top.includes(item) && !bottom.includes(item)));
  computeCutSizes(entries);
  return [...top, ...groupIntoRanges(groupByPrefix(entries, 0)), ...bottom];
}
