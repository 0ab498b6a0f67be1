// Partitions selected or dropped files into upload groups, each of which is submitted in one request.
import { downloadZip } from 'client-zip';

export interface UploadGroup {
  label: string;
  files: File[];
  isDirectory?: boolean;
}

const MODEL_EXTENSION = /\.(onnx|json|tar|tar\.gz|tgz|zip|om|air|txt)$/i;

export const deriveGraphName = ({ label }: UploadGroup) =>
  label
    .replace(MODEL_EXTENSION, '')
    .replace(/[^\w.-]+/g, '_')
    .slice(0, 128);

export const buildUploadBody = async ({ files, isDirectory }: UploadGroup) =>
  isDirectory || files.length > 1 ? downloadZip(files).blob() : files[0];

// Each file forms its own group, except that the stages of a GraphEngine dump form one, as does a single ONNX file with
// its external data.
export function groupFiles(files: File[]): UploadGroup[] {
  if (files.filter(({ name }) => name.startsWith('ge_proto_')).length > 1) return [{ label: 'dump', files }];
  const onnxFiles = files.filter(({ name }) => name.endsWith('.onnx'));
  const dataFiles = onnxFiles.length === 1 ? files.filter(({ name }) => !MODEL_EXTENSION.test(name)) : [];
  return files
    .filter((file) => !dataFiles.includes(file))
    .map((file) => ({ label: file.name, files: file === onnxFiles[0] ? [file, ...dataFiles] : [file] }));
}

// The name of each returned File is its relative path.
async function readFilesRecursively(entry: FileSystemEntry): Promise<File[]> {
  if (entry.isFile) {
    const file = await new Promise<File>((resolve, reject) => (entry as FileSystemFileEntry).file(resolve, reject));
    return [new File([file], entry.fullPath.slice(1))];
  }
  const reader = (entry as FileSystemDirectoryEntry).createReader();
  const fileLists: File[][] = [];
  for (;;) {
    const batch = await new Promise<FileSystemEntry[]>((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return fileLists.flat();
    fileLists.push(...(await Promise.all(batch.map(readFilesRecursively))));
  }
}

export async function groupDroppedFiles({ items, files }: DataTransfer): Promise<UploadGroup[]> {
  const directories = [...items]
    .flatMap((item) => item.webkitGetAsEntry() ?? [])
    .filter(({ isDirectory }) => isDirectory);
  const fileGroups = groupFiles([...files].filter((file) => !directories.some(({ name }) => name === file.name)));
  const directoryGroups = directories.map(async (directory) => ({
    label: directory.name,
    files: await readFilesRecursively(directory),
    isDirectory: true,
  }));
  return [...fileGroups, ...(await Promise.all(directoryGroups))];
}
