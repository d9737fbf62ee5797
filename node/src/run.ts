// A run, and the calls that a model asks for in it.

import { AsyncLocalStorage } from "node:async_hooks";
import { randomUUID } from "node:crypto";

import {
  buildUnknownError,
  type Caller,
  convertOperation,
  decodeArguments,
  runAttempt,
} from "./actions.ts";
import { buildArgumentError, checkName, OutcomeUnknown } from "./errors.ts";
import type * as native from "./native.ts";
import { buildOutcome, deliverOutcome } from "./outcome.ts";
import { decodeRequest, readHistory } from "./reports.ts";
import { waitFor } from "./tasks.ts";
import { buildCaller, type LogHandle, type Tool, ToolDefinition } from "./tool.ts";
import type { Event, ProviderRequest } from "./types.ts";
import { encodeJson } from "./values.ts";

export type RunStatus = "completed" | "failed" | "cancelled";

const currentRun = new AsyncLocalStorage<Run>();

/** One attempt at a turn. It holds its session until it ends or is left. */
export class Run implements Disposable {
  readonly name: string;
  readonly session: string;
  readonly #log: LogHandle;
  readonly #native: native.Run;
  /** Each of these shares the session's lease. */
  readonly #undispatchedCalls = new Set<native.Call>();
  #isOpen = true;

  /** @internal */
  constructor(log: LogHandle, run: native.Run) {
    this.name = run.name;
    this.session = run.session;
    this.#log = log;
    this.#native = run;
  }

  /** @internal A timer that was set in a run can outlive it. */
  static getCurrent(): Run | undefined {
    const run = currentRun.getStore();
    return run !== undefined && run.#isOpen ? run : undefined;
  }

