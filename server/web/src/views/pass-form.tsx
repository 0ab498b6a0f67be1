// A form that runs a pass. Its fields are generated from /v1/passes.
import { useState } from 'preact/hooks';
import { fetchAllPages, fetchJson, getGraphPath } from '../api';
import { formatJson } from '../format';
import { useAction, useLoad } from '../hooks';
import type { Fields, Json, Param, Pass, Pipeline, Run } from '../responses';
import { ErrorMessage, Select } from '../widgets';
import { RunReport } from './report';

function ParamInput({ param }: { param: Param }) {
  const { name, type, choices, required } = param;
  const attributes = { name, required, id: `param-${name}` };
  const defaultValue = param.default === undefined ? undefined : formatJson(param.default);
  if (type === 'boolean')
    return <input id={attributes.id} name={name} type="checkbox" defaultChecked={param.default === true} />;
  if (type === 'integer')
    return <input {...attributes} type="number" min={param.minimum} max={param.maximum} placeholder={defaultValue} />;
  if (type === 'number') return <input {...attributes} type="number" min={0} step="any" />;
  if (choices)
    return (
      <select {...attributes} multiple={type === 'array'}>
        {type === 'string' && <option value="">{defaultValue && `${defaultValue} (default)`}</option>}
        {choices.map((choice) => (
          <option key={choice}>{choice}</option>
        ))}
      </select>
    );
  if (type === 'string') return <input {...attributes} placeholder={defaultValue} />;
  const hint = type === 'object' ? '{"key": value}' : 'a, b, c or JSON';
  return <textarea {...attributes} rows={1} spellcheck={false} placeholder={defaultValue ?? hint} />;
}

// Returns undefined if the field is empty or, for a checkbox, has its default value.
function parseField({ name, type, choices, default: defaultValue }: Param, form: FormData): Json | undefined {
  if (type === 'boolean') return form.has(name) === (defaultValue === true) ? undefined : form.has(name);
  const text = String(form.get(name) ?? '').trim();
  if (!text) return undefined;
  if (type === 'integer' || type === 'number') return Number(text);
  if (type === 'string') return text;
  if (choices) return form.getAll(name).map(String);
  if (type !== 'object' && !/^[[{"]/.test(text))
    return text
      .split(/\s*[,\n]\s*/)
      .filter(Boolean)
      .map((item) => (type === 'nodes' && /^\d+$/.test(item) ? Number(item) : item));
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`${name}: invalid JSON: ${(error as Error).message}`);
  }
}

function parseParams(pass: Pass, form: FormData): Fields {
  const entries = pass.params.map((param) => [param.name, parseField(param, form)]);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

async function pollRun(id: number, onUpdate: (run: Run & { id: number }) => void): Promise<void> {
  for (let delayMs = 20; ; delayMs = Math.min(1.5 * delayMs, 500)) {
    const run = await fetchJson<Run>(`runs/${id}`);
    onUpdate({ ...run, id });
    if (run.status !== 'running') return;
    await new Promise((resolve) => setTimeout(resolve, delayMs));
  }
}

// A stored pipeline is listed as a pass without parameters.
async function fetchPassChoices(): Promise<(Pass & { pipeline?: string })[]> {
  const [{ passes }, pipelines] = await Promise.all([
    fetchJson<{ passes: Pass[] }>('passes'),
    fetchAllPages<Pipeline>('pipelines', 'pipelines'),
  ]);
  const stored = pipelines.map(({ name, version, message }) => ({
    name: `pipeline ${name}`,
    summary: `Version ${version} of a stored pipeline${message ? `: ${message}` : '.'}`,
    params: [],
    pipeline: `${name}@${version}`,
  }));
  return [...passes, ...stored];
}

function Fieldset({ pass }: { pass: Pass }) {
  return (
    <>
      <p class="muted">{pass.summary}</p>
      {pass.params.map((param) => (
        <div key={`${pass.name} ${param.name}`} class={param.type === 'boolean' ? 'field flag' : 'field'}>
          <label for={`param-${param.name}`}>{param.name}</label>
          <ParamInput param={param} />
          <small class="muted">{param.summary}</small>
        </div>
      ))}
    </>
  );
}

export function PassForm({ graph, head, onRun }: { graph: string; head: number; onRun(): void }) {
  const passesLoad = useLoad(fetchPassChoices, []);
  const [passName, setPassName] = useState('simplify');
  const [message, setMessage] = useState('');
  const [run, setRun] = useState<Run & { id: number }>();
  const action = useAction();
  const passes = passesLoad.value ?? [];
  const pass = passes.find(({ name }) => name === passName);
  if (!pass) return <ErrorMessage error={passesLoad.error} />;

  const submitRun = async (form: FormData, dry_run: boolean) => {
    setRun(undefined);
    const passFields = pass.pipeline
      ? { pipeline: pass.pipeline }
      : { passes: [{ name: pass.name, params: parseParams(pass, form) }] };
    const body = { ...passFields, dry_run, expect_version: head, message: message || undefined };
    const headers = { Prefer: 'respond-async' };
    const started = await fetchJson<{ run: number }>(getGraphPath(graph, '/passes'), { body, headers });
    await pollRun(started.run, setRun);
  };
  // Errors are ignored: the run may have ended already, and pollRun reports its final status.
  const cancelRun = () => fetchJson(`runs/${run?.id}/cancel`, { body: {} }).catch(() => {});

  return (
    <form
      class="card stack"
      aria-label="Run a pass"
      onSubmit={(event) => {
        event.preventDefault();
        const form = new FormData(event.currentTarget);
        action.startAction(() => submitRun(form, event.submitter?.id === 'dry-run').finally(onRun));
      }}
    >
      <div class="row spread">
        <h2>Run on v{head}</h2>
        <Select label="Pass" value={passName} options={passes.map(({ name }) => name)} onChange={setPassName} />
      </div>
      <Fieldset pass={pass} />
      <label class="field">
        Message
        <input
          value={message}
          placeholder="Stored with the version"
          onInput={(event) => setMessage(event.currentTarget.value)}
        />
      </label>
      <div class="row">
        <button type="submit" class="primary" aria-disabled={action.isBusy}>
          Run
        </button>
        <button type="submit" id="dry-run" aria-disabled={action.isBusy}>
          Dry run
        </button>
        {action.isBusy && run?.status === 'running' && (
          <button type="button" onClick={cancelRun}>
            Cancel
          </button>
        )}
      </div>
      <ErrorMessage error={action.error} />
      <div role="status">{run && !action.error && <RunReport graph={graph} run={run} />}</div>
    </form>
  );
}
