// An open log.

import { fileURLToPath } from "node:url";

import { buildArgumentError, checkName, checkOptionNames, Refused } from "./errors.ts";
import { binding } from "./native.ts";
import { deliverOutcome } from "./outcome.ts";
import { recoverAll, type Recovered, type RecoverOptions } from "./recovery.ts";
import {
  decodeEntry,
  decodePlan,
  decodeRequest,
  decodeSessions,
  type Entry,
  type Plan,
  readHistory,
  type SessionInfo,
} from "./reports.ts";
import { Run } from "./run.ts";
import { iterateStream, waitFor } from "./tasks.ts";
import {
  buildCaller,
  formatKey,
  type Key,
  type LogHandle,
  type Tool,
  ToolDefinition,
  type ToolOptions,
} from "./tool.ts";
import type { AbortOptions, Event, Operation, ProviderRequest } from "./types.ts";
import { encodeJson, encodeValue } from "./values.ts";

export interface OpenOptions extends AbortOptions {
  /** Whether to create a log that does not exist. Default: true. */
  create?: boolean;
  /** How often one turn may retry a call. Default: 3. */
  maxRetries?: number;
  /** Milliseconds to wait for a stopped process that writes the files. Default: 30,000. */
  leaderTimeout?: number;
}

export interface RunOptions extends AbortOptions {
  /** Milliseconds to wait for the session's holder. Default: 0. */
  timeout?: number;
  /** A fingerprint of the workspace and tools, which recovery compares before a tool runs again. */
  environment?: unknown;
}

export interface SessionReadOptions extends AbortOptions {
  /** Default: 1. */
  fromSeq?: number;
}

export interface LogReadOptions extends AbortOptions {
  /** The position of the first event. Default: the start of the log. */
  from?: bigint;
}

/**
 * `note` records who settled the call, or why. `force` allows an error for a call that was taken
 * from a PostgreSQL worker, which may only be paused.
 */
export type Settlement = { note?: string; force?: boolean } & (
  | { result: unknown }
  | { error: unknown }
  | { unknown: true }
);

/** A log that is open for writing. Any number of threads and processes can open the same one. */
export class Log implements AsyncDisposable {
  readonly #handle: LogHandle;

  private constructor(handle: LogHandle) {
    this.#handle = handle;
  }

  /** @internal */
  static getHandle(log: Log): LogHandle {
    if (!(log instanceof Log))
      throw buildArgumentError("log must be the result of `await Log.open`");
    return log.#handle;
  }

  /** Opens or creates the log at `location`, a directory or a `postgres://` URL. */
  static async open(location: string | URL, options: OpenOptions = {}): Promise<Log> {
    checkOptionNames("Log.open", options, ["create", "maxRetries", "leaderTimeout", "signal"]);
    if (location instanceof URL) {
      location = location.protocol === "file:" ? fileURLToPath(location) : location.href;
    }
    options.signal?.throwIfAborted();
    const task = binding.openLog(checkName("location", location), options);
    return new Log({ native: await waitFor(task, options.signal), location });
  }

