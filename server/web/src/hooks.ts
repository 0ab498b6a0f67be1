// Hooks for asynchronous loads, user actions and keyboard shortcuts.
import { createContext } from 'preact';
import { useLayoutEffect, useState } from 'preact/hooks';

export const CanWriteContext = createContext(false);

interface LoadState<Value> {
  value?: Value;
  error?: Error;
  isBusy: boolean;
}

// Calls `load` whenever `dependencies` change, and aborts the previous call. The previous value is kept until the next
// one arrives.
export function useLoad<Value>(
  load: (signal: AbortSignal) => Promise<Value>,
  dependencies: unknown[],
): LoadState<Value> {
  const key = JSON.stringify(dependencies);
  const [state, setState] = useState<{ key?: string; value?: Value; error?: Error }>({});
  useLayoutEffect(() => {
    const controller = new AbortController();
    const storeResult = (result: typeof state) => controller.signal.aborted || setState({ key, ...result });
    load(controller.signal).then(
      (value) => storeResult({ value }),
      (error) => storeResult({ error }),
    );
    return () => controller.abort();
  }, [key]);
  return { value: state.value, error: state.key === key ? state.error : undefined, isBusy: state.key !== key };
}

// Tracks an asynchronous user action. startAction does nothing while an action is running.
export function useAction() {
  const [state, setState] = useState<{ isBusy: boolean; error?: Error }>({ isBusy: false });
  function startAction(action: () => Promise<unknown>): void {
    if (state.isBusy) return;
    setState({ isBusy: true });
    action().then(
      () => setState({ isBusy: false }),
      (error) => setState({ isBusy: false, error }),
    );
  }
  return { ...state, startAction };
}

// Registers single-key shortcuts, which are ignored while a form field has the focus.
export function useKeys(actions: Record<string, () => void>): void {
  useLayoutEffect(() => {
    function onKeyDown(event: KeyboardEvent): void {
      const isTyping = (event.target as Element).matches('input:not([type=checkbox]), textarea, select');
      if (isTyping || event.ctrlKey || event.metaKey || event.altKey || !actions[event.key]) return;
      event.preventDefault();
      actions[event.key]();
    }
    addEventListener('keydown', onKeyDown);
    return () => removeEventListener('keydown', onKeyDown);
  });
}
