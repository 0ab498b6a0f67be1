// Incremental node search.
import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import { formatCount, truncateStart } from '../format';
import { useKeys, useLoad } from '../hooks';
import type { WorkerClient } from './worker-client';

interface Props {
  client: WorkerClient;
  onChoose(id: number): void;
  onLeave(): void;
}

export function Search({ client, onChoose, onLeave }: Props) {
  const input = useRef<HTMLInputElement>(null);
  const [text, setText] = useState('');
  const [activeIndex, setActiveIndex] = useState(0);
  const [isFocused, setIsFocused] = useState(false);
  const { value: { matches = [], total = 0 } = {}, isBusy } = useLoad(
    (signal) => client.call('searchNodes', text, signal),
    [text],
  );
  const isListOpen = isFocused && text.trim() !== '';
  useKeys({ '/': () => input.current?.select() });
  useLayoutEffect(() => {
    document.getElementById(`found-${activeIndex}`)?.scrollIntoView({ block: 'nearest' });
  }, [activeIndex]);

  // Searches again, since `matches` can be stale when Enter is pressed.
  async function chooseMatch(): Promise<void> {
    const match = (await client.call('searchNodes', input.current?.value ?? '')).matches[activeIndex];
    if (match) onChoose(match.id);
  }

  function onKeyDown(event: KeyboardEvent): void {
    const step = { ArrowDown: 1, ArrowUp: matches.length - 1 }[event.key];
    if (step && matches.length) setActiveIndex((activeIndex + step) % matches.length);
    else if (event.key === 'Enter') chooseMatch();
    else if (event.key === 'Escape') onLeave();
    else return;
    event.preventDefault();
  }

  return (
    <div class="search">
      <input
        ref={input}
        role="combobox"
        aria-label="Find a node"
        aria-expanded={isListOpen}
        aria-controls="found"
        aria-activedescendant={isListOpen ? `found-${activeIndex}` : undefined}
        placeholder="Find a node or tensor"
        value={text}
        onInput={(event) => {
          setText(event.currentTarget.value);
          setActiveIndex(0);
        }}
        onFocus={() => setIsFocused(true)}
        onBlur={() => setIsFocused(false)}
        onKeyDown={onKeyDown}
      />
      {isListOpen && (
        <div class="card found" id="found" role="listbox" tabIndex={-1}>
          {matches.map(({ id, label, op }, index) => (
            <div
              key={id}
              id={`found-${index}`}
              role="option"
              tabIndex={-1}
              aria-selected={index === activeIndex}
              onMouseDown={(event) => {
                event.preventDefault();
                onChoose(id);
              }}
            >
              <span>{truncateStart(label, 60)}</span> <span class="muted">{op}</span>
            </div>
          ))}
          {!isBusy && (
            <p class="muted">
              {total > matches.length ? `${matches.length} of ${formatCount(total)}` : total || 'None'} found
            </p>
          )}
        </div>
      )}
    </div>
  );
}
