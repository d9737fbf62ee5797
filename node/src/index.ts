// A crash-safe event log for AI agents that never repeats a side effect. See docs/node.md.

export {
  Blocked,
  Busy,
  InvalidValue,
  KeelogError,
  NoSuchSession,
  OutcomeUnknown,
  Refused,
  StorageError,
  ToolFailed,
  UnstorableResult,
} from "./errors.ts";
export { Log } from "./log.ts";
export type {
  LogReadOptions,
  OpenOptions,
  RunOptions,
  SessionReadOptions,
  Settlement,
} from "./log.ts";
export type { Recovered, RecoverOptions } from "./recovery.ts";
export type { Entry, OpenCall, Plan, SessionInfo } from "./reports.ts";
export type { Call, Run, RunStatus } from "./run.ts";
export type { Tool, ToolOptions } from "./tool.ts";
export type * from "./types.ts";
