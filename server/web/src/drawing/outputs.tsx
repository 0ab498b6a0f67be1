// Calls the compare route on request, and shows whether both versions of a diff compute the same outputs.
import { useState } from 'preact/hooks';
import { fetchJson, getGraphPath } from '../api';
import { formatNumber } from '../format';
import { useAction } from '../hooks';
import type { Comparison } from '../responses';
import { getLinkWithQuery } from '../route';
import { DefinitionList, ErrorMessage } from '../widgets';
import type { GraphSource } from './scene';

export function OutputComparison({ source: { graph, from, version } }: { source: GraphSource }) {
  const [comparison, setComparison] = useState<Comparison>();
  const action = useAction();
  const compareVersions = async () =>
    setComparison(await fetchJson(getGraphPath(graph, '/compare'), { body: { from, to: version } }));
  if (!comparison)
    return (
      <div class="row">
        <button type="button" aria-disabled={action.isBusy} onClick={() => action.startAction(compareVersions)}>
          Run both and compare
        </button>
        <ErrorMessage error={action.error} />
      </div>
    );
  const { verdict, reason, outputs = [], first_divergence: firstDivergence } = comparison;
  return (
    <div class="stack" role="status">
      <p>
        <span class={`badge ${verdict === 'equal' ? 'added' : 'removed'}`}>{verdict}</span> {reason}{' '}
        {comparison.interface?.join('; ')}
      </p>
      <DefinitionList
        pairs={outputs.map(({ name, error = 0, mismatch }) => [
          name,
          mismatch ?? `relative error ${formatNumber(error, 2)}`,
        ])}
      />
      {firstDivergence && (
        <a href={getLinkWithQuery({ node: firstDivergence.node })}>They first differ at {firstDivergence.name}</a>
      )}
    </div>
  );
}
