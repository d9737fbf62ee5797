// What a log reports about its sessions.

import { decodeArguments } from "./actions.ts";
import { checkName } from "./errors.ts";
import type * as native from "./native.ts";
import { waitFor } from "./tasks.ts";
import type { Event, Mode, ProviderRequest } from "./types.ts";
import { decodeJson, encodeJson } from "./values.ts";

/** A call that has no result. */
export interface OpenCall {
  run: string;
  callId: string;
  tool: string;
  args: unknown;
  /** For example `indeterminate`, `parked`, `paused` or `definitely_not_dispatched`. */
  status: string;
  operationId: string | null;
  mode: Mode | null;
  retries: number;
  /** How its last attempt ended, if that was recorded. */
  cause: string | null;
}

/** The state of an interrupted session. */
export interface Plan {
  session: string;
  /** Why the session is not safe to continue, if it is not. */
  blocked: string | null;
  unanswered: OpenCall[];
  /** The plan as text for a person. */
  description: string;
}

export interface SessionInfo {
  name: string;
  /** The number of events. */
  events: number;
  /** The number of runs. */
  runs: number;
  /** The time of the last event, in Unix milliseconds. */
  lastTs: number | null;
  isInterrupted: boolean;
}

/** An event, and its position in the whole log. */
export interface Entry {
  position: bigint;
  event: Event;
}

/** Converts the keys of `report` itself, and none inside its values. */
function convertKeysToCamelCase<T>(report: object): T {
  const convertKey = (key: string) => key.replaceAll(/_(.)/g, (_, letter) => letter.toUpperCase());
  return Object.fromEntries(Object.entries(report).map(([key, it]) => [convertKey(key), it])) as T;
}

export function decodePlan(json: string): Plan {
  const plan = decodeJson<Plan>(json);
  const unanswered = plan.unanswered.map((call) => ({
    ...convertKeysToCamelCase<OpenCall>(call),
    args: decodeArguments(encodeJson("args", call.args)),
  }));
  return { ...plan, unanswered };
}

export function decodeSessions(json: string): SessionInfo[] {
  return decodeJson<object[]>(json).map(convertKeysToCamelCase<SessionInfo>);
}

export function decodeEntry(json: string): Entry {
  const [position, event] = decodeJson<[string, Event]>(json);
  return { position: BigInt(position), event };
}

export async function readHistory(log: native.Log, session: string): Promise<Event[]> {
  return decodeJson(await waitFor(log.readHistory(checkName("session", session))));
}

export function decodeRequest<Request>(json: string): ProviderRequest<Request> {
  return /\d{16}/.test(json) ? JSON.parse(json, preserveInteger) : JSON.parse(json);
}

/** A provider's client passes the request to `JSON.stringify`, which refuses a bigint. */
function preserveInteger(_key: string, value: unknown, context?: { source?: string }): unknown {
  const isInexact = typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return isInexact ? JSON.rawJSON(context!.source!) : value;
}
