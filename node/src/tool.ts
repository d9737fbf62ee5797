// A tool of `log.tool`: how it checks a call, and how it runs alone, under its key or in a run.

import { isGeneratorFunction } from "node:util/types";

import {
  type Caller,
  checkPolicy,
  convertPolicy,
  decodeArguments,
  type GuardedTool,
  listEnclosingOperations,
  type OuterCall,
  POLICY_OPTIONS,
  runActions,
} from "./actions.ts";
import { buildArgumentError, checkName, checkOptionNames, KeelogError } from "./errors.ts";
import type * as native from "./native.ts";
import { binding } from "./native.ts";
import { buildOutcome, buildReturnOutcome, type Outcome } from "./outcome.ts";
import { getResult, waitFor } from "./tasks.ts";
import type { Operation, TimingOptions, ToolPolicy } from "./types.ts";
import { encodeValue, isPlainObject } from "./values.ts";

export type Key = string | number | bigint;

export interface ToolOptions<Args = unknown, Result = unknown>
  extends ToolPolicy<Args, Result>, TimingOptions {
  /** Recorded with each call, and the scope of the keys. A renamed tool starts with no keys. */
  name: string;
  /** Says which calls are the same effect. A tool with a key needs no run. */
  key?(args: Args): Key;
}

/**
 * `context` is not recorded. Its `signal` or `abortSignal` aborts the call's waits, so a framework
 * can call this function directly.
 */
export type Tool<Args = never, Result = unknown> = (
  args: Args,
  context?: unknown,
) => Promise<Result>;

/** An open log, and the location that it was opened with. */
export interface LogHandle {
  native: native.Log;
  location: string;
}

/** A call that has passed every check. `args` is the text that is recorded and compared. */
export interface PreparedCall {
  args: string;
  key: string | undefined;
}

type ToolFunction = (args: unknown, operation: Operation) => unknown;

const definitions = new WeakMap<object, ToolDefinition>();

export class ToolDefinition implements GuardedTool {
  readonly name: string;
  readonly policy: ToolOptions;
  readonly isKeyed: boolean;
  readonly #log: LogHandle;
  readonly #function: ToolFunction;

  constructor(log: LogHandle, toolFunction: ToolFunction, options: ToolOptions) {
    this.name = checkName("a tool's name", options?.name);
    const names = ["name", "key", ...POLICY_OPTIONS, "busyTimeout", "retryDelay"];
    checkOptionNames(`tool ${this.name}`, options, names);
    this.isKeyed = options.key !== undefined;
    if (typeof toolFunction !== "function" || (this.isKeyed && typeof options.key !== "function")) {
      throw buildArgumentError(`tool ${this.name} and its key must be functions`);
    }
    if (isGeneratorFunction(toolFunction)) {
      const problem = `tool ${this.name} is a generator, whose body would run after its call ends`;
      throw buildArgumentError(`${problem}; return its final result from an ordinary function`);
    }
    checkPolicy(this.name, options);
    getResult(binding.checkGuardOptions(options));
    this.policy = { ...options };
    this.#log = log;
    this.#function = toolFunction;
  }

  static find(tool: unknown): ToolDefinition | undefined {
    return definitions.get(Object(tool));
  }

  static get(tool: unknown): ToolDefinition {
    const definition = ToolDefinition.find(tool);
    if (definition === undefined) throw buildArgumentError("a tool must be a result of log.tool");
    return definition;
  }

  register<T extends object>(tool: T): T {
    definitions.set(tool, this);
    return Object.defineProperty(tool, "name", { value: this.name });
  }

  /** An outer call is resolved from its key, which has to be in the same log. */
  checkLog(log: LogHandle): void {
    if (this.isKeyed && log.location !== this.#log.location) {
      const remedy = "define it with the `tool` of the session's log";
      throw buildArgumentError(`keyed tool ${this.name} belongs to another log; ${remedy}`);
    }
  }

  /** Makes every check that can refuse a call before anything is written. */
  prepareCall(args: unknown = {}): PreparedCall {
    if (!isPlainObject(args)) {
      throw buildArgumentError(`the arguments of ${this.name} must be a plain object`);
    }
    const json = encodeValue("args", args);
    if (!this.isKeyed) return { args: json, key: undefined };
    return { args: json, key: formatKey(this.name, this.policy.key!(args)) };
  }

  /** Runs the function itself. */
  async attempt(operation: Operation): Promise<Outcome> {
    if (!isPlainObject(operation.args)) {
      return buildOutcome("no_effect", buildArgumentError("the arguments are not an object"));
    }
    try {
      return buildReturnOutcome(await this.#function(operation.args, operation));
    } catch (error) {
      if (!this.isKeyed || !isInterrupt(error)) throw error;
      return { kind: "paused", json: "null", error };
    }
  }

  /** Runs or replays the key. The outcome is also what the `outer` call has to record. */
  async runKey(call: PreparedCall, caller: Caller, outer?: OuterCall): Promise<Outcome> {
    try {
      if (outer) await waitFor(outer.linkKey(this.name, call.key!));
      const guard = getResult(this.#log.native.guardKey(this.name, call.key!, this.policy));
      const request = { callId: "call", tool: this.name, args: call.args };
      const first = guard.beginCall(request, convertPolicy(this.policy), listEnclosingOperations());
      return await runActions(first, this, caller);
    } catch (error) {
      const isConflict = error instanceof KeelogError && error.code === "key_conflict";
      return buildOutcome(isConflict ? "not_started" : "unresolved", error);
    }
  }

  /** Returns the tool of an outer call, whose attempt only asks the key. */
  buildOuterTool(): GuardedTool {
    return {
      policy: {},
      attempt: async (operation, outer) => {
        let call: PreparedCall;
        try {
          call = this.prepareCall(operation.args);
        } catch (error) {
          return buildOutcome("not_started", error);
        }
        return this.runKey(call, { signal: operation.signal, context: operation.context }, outer);
      },
    };
  }

  /** For `recoverAll`: the key and the normalized arguments of a recorded call. */
  identifyCall(args: string): native.Outcome {
    try {
      const call = this.prepareCall(decodeArguments(args));
      return { kind: "returned", json: `[${JSON.stringify(call.key)},${call.args}]` };
    } catch (error) {
      return buildOutcome("no_effect", error);
    }
  }
}

export function formatKey(tool: string, key: Key): string {
  const isInteger = typeof key === "bigint" || Number.isSafeInteger(key);
  return checkName(`a key of ${tool}`, isInteger ? String(key) : key);
}

/** LangGraph's `interrupt()` throws this, and calls the tool again when the graph resumes. */
function isInterrupt(error: unknown): boolean {
  return (
    error instanceof Error && /^(Graph|Node)Interrupt$/.test(error.name) && "interrupts" in error
  );
}

export function buildCaller(context: unknown): Caller {
  const { signal, abortSignal } = Object(context);
  return { signal: [signal, abortSignal].find((it) => it instanceof AbortSignal), context };
}
