// The main thread's client of the worker.
import { credentials } from '../api';
import type { WorkerMethods } from './scene';

export class WorkerClient {
  readonly #worker = new Worker(new URL('worker.js', import.meta.url), { type: 'module' });
  readonly #failure = new Promise<never>((_, reject) => {
    this.#worker.onerror = () => reject(new Error('the layout worker (worker.js) failed to start'));
  });
  #queue: Promise<unknown> = Promise.resolve();

  // Requests are queued here instead of in the worker, so that an aborted request is never sent.
  call<Name extends keyof WorkerMethods>(
    name: Name,
    argument: Parameters<WorkerMethods[Name]>[0],
    signal?: AbortSignal,
  ) {
    const response = this.#queue.then(() => {
      signal?.throwIfAborted();
      return Promise.race([this.#sendMessage(name, argument), this.#failure]);
    });
    this.#queue = response.catch(() => {});
    return response as Promise<Awaited<ReturnType<WorkerMethods[Name]>>>;
  }

  #sendMessage(name: string, argument: unknown): Promise<unknown> {
    const { port1, port2 } = new MessageChannel();
    this.#worker.postMessage([name, argument], [port2]);
    return new Promise((resolve, reject) => {
      port1.onmessage = ({ data: { value, error } }) => {
        port1.close();
        if (error?.status === 401) credentials.onUnauthorized();
        if (error) reject(new Error(error.message));
        else resolve(value);
      };
    });
  }

  terminate(): void {
    this.#worker.terminate();
  }
}