  /**
   * Calls `callback`, in which a tool records itself in this run. Then ends the run as `completed`,
   * or after an error as `failed` or `cancelled`, unless `callback` has ended or left it.
   */
  async use<T>(callback: (run: Run) => T | PromiseLike<T>): Promise<T> {
    try {
      const result = await currentRun.run(this, callback, this);
      if (this.#isOpen) await this.end("completed");
      return result;
    } catch (error) {
      const status = error instanceof Error && error.name === "AbortError" ? "cancelled" : "failed";
      // A failure to end the run must not hide `error`. The run is then interrupted.
      if (this.#isOpen) await this.end(status).catch(() => {});
      throw error;
    } finally {
      this.leave();
    }
  }

  /** This and the next five methods resolve with the event's `seq`, once it is durable. */
  systemMessage(content: unknown): Promise<number> {
    return this.#appendMessage("system", content);
  }

  userMessage(content: unknown): Promise<number> {
    return this.#appendMessage("user", content);
  }

  /** What the model said on its way to an answer. Recovery trims it if nothing follows it. */
  assistantMessage(content: unknown): Promise<number> {
    return this.#appendMessage("assistant", content);
  }

  thinking(content: unknown): Promise<number> {
    return this.#appendMessage("thinking", content);
  }

  /** The model's finished answer. */
  reply(content: unknown): Promise<number> {
    return this.#appendMessage("reply", content);
  }

  /** An event of the application's own, which the model never sees. */
  async custom(kind: string, data: unknown): Promise<number> {
    return waitFor(this.#native.appendCustom(checkName("kind", kind), encodeJson("data", data)));
  }

  async #appendMessage(kind: string, content: unknown): Promise<number> {
    return waitFor(this.#native.appendMessage(kind, encodeJson("content", content)));
  }

  /** Records a provider's reply or messages as one batch, and returns the calls to run. */
  async appendAs(format: string, messages: unknown): Promise<Call[]> {
    const json = encodeJson("messages", messages);
    const calls = await waitFor(this.#native.appendAs(checkName("format", format), json));
    for (const call of calls) {
      if (this.#isOpen) this.#undispatchedCalls.add(call);
      else call.close();
    }
    return calls.map((call) => new Call(this.#log, this.session, call, this.#undispatchedCalls));
  }

  /** The events to show the model. */
  history(): Promise<Event[]> {
    return readHistory(this.#log.native, this.session);
  }

  /** The history as the next request to a provider. */
  async historyAs<Request = Record<string, unknown>>(
    format: string,
  ): Promise<ProviderRequest<Request>> {
    return decodeRequest(await waitFor(this.#native.readHistoryAs(checkName("format", format))));
  }

  /** Runs `tool` between a durable dispatch and a durable result. */
  async execute<Args, Result>(
    tool: Tool<Args, Result>,
    args: Args,
    context?: unknown,
  ): Promise<Result> {
    const [definition, caller] = [ToolDefinition.get(tool), buildCaller(context)];
    definition.checkLog(this.#log);
    const call = definition.prepareCall(args);
    caller.signal?.throwIfAborted();
    const callId = `call_${randomUUID()}`;
    const dispatch = this.#native.dispatch(callId, definition.name, call.args, getMode(definition));
    return (await runDispatched(dispatch, definition, this.session, caller)) as Result;
  }

  /** Ends the run, and releases the session. `completed` is refused while a call has no result. */
  async end(status: RunStatus = "completed"): Promise<void> {
    await waitFor(this.#native.end(checkName("status", status)));
    await waitFor(this.#release());
  }

  /** Releases the session, and leaves the run unfinished, for example to wait for an approval. */
  leave(): void {
    if (this.#isOpen) this.#release();
  }

  #release(): native.Task<void> {
    this.#isOpen = false;
    for (const call of this.#undispatchedCalls) call.close();
    this.#undispatchedCalls.clear();
    return this.#native.close();
  }

  /** The same as `leave`. */
  [Symbol.dispose](): void {
    this.leave();
  }
}

/** A recorded call whose tool has not started. */
export class Call {
  readonly id: string;
  readonly tool: string;
  /** The arguments, parsed if the model sent them as a string of JSON. */
  readonly args: unknown;
  readonly #log: LogHandle;
  readonly #session: string;
  readonly #native: native.Call;
  readonly #undispatchedCalls: Set<native.Call>;

  /** @internal */
  constructor(log: LogHandle, session: string, call: native.Call, undispatched: Set<native.Call>) {
    this.id = call.id;
    this.tool = call.tool;
    this.args = decodeArguments(call.args);
    this.#log = log;
    this.#session = session;
    this.#native = call;
    this.#undispatchedCalls = undispatched;
  }

  /** Runs `tool`, which must have this call's name. A call with invalid arguments is denied. */
  async execute<Result>(tool: Tool<never, Result>, context?: unknown): Promise<Result> {
    const [definition, caller] = [ToolDefinition.get(tool), buildCaller(context)];
    definition.checkLog(this.#log);
    if (definition.name !== this.tool) {
      throw buildArgumentError(
        `the call is to ${JSON.stringify(this.tool)}, not ${definition.name}`,
      );
    }
    caller.signal?.throwIfAborted();
    try {
      definition.prepareCall(decodeArguments(this.#native.args));
    } catch (error) {
      await this.deny(String(error));
      throw error;
    }
    this.#undispatchedCalls.delete(this.#native);
    const dispatch = this.#native.dispatch(getMode(definition));
    return (await runDispatched(dispatch, definition, this.#session, caller)) as Result;
  }

  /** Tells the model that the call never ran, and the `reason`. */
  async deny(reason = ""): Promise<void> {
    const denial = this.#native.deny(reason);
    this.#undispatchedCalls.delete(this.#native);
    await waitFor(denial);
  }
}

/** The outer call of a key can always run again, because the key decides about the effect. */
function getMode(definition: ToolDefinition): string {
  return definition.isKeyed ? "idempotent" : (definition.policy.mode ?? "never_auto_retry");
}

async function runDispatched(
  dispatch: native.Task<[native.Dispatched, native.Operation]>,
  definition: ToolDefinition,
  session: string,
  caller: Caller,
): Promise<unknown> {
  const [call, operation] = await waitFor(dispatch);
  const tool = definition.isKeyed ? definition.buildOuterTool() : definition;
  let outcome = await runAttempt(tool, convertOperation(operation, caller), call);
  // The key keeps the pause, and the run gets a new call when the framework resumes.
  if (outcome.kind === "paused") outcome = buildOutcome("no_effect", outcome.error);
  if (await waitFor(call.finish(outcome))) return deliverOutcome(outcome);
  const cause = outcome.kind === "returned" ? "an unstorable result" : JSON.parse(outcome.json);
  if (definition.isKeyed && outcome.error instanceof OutcomeUnknown) {
    outcome = { ...outcome, error: outcome.error.cause };
  }
  const unknownCall = { ...operation, session, cause, isSettled: false };
  throw buildUnknownError(unknownCall, decodeArguments(operation.args), outcome);
}
