// The progress of a run, and its report once it has ended.

import { formatBytes, formatCount, formatCountWithNoun, formatFlops, formatJson, truncateEnd } from '../format';
import type { Remark, Report, Run, Totals } from '../responses';
import { links } from '../route';
import { DefinitionList, ErrorMessage, usePagination } from '../widgets';

const TOTALS: [string, (totals: Totals) => string][] = [
  ['operators', (totals) => formatCount(totals.operator_count)],
  ['weights', (totals) => formatBytes(totals.weight_bytes)],
  ['FLOPs', formatFlops],
];

function Remarks({ graph, notes }: { graph: string; notes: Remark[] }) {
  const [visible, moreButton] = usePagination(notes, 20);
  return (
    <details>
      <summary>{formatCountWithNoun(notes.length, 'note')}</summary>
      <ul>
        {visible.map((remark) => (
          <li key={remark}>
            {remark.node && <a href={links.drawing(graph, { node: remark.node })}>{remark.name}</a>} {remark.reason}
          </li>
        ))}
      </ul>
      {moreButton}
    </details>
  );
}

function Step({ graph, step, isDryRun }: { graph: string; step: Report['passes'][number]; isDryRun: boolean }) {
  const { name, changed, version, stats, notes } = step;
  return (
    <>
      <strong>
        {!changed && `${name} changes nothing.`}
        {changed && isDryRun && `${name} would change the graph.`}
        {changed && !isDryRun && (
          <a href={links.diff(graph, { to: version })}>
            {name} made version {version}.
          </a>
        )}
      </strong>
      <DefinitionList pairs={Object.entries(stats).map(([key, value]) => [key, truncateEnd(formatJson(value), 600)])} />
      {notes.length > 0 && <Remarks graph={graph} notes={notes} />}
    </>
  );
}

export function RunReport({ graph, run: { status, progress, report, error } }: { graph: string; run: Run }) {
  if (status === 'running')
    return (
      <p class="row">
        <progress aria-label="Running" />
        {progress && `${progress.pass}, step ${progress.step} of ${progress.steps}`}
      </p>
    );
  if (status === 'cancelled') return <p>Cancelled. Nothing has changed.</p>;
  if (status === 'failed' || !report) return <ErrorMessage error={new Error(error ?? status)} />;
  const { before, after, passes } = report;
  return (
    <div class="stack report">
      {passes.map((step) => (
        <Step key={step} graph={graph} step={step} isDryRun={status === 'dry-run'} />
      ))}
      {before && after && (
        <DefinitionList
          pairs={TOTALS.map(([name, formatTotal]) => [name, `${formatTotal(before)} → ${formatTotal(after)}`])}
        />
      )}
    </div>
  );
}
