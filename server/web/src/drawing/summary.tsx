// The side panel's summary of the version or diff, shown while nothing is selected.

import { fetchJson, getGraphPath } from '../api';
import { formatBytes, formatCompact, formatCount, formatFlops, formatJson } from '../format';
import { useLoad } from '../hooks';
import type { Summary as SummaryResponse } from '../responses';
import { DefinitionList, ErrorMessage, usePagination } from '../widgets';
import { Differences } from './blame';
import { Section } from './inspector';
import { OutputComparison } from './outputs';
import type { GraphSource, Overview } from './scene';

const KEYS: [string, string][] = [
  ['/', 'find'],
  ['← ↑ ↓ →', 'select; with Shift, pan'],
  ['Enter', 'open or close'],
  ['Backspace', 'close the enclosing box'],
  ['+ − 0', 'zoom, or Ctrl and the wheel'],
  ['n p', 'next or previous change'],
  ['Esc', 'clear the selection'],
];

function formatTotals(summary: SummaryResponse): Record<string, string> {
  return {
    operators: formatCount(summary.operator_count),
    parameters: formatCompact(summary.parameters),
    weights: formatBytes(summary.weight_bytes),
    FLOPs: formatFlops(summary),
    opset: String(summary.opset),
  };
}

function Operators({ before, after }: { before?: SummaryResponse; after: SummaryResponse }) {
  const rows = Object.keys({ ...before?.operators, ...after.operators }).flatMap((op): [string, string][] => {
    const [old, current] = [before, after].map((summary) => formatCount(summary?.operators[op] ?? 0));
    return !before ? [[op, current]] : old === current ? [] : [[op, `${old} → ${current}`]];
  });
  const [visible, moreButton] = usePagination(rows, 14);
  return (
    <Section title="Operators" isVisible={rows.length}>
      <DefinitionList pairs={visible} />
      {moreButton}
    </Section>
  );
}

export function Summary({ source, overview }: { source: GraphSource; overview: Overview }) {
  const { graph, version, from } = source;
  const { value: [after, before] = [], error } = useLoad(() => {
    const versions = from === undefined ? [version] : [version, from];
    return Promise.all(
      versions.map((summaryVersion) =>
        fetchJson<SummaryResponse>(getGraphPath(graph), { query: { version: summaryVersion } }),
      ),
    );
  }, []);
  const formatTransition = (name: string, current: string) =>
    before && formatTotals(before)[name] !== current ? `${formatTotals(before)[name]} → ${current}` : current;
  return (
    <>
      <h2>{from === undefined ? `Version ${version}` : `Version ${from} → ${version}`}</h2>
      <ErrorMessage error={error} />
      {after && (
        <>
          <p class="name">
            {after.pass} by {after.actor}
            {after.message && `: ${after.message}`}
          </p>
          <DefinitionList
            pairs={Object.entries(formatTotals(after)).map(([name, current]) => [
              name,
              formatTransition(name, current),
            ])}
          />
          {formatJson(after.flops_assume) && (
            <small class="muted">FLOPs assume {formatJson(after.flops_assume)}.</small>
          )}
          <Section title="Results" isVisible={from !== undefined && from !== version}>
            <OutputComparison source={source} />
          </Section>
          <Operators before={before} after={after} />
        </>
      )}
      <Section title="Changes to scopes" isVisible={overview.scopeChanges.length}>
        <Differences differences={overview.scopeChanges} />
      </Section>
      <Section title="Keys" isVisible>
        <DefinitionList pairs={KEYS.filter(([keys]) => from !== undefined || keys !== 'n p')} />
      </Section>
    </>
  );
}
