// Steps through a diff's changes, from top to bottom.
import { formatCount, formatCountWithNoun } from '../format';
import { useKeys } from '../hooks';
import { getCurrentRoute, updateQuery } from '../route';
import { CHANGES, type Change, type Overview } from './scene';

interface Props {
  changes: Overview['changes'];
  selected?: string;
  skip?: string;
  onStep(id: number): void;
}

export function Stepper({ changes, selected, skip, onStep }: Props) {
  const skipped = skip?.split(' ') ?? [];
  const enabledChanges = changes.filter(([, change]) => !skipped.includes(change));
  const findChangeIndex = (key?: string) => enabledChanges.findIndex(([id]) => id === Number(key));
  const currentIndex = findChangeIndex(selected);
  // Key repeat can be faster than rendering, so the current index is read from the URL.
  function stepToChange(direction: 1 | -1): void {
    const from = findChangeIndex(getCurrentRoute().query.node);
    const next = enabledChanges.at(from < 0 ? Math.min(direction, 0) : (from + direction) % enabledChanges.length);
    if (next) onStep(next[0]);
  }
  const toggleSkipped = (kind: Change) =>
    updateQuery({ skip: CHANGES.filter((other) => skipped.includes(other) !== (other === kind)).join(' ') });
  useKeys({ n: () => stepToChange(1), p: () => stepToChange(-1) });
  if (!changes.length) return <div class="card stepper">No node differs.</div>;
  return (
    <div class="card stepper">
      <span class="row">
        <button type="button" title="Previous change (p)" onClick={() => stepToChange(-1)}>
          Previous
        </button>
        <button type="button" title="Next change (n)" onClick={() => stepToChange(1)}>
          Next
        </button>
      </span>
      <span class="muted" role="status">
        {currentIndex < 0
          ? formatCountWithNoun(enabledChanges.length, 'change')
          : `${formatCount(currentIndex + 1)} of ${formatCount(enabledChanges.length)}`}
      </span>
      {CHANGES.map((kind) => {
        const total = changes.filter(([, change]) => change === kind).length;
        return (
          total > 0 && (
            <label key={kind} class={`badge ${kind}`} title="Whether Next and Previous stop at this kind of change">
              <input type="checkbox" checked={!skipped.includes(kind)} onChange={() => toggleSkipped(kind)} />
              {formatCount(total)} {kind}
            </label>
          )
        );
      })}
    </div>
  );
}
