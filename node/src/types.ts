// The public types that several modules share.

/** What a tool promises about a second attempt. See docs/tools.md. */
export type Mode = "never_auto_retry" | "reconcile" | "idempotent" | "replay_safe";

/** One attempt at a call, as its tool and its observer see it. */
export interface Operation<Args = unknown> {
  /** Globally unique, and the same in every retry. Use it as the other side's idempotency key. */
  readonly id: string;
  readonly callId: string;
  readonly tool: string;
  /** The arguments, as they were recorded. */
  readonly args: Args;
  /** 1, and then one more for each retry. */
  readonly attempt: number;
  /** The caller's signal. */
  readonly signal: AbortSignal | undefined;
  /** The caller's second argument, which is not recorded. It is `undefined` in `recoverAll`. */
  readonly context: unknown;
}

/** What an observer found. Only `happened` and `failed` complete the call. */
export type Observed<Result = unknown> =
  | { status: "happened"; result: Result }
  | { status: "failed"; error: unknown }
  | { status: "unchanged" | "diverged" | "unreadable" };

/** The errors that prove that an attempt had no effect: their classes, or a predicate. */
export type FailsOn =
  | readonly (abstract new (...args: never[]) => Error)[]
  | ((error: unknown) => boolean);

/** What the application declares about a tool. */
export interface ToolPolicy<Args = unknown, Result = unknown> {
  /** Default: `never_auto_retry`. */
  mode?: Mode;
  failsOn?: FailsOn;
  /** Looks for the effect of a call that may have run. The mode `reconcile` needs one. */
  observer?(operation: Operation<Args>): Observed<Result> | PromiseLike<Observed<Result>>;
}

/** Durations are in milliseconds. */
export interface TimingOptions {
  /** How long to wait for a call that is running elsewhere. Default: 30,000. */
  busyTimeout?: number;
  /** The longest backoff before the first retry. It doubles with each retry. Default: 200. */
  retryDelay?: number;
}

export interface AbortOptions {
  signal?: AbortSignal | undefined;
}

/** A stored event, with the keys in docs/recovery.md. */
export interface Event {
  session: string;
  run: string;
  seq: number;
  type: string;
  ts?: number;
  [key: string]: unknown;
}

/** A history as a provider's request. */
export interface ProviderRequest<Request = Record<string, unknown>> {
  /** Spread it into the provider's call. */
  request: Request;
  /** Each repair that the provider's rules required. */
  changes: { seq: number; kind: string; problem: string; remedy: string }[];
}
