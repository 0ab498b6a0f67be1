// The range and histogram of a node's weights.

import { fetchJson, getGraphPath } from '../api';
import { formatBytes, formatCount, formatNumber, truncateStart } from '../format';
import { useLoad } from '../hooks';
import type { Statistics } from '../responses';
import { DefinitionList, ErrorMessage } from '../widgets';
import type { NodeReference } from './scene';

function TensorStatistics({ tensor }: { tensor: Statistics }) {
  const { histogram, min, max, zeros, nans, infinities } = tensor;
  const maxBinCount = Math.max(...(histogram ?? []));
  const formatPercentage = (elementCount: number) =>
    `${formatCount(elementCount)} (${formatNumber((100 * elementCount) / tensor.count, 2)}%)`;
  const pairs: [string, string | false | 0 | undefined][] = [
    ['size', `${formatCount(tensor.count)} × ${tensor.dtype}, ${formatBytes(tensor.bytes)}`],
    ['mean', histogram && formatNumber(tensor.mean)],
    ['deviation', histogram && formatNumber(tensor.deviation)],
    ['zeros', zeros && formatPercentage(zeros)],
    ['NaN', nans && formatPercentage(nans)],
    ['infinite', infinities && formatPercentage(infinities)],
  ];
  return (
    <>
      {histogram && (
        <>
          <div class="histogram" role="img" aria-label="Histogram">
            {[...histogram.entries()].map(([bin, binCount]) => (
              <span
                key={bin}
                title={formatCount(binCount)}
                style={{ height: binCount && `max(2px, ${(100 * binCount) / maxBinCount}%)` }}
              />
            ))}
          </div>
          <div class="row spread muted">
            <span>min {formatNumber(min)}</span>
            <span>max {formatNumber(max)}</span>
          </div>
        </>
      )}
      <DefinitionList pairs={pairs.filter(([, value]) => value)} />
    </>
  );
}

export function Weights({ graph, version, owner }: { graph: string; version: number; owner: NodeReference }) {
  const { value, error, isBusy } = useLoad(
    (signal) =>
      fetchJson<{ tensors: Statistics[] }>(getGraphPath(graph, `/nodes/${owner.id}/statistics`), {
        query: { version },
        signal,
      }),
    [version, owner.id],
  );
  return (
    <figure class="weights">
      <figcaption>{truncateStart(owner.label, 44)}</figcaption>
      {isBusy && <progress aria-label="Reading the weights" />}
      <ErrorMessage error={error} />
      {value?.tensors.map((tensor) => (
        <TensorStatistics key={tensor} tensor={tensor} />
      ))}
    </figure>
  );
}