  /**
   * Makes `toolFunction` durable. With a `key` it has at most one effect for each key, wherever it
   * is called. With none it has to be called in a run.
   */
  tool<Args = Record<string, any>, Result = unknown>(
    toolFunction: (args: Args, operation: Operation<Args>) => Result,
    options: ToolOptions<Args, NoInfer<Awaited<Result>>>,
  ): Tool<Args, Awaited<Result>> {
    const definition = new ToolDefinition(this.#handle, toolFunction as never, options);
    const tool = async (args: Args, context?: unknown): Promise<unknown> => {
      const run = Run.getCurrent();
      if (run !== undefined) return run.execute(tool, args, context);
      if (!definition.isKeyed) {
        const remedy = "call it inside log.run or with run.execute, or give it a key";
        throw new Refused("no_current_run", `tool ${definition.name} needs a run; ${remedy}`);
      }
      const [call, caller] = [definition.prepareCall(args), buildCaller(context)];
      caller.signal?.throwIfAborted();
      return deliverOutcome(await definition.runKey(call, caller));
    };
    return definition.register(tool) as Tool<Args, Awaited<Result>>;
  }

  /** Starts the next run of `session`, and passes `callback` to its `use`. */
  async run<T>(
    session: string,
    callback: (run: Run) => T | PromiseLike<T>,
    options?: RunOptions,
  ): Promise<T> {
    return (await this.startRun(session, options)).use(callback);
  }

  /** Starts the next run of `session`. The caller has to end or leave it. */
  async startRun(session: string, options: RunOptions = {}): Promise<Run> {
    checkOptionNames("a run", options, ["timeout", "environment", "signal"]);
    const { timeout = 0, environment, signal } = options;
    const json = environment === undefined ? undefined : encodeJson("environment", environment);
    const task = this.#handle.native.acquireSession(checkName("session", session), timeout);
    const held = await waitFor(task, signal);
    return new Run(this.#handle, await waitFor(held.startRun(json)));
  }

  /** Retries, observes and resumes each interrupted session, as far as that is provably safe. */
  recoverAll(tools: Iterable<Tool>, options: RecoverOptions = {}): Promise<Recovered> {
    return recoverAll(this.#handle, tools, options);
  }

  /** Yields each unfinished session whose holder dies, until the log closes. */
  watchInterrupted({ signal }: AbortOptions = {}): AsyncGenerator<Plan, void> {
    return iterateStream(() => this.#handle.native.watchInterrupted(), decodePlan, signal);
  }

  /** Closes an open call with a result, with an error, or as unknown. */
  async settle(session: string, callId: string, settlement: Settlement): Promise<void> {
    const { note = "settled by the application", force = false, ...outcome } = settlement;
    const [[kind, value] = [], ...others] = Object.entries<unknown>(outcome);
    const isUnknown = kind === "unknown" && value === true;
    if (others.length > 0 || !(isUnknown || kind === "result" || kind === "error")) {
      throw buildArgumentError("give exactly one of { result }, { error } and { unknown: true }");
    }
    const names = [checkName("session", session), checkName("callId", callId)] as const;
    const json = isUnknown ? undefined : encodeValue(kind, value);
    await waitFor(this.#handle.native.settle(...names, json, kind === "error", force, note));
  }

  /** Whether acknowledged events may be lost, and the unfinished sessions with no live holder. */
  async status(): Promise<{ hasGap: boolean; interrupted: Plan[] }> {
    const [hasGap, plans] = await waitFor(this.#handle.native.getStatus());
    return { hasGap, interrupted: plans.map(decodePlan) };
  }

  /** Takes responsibility for what a gap may have lost, so that tools can run again. */
  async acceptGap(note: string): Promise<void> {
    await waitFor(this.#handle.native.acceptGap(checkName("note", note)));
  }

  /** Every session except those of keys, oldest first. */
  async sessions(): Promise<SessionInfo[]> {
    return decodeSessions(await waitFor(this.#handle.native.listSessions()));
  }

  /** The events to show the model. */
  history(session: string): Promise<Event[]> {
    return readHistory(this.#handle.native, session);
  }

  /** The history as the next request to a provider. */
  async historyAs<Request = Record<string, unknown>>(
    session: string,
    format: string,
  ): Promise<ProviderRequest<Request>> {
    const names = [checkName("session", session), checkName("format", format)] as const;
    return decodeRequest(await waitFor(this.#handle.native.readHistoryAs(...names)));
  }

  /** The stored events of `session`. */
  events(session: string, options: SessionReadOptions = {}): AsyncGenerator<Event, void> {
    return this.#iterateSession(session, options, false);
  }

  /** The same, and then each new one once it is durable, until the log closes. */
  follow(session: string, options: SessionReadOptions = {}): AsyncGenerator<Event, void> {
    return this.#iterateSession(session, options, true);
  }

  /** The stored events of every session, in the order of their appends. */
  allEvents({ from = 0n, signal }: LogReadOptions = {}): AsyncGenerator<Entry, void> {
    return iterateStream(() => this.#handle.native.readAll(from, false), decodeEntry, signal);
  }

  /** The same, and then each new one once it is durable, until the log closes. */
  followAll({ from = 0n, signal }: LogReadOptions = {}): AsyncGenerator<Entry, void> {
    return iterateStream(() => this.#handle.native.readAll(from, true), decodeEntry, signal);
  }

  #iterateSession(session: string, { fromSeq = 1, signal }: SessionReadOptions, follow: boolean) {
    const open = () =>
      this.#handle.native.readSession(checkName("session", session), fromSeq, follow);
    return iterateStream(open, (json) => decodeEntry(json).event, signal);
  }

  /** Replaces the history up to the `seq` `through` with `content`. The events stay in the log. */
  async summarize(session: string, through: number, content: unknown): Promise<void> {
    const json = encodeJson("content", content);
    await waitFor(this.#handle.native.summarize(checkName("session", session), through, json));
  }

  /** Deletes a session. One with an open or paused call needs `force`. */
  async delete(session: string, { force = false } = {}): Promise<void> {
    await waitFor(this.#handle.native.delete(checkName("session", session), force));
  }

  /** Deletes a key, whose tool can then run again. */
  async deleteKey(tool: string, key: Key, options?: { force?: boolean }): Promise<void> {
    await this.delete(
      binding.getKeySession(checkName("tool", tool), formatKey(tool, key)),
      options,
    );
  }

  /** Deletes the finished sessions whose last event is before `time`, and returns their names. */
  async deleteEndedBefore(time: Date): Promise<string[]> {
    return waitFor(this.#handle.native.deleteEndedBefore(time.getTime()));
  }

  /** Syncs and closes the log. Its iterators end, and later writes throw a `StorageError`. */
  async close(): Promise<void> {
    await waitFor(this.#handle.native.close());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
