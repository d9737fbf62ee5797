// The error classes. docs/errors.md lists the codes.

import { format } from "node:util";

/** The base of keelog's errors. */
export class KeelogError extends Error {
  /** A stable identifier, for programs. */
  readonly code: string;

  constructor(code: string, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }

  override get name(): string {
    return this.constructor.name;
  }
}

/** A value, a name or an option is not valid, or is past a limit. Nothing was written or run. */
export class InvalidValue extends KeelogError {}

/** The log cannot be read or written, or is closed. */
export class StorageError extends KeelogError {}

/** The log has no session of that name. */
export class NoSuchSession extends KeelogError {}

/** The operation would not be safe or legal. Nothing was written, and the log stays usable. */
export class Refused extends KeelogError {}

/** The session cannot continue until it is recovered. */
export class Blocked extends Refused {}

/** The session has a live holder, the call is still running, or the turn is stale. */
export class Busy extends Refused {}

/** A call whose outcome is unknown. */
export interface UnknownCall {
  session: string;
  callId: string;
  tool: string;
  args: unknown;
  /** It is a key that was settled as unknown, so there is nothing left to settle. */
  isSettled: boolean;
}

/** A call may have taken effect, and has no result. Pass `session` and `callId` to `log.settle`. */
export class OutcomeUnknown extends KeelogError implements UnknownCall {
  readonly session: string;
  readonly callId: string;
  readonly tool: string;
  readonly args: unknown;
  readonly isSettled: boolean;

  /** `reason` is how the last attempt ended, if that is recorded. */
  constructor(call: UnknownCall, reason?: string, options?: ErrorOptions) {
    const [session, callId] = [call.session, call.callId].map((name) => JSON.stringify(name));
    const state = call.isSettled
      ? "was settled as unknown, so its key never runs again; use another key"
      : `${reason === undefined ? "was interrupted" : `ended in ${JSON.stringify(reason)}`}, so ` +
        "it may or may not have taken effect. Find out, then close it with " +
        `log.settle(${session}, ${callId}, { result }), { error } or { unknown: true }`;
    const subject = `call ${callId} to ${JSON.stringify(call.tool)} in session ${session}`;
    super("outcome_unknown", `${subject} ${state}`, options);
    this.session = call.session;
    this.callId = call.callId;
    this.tool = call.tool;
    this.args = call.args;
    this.isSettled = call.isSettled;
  }
}

/** The tool ran, but its result cannot be stored, so its call has to be settled. */
export class UnstorableResult extends OutcomeUnknown {
  override readonly code = "unstorable_result";
}

/** Throw it in a tool whose operation has definitely failed. `result` is recorded as the error. */
export class ToolFailed extends KeelogError {
  readonly result: unknown;

  constructor(result: unknown, options?: ErrorOptions) {
    super("tool_failed", typeof result === "string" ? result : format("%O", result), options);
    this.result = result;
  }
}

export function buildArgumentError(message: string): InvalidValue {
  return new InvalidValue("invalid_argument", message);
}

/** Refuses a misspelt option, which would otherwise leave a default in effect. */
export function checkOptionNames(subject: string, options: object, names: string[]): void {
  const unknownName = Object.keys(options).find((name) => !names.includes(name));
  if (unknownName !== undefined) {
    const message = `${subject} has no option "${unknownName}"; use one of ${names.join(", ")}`;
    throw buildArgumentError(message);
  }
}

/** Refuses a lone surrogate too: UTF-8 cannot hold one, so two such names would become equal. */
export function checkName(parameter: string, name: unknown): string {
  if (typeof name === "string" && name !== "" && name.isWellFormed()) return name;
  throw buildArgumentError(
    format("%s must be a non-empty Unicode string, not %O", parameter, name),
  );
}
