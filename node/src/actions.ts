// Carries out the actions that the crate's guard asks for. It decides nothing.

import { AsyncLocalStorage } from "node:async_hooks";
import { setTimeout } from "node:timers/promises";

import { buildArgumentError, OutcomeUnknown, ToolFailed, UnstorableResult } from "./errors.ts";
import type * as native from "./native.ts";
import { binding } from "./native.ts";
import { buildOutcome, classifyError, type Outcome } from "./outcome.ts";
import { getResult, waitFor } from "./tasks.ts";
import type { Operation, ToolPolicy } from "./types.ts";
import { decodeValue, encodeValue } from "./values.ts";

/** What a caller passes to a tool beside its arguments. */
export interface Caller {
  signal: AbortSignal | undefined;
  context: unknown;
}

/** A dispatched call that encloses a key. */
export type OuterCall = Pick<native.Claim, "linkKey">;

/** A tool, as the guard needs it. */
export interface GuardedTool {
  policy: ToolPolicy;
  /** Makes one attempt. An error that escapes is classified with `policy`. */
  attempt(operation: Operation, call?: OuterCall): Promise<Outcome>;
}

export const POLICY_OPTIONS = ["mode", "failsOn", "observer"];

/** The ids of the operations that the current code runs inside. */
const enclosingOperations = new AsyncLocalStorage<string[]>();

export function listEnclosingOperations(): string[] {
  return enclosingOperations.getStore() ?? [];
}

export function convertPolicy(policy: ToolPolicy, isKeyed = false): native.Policy {
  const mode = policy.mode ?? "never_auto_retry";
  return { mode, hasObserver: policy.observer !== undefined, isKeyed };
}

export function checkPolicy(tool: string, policy: ToolPolicy): void {
  const { failsOn = [] } = policy;
  // An error class is a function too, and as a predicate it would never match.
  const isErrorClass = (it: unknown) =>
    typeof it === "function" && (it === Error || it.prototype instanceof Error);
  const isValid = Array.isArray(failsOn)
    ? failsOn.every(isErrorClass)
    : typeof failsOn === "function" && !isErrorClass(failsOn);
  if (!isValid) {
    throw buildArgumentError(
      `failsOn of ${tool} must be an array of error classes, or a predicate`,
    );
  }
  if (!["function", "undefined"].includes(typeof policy.observer)) {
    throw buildArgumentError(`observer of ${tool} must be a function`);
  }
  getResult(binding.checkPolicy(tool, convertPolicy(policy)));
}

/** Arguments that came from a model may be recorded as a string of JSON. */
export function decodeArguments(json: string): unknown {
  const args = decodeValue(json);
  if (typeof args !== "string") return args;
  try {
    return decodeValue(args.trim() || "{}");
  } catch {
    return args;
  }
}

/** A guard passes `decodeValue`: it records parsed input, in which a string is only a string. */
export function convertOperation(
  { id, callId, tool, args, attempt }: native.Operation,
  { signal, context }: Caller,
  decode: (json: string) => unknown = decodeArguments,
): Operation {
  return { id, callId, tool, args: decode(args), attempt, signal, context };
}

/** Never rejects. */
export async function runAttempt(
  tool: GuardedTool,
  operation: Operation,
  call?: OuterCall,
): Promise<Outcome> {
  const { signal } = operation;
  if (signal?.aborted) return buildOutcome("not_started", signal.reason);
  try {
    const enclosing = [...listEnclosingOperations(), operation.id];
    return await enclosingOperations.run(enclosing, () => tool.attempt(operation, call));
  } catch (error) {
    const { mode = "never_auto_retry", failsOn } = tool.policy;
    const outcome = classifyError(error, mode, failsOn);
    const isInconclusive = outcome.kind === "unknown" || outcome.kind === "timed_out";
    const isCancelled = signal?.aborted && isInconclusive && mode !== "replay_safe";
    return isCancelled ? { ...outcome, kind: "cancelled" } : outcome;
  }
}

/** Never rejects. */
export async function runObserver(
  policy: ToolPolicy,
  operation: Operation,
): Promise<native.Outcome> {
  try {
    const observed = await policy.observer!(operation);
    const { status } = observed;
    const value = status === "happened" ? observed.result : status === "failed" && observed.error;
    return { kind: String(status), json: encodeValue("result", value) };
  } catch {
    return { kind: "unreadable", json: "null" };
  }
}

export function buildUnknownError(
  call: native.UnknownCall,
  args: unknown,
  attempt?: Outcome,
): OutcomeUnknown {
  const ErrorClass = attempt?.isUnstorable ? UnstorableResult : OutcomeUnknown;
  const options = attempt && { cause: attempt.error };
  return new ErrorClass({ ...call, args }, call.cause, options);
}

/**
 * Follows a call from its first action to its last. Returns what its caller gets, with the `kind`
 * and `json` that an outer call records. With no `tool`, no action executes one.
 */
export async function runActions(
  first: native.Task<native.Action>,
  tool: GuardedTool | undefined,
  caller: Caller,
): Promise<Outcome> {
  let attempt: Outcome | undefined;
  let action = await waitFor(first);
  while ("claim" in action) {
    const { claim } = action;
    let outcome: native.Outcome | undefined;
    if (action.kind === "execute") {
      const operation = convertOperation(action.operation, caller, decodeValue);
      outcome = attempt = await runAttempt(tool!, operation, claim);
    } else {
      const { signal } = caller;
      // The timer rejects with an AbortError of its own, and callers expect the signal's reason.
      if (action.kind === "wait") await setTimeout(action.duration, 0, { signal }).catch(() => {});
      if (signal?.aborted) {
        await waitFor(claim.close());
        throw signal.reason;
      }
      if (action.kind === "observe") {
        const operation = convertOperation(action.operation, caller, decodeValue);
        outcome = await runObserver(tool!.policy, operation);
      }
    }
    action = await waitFor(claim.finish(outcome));
  }
  const { outcome } = action;
  if (action.kind === "unknown") {
    const error = buildUnknownError(action.call, decodeValue(action.call.args), attempt);
    return { ...outcome, error, isUnstorable: attempt?.isUnstorable ?? false };
  }
  if (action.kind === "pause" || action.isFromAttempt) return { ...attempt, ...outcome };
  const value = decodeValue(outcome.json);
  return action.isError ? { ...outcome, error: new ToolFailed(value) } : { ...outcome, value };
}
