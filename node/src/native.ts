// The types of the crate in ../native. Payloads cross as JSON text.

import { createRequire } from "node:module";

export interface Failure {
  className: string;
  code: string;
  message: string;
}

export interface Task<T> {
  poll(notifier?: object, id?: number): [T] | Failure | null;
  cancel(): void;
}

export interface Operation {
  id: string;
  callId: string;
  tool: string;
  args: string;
  attempt: number;
}

export interface Outcome {
  kind: string;
  json: string;
}

export interface ErrorType {
  name: string;
  isDeclared: boolean;
}

export interface Policy {
  mode: string;
  hasObserver: boolean;
  isKeyed: boolean;
}

export interface GuardOptions {
  onUnknown?: string | undefined;
  busyTimeout?: number | undefined;
  retryDelay?: number | undefined;
}

export interface Request {
  callId: string;
  tool: string;
  args: string;
  identity?: string | undefined;
  notes?: string;
  parent?: string | undefined;
}

export interface CallRecord {
  seq: number;
  tool: string;
  args: string;
  identity?: string;
  notes?: string;
  parent?: string;
  operationId?: string;
  result?: string;
  isError: boolean;
  isPaused: boolean;
}

export interface UnknownCall {
  session: string;
  callId: string;
  tool: string;
  args: string;
  cause?: string;
  isSettled: boolean;
}

export interface Claim {
  finish(outcome?: Outcome): Task<Action>;
  linkKey(tool: string, key: string): Task<void>;
  close(): Task<void>;
}

export type LastAction = { outcome: Outcome } & (
  | { kind: "return"; isError: boolean; isFromAttempt: boolean }
  | { kind: "unknown"; call: UnknownCall }
  | { kind: "pause" }
);

export type Action =
  | { kind: "execute"; claim: Claim; operation: Operation }
  | { kind: "observe"; claim: Claim; operation: Operation }
  | { kind: "wait"; claim: Claim; duration: number }
  | LastAction;

export interface Guard {
  beginTurn(): Task<void>;
  beginCall(request: Request, policy: Policy, enclosing: string[]): Task<Action>;
  denyCall(request: Request, message: string): Task<void>;
  closeCall(seq: number, policy: Policy | undefined, enclosing: string[]): Task<Action>;
  listUndelivered(): Task<{ version: bigint; records: CallRecord[] }>;
  appendHistory(format: string, messages: string, seqs: number[], version?: bigint): Task<void>;
}

export interface Dispatched {
  linkKey(tool: string, key: string): Task<void>;
  finish(outcome: Outcome): Task<boolean>;
}

export interface Call {
  readonly id: string;
  readonly tool: string;
  readonly args: string;
  dispatch(mode: string): Task<[Dispatched, Operation]>;
  deny(reason: string): Task<void>;
  close(): Task<void>;
}

export interface Run {
  readonly name: string;
  readonly session: string;
  appendMessage(kind: string, content: string): Task<number>;
  appendCustom(kind: string, data: string): Task<number>;
  appendAs(format: string, messages: string): Task<Call[]>;
  dispatch(callId: string, tool: string, args: string, mode: string): Task<[Dispatched, Operation]>;
  readHistoryAs(format: string): Task<string>;
  end(status: string): Task<number>;
  close(): Task<void>;
}

export interface Session {
  startRun(environment?: string): Task<Run>;
}

export interface Stream {
  read(): Task<string[]>;
  close(): void;
}

export type Invocation = { tool: string; responder: { respond(outcome: Outcome): void } } & (
  | { kind: "execute" | "observe"; operation: Operation }
  | { kind: "identify"; args: string }
);

export interface Log {
  acquireSession(session: string, timeout: number): Task<Session>;
  guardSession(session: string, options: GuardOptions): Task<Guard>;
  guardKey(tool: string, key: string, options: GuardOptions): Task<Guard>;
  recoverAll(
    policies: [string, Policy][],
    undispatched: string,
    environment: string,
    callback: (invocation: Invocation) => void,
  ): Task<[resumed: [Run, string][], left: [string, string[]][]]>;
  settle(
    session: string,
    callId: string,
    result: string | undefined,
    isError: boolean,
    force: boolean,
    note: string,
  ): Task<void>;
  getStatus(): Task<[hasGap: boolean, plans: string[]]>;
  listSessions(): Task<string>;
  readHistory(session: string): Task<string>;
  readHistoryAs(session: string, format: string): Task<string>;
  readSession(session: string, fromSeq: number, follow: boolean): Task<Stream>;
  readAll(from: bigint, follow: boolean): Task<Stream>;
  watchInterrupted(): Task<Stream>;
  summarize(session: string, through: number, content: string): Task<number>;
  delete(session: string, force: boolean): Task<void>;
  deleteEndedBefore(unixMs: number): Task<string[]>;
  acceptGap(note: string): Task<void>;
  close(): Task<void>;
}

interface Binding {
  Notifier: new (callback: (id: number) => void) => object;
  openLog(location: string, options: object): Task<Log>;
  getKeySession(tool: string, key: string): string;
  getStandardText(mayHaveRun: boolean): string;
  checkPolicy(tool: string, policy: Policy): Task<void>;
  checkGuardOptions(options: GuardOptions): Task<void>;
  classifyError(chain: ErrorType[][], mode: string): Task<Outcome>;
}

export const binding: Binding = createRequire(import.meta.url)("./keelog.node");
