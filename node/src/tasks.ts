// Polls the crate's futures on the event loop.

import { performance } from "node:perf_hooks";
import { setImmediate, setInterval } from "node:timers";

import {
  Blocked,
  Busy,
  InvalidValue,
  KeelogError,
  NoSuchSession,
  Refused,
  StorageError,
} from "./errors.ts";
import { binding, type Failure, type Stream, type Task } from "./native.ts";

const ERROR_CLASSES: Record<string, typeof KeelogError> = {
  Blocked,
  Busy,
  InvalidValue,
  NoSuchSession,
  Refused,
  StorageError,
};

/** In milliseconds. A commit to a fast disk ends within this. */
const SPIN_TIMEOUT = 0.3;

/** By task id, the function that resumes its waiter. */
const waiters = new Map<number, () => void>();
const notifier = new binding.Notifier((id) => waiters.get(id)?.());
/** Referenced only while a task is pending, so a process with an idle log exits. */
const keepAlive = setInterval(() => {}, 2 ** 30).unref();
let lastId = 0;
let isSpinning = false;

function unwrapResult<T>(polled: [T] | Failure): T {
  if (Array.isArray(polled)) return polled[0];
  throw new (ERROR_CLASSES[polled.className] ?? KeelogError)(polled.code, polled.message);
}

/** For a task that never waits. */
export function getResult<T>(task: Task<T>): T {
  return unwrapResult(task.poll()!);
}

/** An abort cancels the task, and rejects with the signal's reason. */
export function waitFor<T>(task: Task<T>, signal?: AbortSignal): Promise<T> {
  return isSpinning || signal !== undefined ? waitForNotifier(task, signal) : spinFor(task);
}

/**
 * Polls `task` once in each iteration of the event loop, which runs its other callbacks as usual.
 * A loop that has gone to sleep wakes too slowly for a fast disk.
 */
function spinFor<T>(task: Task<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const deadline = performance.now() + SPIN_TIMEOUT;
    const poll = (): void => {
      isSpinning = false;
      try {
        const polled = task.poll();
        if (polled !== null) return resolve(unwrapResult(polled));
      } catch (error) {
        return reject(error);
      }
      if (performance.now() > deadline) return resolve(waitForNotifier(task));
      isSpinning = true;
      setImmediate(poll);
    };
    poll();
  });
}

async function waitForNotifier<T>(task: Task<T>, signal?: AbortSignal): Promise<T> {
  const id = (lastId = (lastId % 0xffffffff) + 1);
  const onAbort = (): void => waiters.get(id)?.();
  signal?.addEventListener("abort", onAbort);
  try {
    while (!signal?.aborted) {
      const polled = task.poll(notifier, id);
      if (polled !== null) return unwrapResult(polled);
      keepAlive.ref();
      await new Promise<void>((resolve) => waiters.set(id, resolve));
    }
    task.cancel();
    throw signal.reason;
  } finally {
    signal?.removeEventListener("abort", onAbort);
    waiters.delete(id);
    if (waiters.size === 0) keepAlive.unref();
  }
}

/** `open` is called at the first read. */
export async function* iterateStream<T>(
  open: () => Task<Stream>,
  decode: (json: string) => T,
  signal?: AbortSignal,
): AsyncGenerator<T, void, undefined> {
  const stream = await waitFor(open(), signal);
  try {
    for (let items; (items = await waitFor(stream.read(), signal)).length > 0;) {
      for (const item of items) {
        signal?.throwIfAborted();
        yield decode(item);
      }
      // A stream that always has items ready would otherwise starve timers and I/O.
      await new Promise(setImmediate);
    }
  } finally {
    stream.close();
  }
}
