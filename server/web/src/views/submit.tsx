// Uploads files that are dropped anywhere on the page or selected in a file dialog.
import { useContext, useEffect, useState } from 'preact/hooks';
import { getGraphPath, uploadFile } from '../api';
import { formatBytes, formatCountWithNoun } from '../format';
import { CanWriteContext, useLoad } from '../hooks';
import { links } from '../route';
import { ErrorMessage } from '../widgets';
import { buildUploadBody, deriveGraphName, groupDroppedFiles, groupFiles, type UploadGroup } from './upload-groups';

interface Props {
  graph?: string; // if given, files become its next versions
  existingNames: string[]; // the names of graphs that exist
  onSubmitted(): void;
}

interface SubmitResponse {
  graph: string;
  version: number;
  nodes: number;
  changed: boolean;
}

interface UploadProps extends Pick<Props, 'onSubmitted'> {
  group: UploadGroup;
  name: string;
  isNew: boolean;
}

function Upload({ group, name, isNew, onSubmitted }: UploadProps) {
  const [progress, setProgress] = useState(0);
  const { value, error, isBusy } = useLoad(async () => {
    const body = await buildUploadBody(group);
    return uploadFile<SubmitResponse>(
      getGraphPath(name),
      { expect_version: isNew ? 0 : undefined },
      body,
      setProgress,
    ).finally(onSubmitted);
  }, []);
  return (
    <>
      {isBusy && <progress aria-label={`Uploading ${group.label}`} value={progress} />}
      {isBusy && <span class="muted">{progress < 1 ? `${Math.floor(100 * progress)}%` : 'Storing…'}</span>}
      {value && (
        <a href={links.drawing(value.graph, { version: value.version })}>
          {value.changed ? 'Stored as' : 'The same as'} version {value.version} of {value.graph},{' '}
          {formatCountWithNoun(value.nodes, 'node')}
        </a>
      )}
      <ErrorMessage error={error} />
    </>
  );
}

// Asks for confirmation if the derived name belongs to an existing graph, since the file would become its head.
function Submission({ group, graph, existingNames, onSubmitted }: Props & { group: UploadGroup }) {
  const [name, setName] = useState(graph ?? deriveGraphName(group));
  const isNew = !existingNames.includes(name);
  const [isConfirmed, setIsConfirmed] = useState(isNew || graph !== undefined);
  return (
    <li class="row">
      <strong>{group.label}</strong>
      <span class="muted">{formatBytes(group.files.reduce((sum, file) => sum + file.size, 0))}</span>
      {isConfirmed ? (
        <Upload group={group} name={name} isNew={isNew} onSubmitted={onSubmitted} />
      ) : (
        <form
          class="row"
          onSubmit={(event) => {
            event.preventDefault();
            setIsConfirmed(true);
          }}
        >
          <input
            aria-label="The graph's name"
            required
            value={name}
            onInput={(event) => setName(event.currentTarget.value)}
          />
          <button type="submit">{isNew ? 'Submit as a new graph' : 'Add as the next version of this graph'}</button>
        </form>
      )}
    </li>
  );
}

// Calls `onDrop` for dropped files. Returns whether files are being dragged over the window.
function useDrop(onDrop: (groups: UploadGroup[]) => void): boolean {
  const [isDragging, setIsDragging] = useState(false);
  useEffect(() => {
    const types = ['dragover', 'dragleave', 'drop'] as const;
    function onDrag(event: DragEvent): void {
      if (!event.dataTransfer?.types.includes('Files')) return;
      event.preventDefault();
      setIsDragging(event.type === 'dragover');
      if (event.type === 'drop') groupDroppedFiles(event.dataTransfer).then(onDrop);
    }
    for (const type of types) addEventListener(type, onDrag);
    return () => {
      for (const type of types) removeEventListener(type, onDrag);
    };
  }, []);
  return isDragging;
}

function DropZone(props: Props) {
  const [uploads, setUploads] = useState<UploadGroup[]>([]);
  const addUploads = (groups: UploadGroup[]) => setUploads((previous) => [...previous, ...groups]);
  const isDragging = useDrop(addUploads);
  return (
    <section aria-label="Submit">
      <label class={isDragging ? 'drop dragging' : 'drop'}>
        <input
          type="file"
          multiple
          onChange={({ currentTarget }) => {
            addUploads(groupFiles([...(currentTarget.files ?? [])]));
            currentTarget.value = '';
          }}
        />
        <strong>{props.graph ? 'Drop a file for the next version' : 'Drop a model here'}, or choose one</strong>
        <span class="muted">
          ONNX with any external data, a JSON graph, GraphEngine's files, a directory, a tar or a zip
        </span>
      </label>
      <ul class="uploads" aria-live="polite">
        {uploads.map((group) => (
          <Submission key={group} group={group} {...props} />
        ))}
      </ul>
    </section>
  );
}

export const Submit = (props: Props) => (useContext(CanWriteContext) ? <DropZone {...props} /> : null);
