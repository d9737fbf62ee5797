// How an attempt ended. This file describes an error, and the crate classifies it.

import { inspect } from "node:util";

import { OutcomeUnknown, ToolFailed } from "./errors.ts";
import { binding, type ErrorType, type Outcome as NativeOutcome } from "./native.ts";
import { getResult } from "./tasks.ts";
import type { FailsOn, Mode } from "./types.ts";
import { encodeValue } from "./values.ts";

/** `kind` and `json` are recorded. The caller gets `error` if there is one, and else `value`. */
export interface Outcome extends NativeOutcome {
  value?: unknown;
  error?: unknown;
  isUnstorable?: boolean;
}

/** The crate classifies by type name, and Node's errors have a `code` instead of a type. */
const TYPE_NAMES_BY_CODE: [RegExp, string][] = [
  [/^(ECONNREFUSED|ENOTFOUND|EAI_AGAIN)$/, "ConnectError"],
  [/TIMEDOUT|TIMEOUT|^-32001$/, "TimeoutError"],
  [/^(ECONN|ENET|EHOST|EPIPE$|UND_ERR_|HPE_|ERR_(SOCKET|STREAM|HTTP2)_|-32000$)/, "TransportError"],
  [/^-32603$/, "ServerError"],
];

interface ErrorFields {
  name?: unknown;
  code?: unknown;
  status?: unknown;
  statusCode?: unknown;
  response?: ErrorFields | null;
  cause?: unknown;
  errors?: unknown;
  error?: unknown;
  suppressed?: unknown;
}

export function buildOutcome(kind: string, error: unknown): Outcome {
  const text = error instanceof Error ? `${error.name}: ${error.message}` : inspect(error);
  return { kind, json: JSON.stringify(text.toWellFormed()), error };
}

export function buildUnstorableOutcome(error: unknown): Outcome {
  const json = JSON.stringify(`a result that cannot be stored: ${String(error)}`);
  return { kind: "unresolved", json, error, isUnstorable: true };
}

export function buildReturnOutcome(value: unknown): Outcome {
  try {
    return { kind: "returned", json: encodeValue("result", value), value };
  } catch (error) {
    return buildUnstorableOutcome(error);
  }
}

export function deliverOutcome(outcome: Outcome): unknown {
  if ("error" in outcome) throw outcome.error;
  return outcome.value;
}

export function classifyError(error: unknown, mode: Mode, failsOn: FailsOn = []): Outcome {
  try {
    return classifyReadableError(error, mode, failsOn);
  } catch {
    // A getter or the predicate has thrown, which proves nothing.
    return { kind: "unknown", json: '"an error that cannot be classified"', error };
  }
}

function classifyReadableError(error: unknown, mode: Mode, failsOn: FailsOn): Outcome {
  if (error instanceof ToolFailed) {
    const outcome = buildReturnOutcome(error.result);
    return outcome.isUnstorable
      ? buildOutcome("failed", error)
      : { ...outcome, kind: "failed", error };
  }
  const chain = listCauses(error);
  if (chain.some((link) => link instanceof OutcomeUnknown))
    return buildOutcome("unresolved", error);
  const types = chain.map((link) => listTypes(link, link === error, failsOn));
  return buildOutcome(getResult(binding.classifyError(types, mode)).kind, error);
}

/** Returns `error` and everything that it wraps, outermost first. */
function listCauses(error: unknown): unknown[] {
  const chain = new Set([error]);
  for (const link of chain) {
    const fields: ErrorFields = Object(link);
    const members: unknown[] = Array.isArray(fields.errors) ? fields.errors : [];
    for (const cause of [fields.cause, fields.error, fields.suppressed, ...members]) {
      if (typeof cause === "object" && cause !== null) chain.add(cause);
    }
  }
  return [...chain];
}

/** Returns the types of `error`, most derived first. */
function listTypes(error: unknown, isOutermost: boolean, failsOn: FailsOn): ErrorType[] {
  const fields: ErrorFields = Object(error);
  const types = listImpliedNames(fields).map((name) => ({ name, isDeclared: false }));
  // A predicate counts as a declared base class, which says nothing about a transport error.
  const isMatch = typeof failsOn === "function" && isOutermost && failsOn(error) === true;
  const classes = typeof failsOn === "function" ? [] : failsOn;
  for (let prototype = fields; (prototype = Object.getPrototypeOf(prototype)) !== null;) {
    const isDeclared = classes.some((it) => it.prototype === prototype || prototype instanceof it);
    types.push({ name: String(prototype.constructor?.name), isDeclared: isDeclared || isMatch });
  }
  return types;
}

function listImpliedNames(error: ErrorFields): string[] {
  const { name, code, response } = error;
  const names = TYPE_NAMES_BY_CODE.filter(([pattern]) => pattern.test(String(code)))
    .map(([, typeName]) => typeName)
    .slice(0, 1);
  const statuses = [error.status, error.statusCode, response?.status, response?.statusCode];
  if (statuses.some((status) => Number(status) >= 500)) names.push("ServerError");
  // The MCP client reports a closed connection with no code and no status.
  const isMcpDisconnect = name === "MCPClientError" && (code ?? error.statusCode) === undefined;
  if (name === "AbortError" || isMcpDisconnect) names.push("TransportError");
  // A DOMException, for example, has its type only in `name`.
  if (typeof name === "string" && name !== error.constructor?.name) names.push(name);
  return names;
}
