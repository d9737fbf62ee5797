// `recoverAll`: the crate decides what runs, and asks this file to run it.

import { addAbortListener } from "node:events";

import {
  type Caller,
  convertOperation,
  convertPolicy,
  runAttempt,
  runObserver,
} from "./actions.ts";
import { buildArgumentError, checkOptionNames } from "./errors.ts";
import type * as native from "./native.ts";
import { decodePlan, type Plan } from "./reports.ts";
import { Run } from "./run.ts";
import { waitFor } from "./tasks.ts";
import { type LogHandle, type Tool, ToolDefinition } from "./tool.ts";
import type { AbortOptions, Event } from "./types.ts";
import { decodeJson, encodeJson } from "./values.ts";

export interface RecoverOptions extends AbortOptions {
  /** What to do with a call that was never dispatched, and may await an approval. Default: leave. */
  undispatched?: "leave" | "run" | "deny";
  /** Compared with the `environment` that each interrupted run recorded. */
  environment?: unknown;
}

export interface Recovered {
  /** Each session's new run, which holds the session, and what to show the model. */
  resumed: { run: Run; history: Event[] }[];
  /** The sessions that need a decision, each with a sentence for each obstacle. */
  left: { plan: Plan; obstacles: string[] }[];
}

/** An abort would make a retry that is already recorded fail, so tools get no signal. */
const RECOVERY_CALLER: Caller = { signal: undefined, context: undefined };

export async function recoverAll(
  log: LogHandle,
  tools: Iterable<Tool>,
  options: RecoverOptions,
): Promise<Recovered> {
  checkOptionNames("recoverAll", options, ["undispatched", "environment", "signal"]);
  const { undispatched = "leave", environment = null, signal } = options;
  const definitions = indexByName(log, tools);
  const policies = Array.from(definitions, ([name, it]): [string, native.Policy] => [
    name,
    convertPolicy(it.policy, it.isKeyed),
  ]);
  signal?.throwIfAborted();
  const task = log.native.recoverAll(
    policies,
    undispatched,
    encodeJson("environment", environment),
    (invocation) => void respondTo(invocation, definitions.get(invocation.tool)!),
  );
  // Cancelling the task would release the claim of a tool that is still running.
  const report = waitFor(task);
  const aborted = Promise.withResolvers<never>();
  using _listener = signal && addAbortListener(signal, () => aborted.reject(signal.reason));
  try {
    const [resumed, left] = await Promise.race([report, aborted.promise]);
    return {
      resumed: resumed.map(([run, history]) => ({
        run: new Run(log, run),
        history: decodeJson(history),
      })),
      left: left.map(([plan, obstacles]) => ({ plan: decodePlan(plan), obstacles })),
    };
  } catch (error) {
    report.then(([resumed]) => resumed.forEach(([run]) => run.close())).catch(() => {});
    throw error;
  }
}

function indexByName(log: LogHandle, tools: Iterable<Tool>): Map<string, ToolDefinition> {
  const definitions = new Map<string, ToolDefinition>();
  for (const tool of tools) {
    const definition = ToolDefinition.get(tool);
    definition.checkLog(log);
    if (definitions.getOrInsert(definition.name, definition) !== definition) {
      const message = `two tools are named ${definition.name}, so a retry could run the wrong one`;
      throw buildArgumentError(message);
    }
  }
  return definitions;
}

async function respondTo(invocation: native.Invocation, tool: ToolDefinition): Promise<void> {
  let outcome: native.Outcome;
  if (invocation.kind === "identify") {
    outcome = tool.identifyCall(invocation.args);
  } else if (invocation.kind === "observe") {
    outcome = await runObserver(
      tool.policy,
      convertOperation(invocation.operation, RECOVERY_CALLER),
    );
  } else {
    outcome = await runAttempt(tool, convertOperation(invocation.operation, RECOVERY_CALLER));
  }
  invocation.responder.respond(outcome);
}
