// A session's messages. A step enters them whole, in one batch that marks its calls as delivered.
// Until then it exists only in the guard's records, from which any later turn can rebuild it.

import type { ModelMessage, ToolSet } from "ai";

import { convertPolicy, type GuardedTool, runActions } from "../actions.ts";
import { KeelogError, NoSuchSession } from "../errors.ts";
import type * as native from "../native.ts";
import { binding } from "../native.ts";
import { waitFor } from "../tasks.ts";
import { buildCaller } from "../tool.ts";
import { encodeValue } from "../values.ts";
import {
  appendToolParts,
  buildResultPart,
  decodeMessages,
  encodeMessages,
  listParts,
  listUnansweredCalls,
  removeCalls,
  type ToolPart,
  type UnansweredCall,
} from "./messages.ts";
import {
  buildRecordedResult,
  buildRecoveredMessages,
  type CallRecord,
  decodeRecord,
  encodeNotes,
  type Step,
} from "./records.ts";

const FORMAT = "ai-sdk";

/** A paused call makes retention skip its session. No application's tool has this one's name. */
const PAUSE_TOOL_NAME = "keelog.wait_for_answer";
const PAUSE_TOOL: GuardedTool = {
  policy: { mode: "replay_safe" },
  attempt: async () => ({ kind: "paused", json: "null" }),
};

export class History {
  readonly #log: native.Log;
  readonly #session: string;
  readonly #guard: native.Guard;
  readonly #tools: ToolSet;

  constructor(log: native.Log, session: string, guard: native.Guard, tools: ToolSet) {
    this.#log = log;
    this.#session = session;
    this.#guard = guard;
    this.#tools = tools;
  }

  async readMessages(): Promise<ModelMessage[]> {
    try {
      return decodeMessages(await waitFor(this.#log.readHistoryAs(this.#session, FORMAT)));
    } catch (error) {
      if (error instanceof NoSuchSession) return [];
      throw error;
    }
  }

  async listUndelivered(): Promise<{ version: bigint; records: CallRecord[] }> {
    const { version, records } = await waitFor(this.#guard.listUndelivered());
    return { version, records: records.map(decodeRecord) };
  }

  async appendMessages(messages: ModelMessage[]): Promise<void> {
    if (messages.length === 0) return;
    await waitFor(this.#guard.appendHistory(FORMAT, encodeMessages(messages), []));
  }

  /**
   * Stores `step`, and any recorded call of it that its messages lack. Another turn may have
   * stored some of its calls first, or all of it if it `hasWaited`.
   */
  async deliverStep(step: Step, { hasWaited = false } = {}): Promise<void> {
    for (;;) {
      const { version, records } = await this.listUndelivered();
      const pause = records.find(
        ({ notes, result }) => notes.stepId === step.id && notes.isPause && result === undefined,
      );
      if (pause !== undefined) {
        await this.#closePause(pause);
        continue;
      }
      const own = records.filter((it) => it.notes.stepId === step.id && it.result !== undefined);
      const isSuperseded = hasWaited && !own.some((record) => record.notes.waitingStep);
      const remaining = isSuperseded ? buildEmptyStep(step.id) : removeDeliveredCalls(step, own);
      const missing = listMissingRecords(remaining, own);
      const messages = [
        ...remaining.messages,
        ...(await buildRecoveredMessages(missing, this.#tools)),
      ];
      if (messages.length === 0 && own.length === 0) return;
      const [json, seqs] = [encodeMessages(messages), own.map((record) => record.seq)];
      try {
        return await waitFor(this.#guard.appendHistory(FORMAT, json, seqs, version));
      } catch (error) {
        if (!(error instanceof KeelogError && error.code === "conflict")) throw error;
      }
    }
  }

  /** Records a step with unanswered calls, which the history cannot hold yet. */
  async recordWaitingStep(step: Step): Promise<void> {
    const { call } = listUnansweredCalls(step.messages)[0]!;
    const request = {
      callId: call.toolCallId,
      tool: call.toolName,
      args: encodeValue("input", call.input),
      notes: encodeNotes({ stepId: step.id, waitingStep: step }),
    };
    await waitFor(this.#guard.denyCall(request, "It waits for an approval or a result."));
    const pause = {
      callId: `wait_${step.id}`,
      tool: PAUSE_TOOL_NAME,
      args: encodeValue("args", { tool: call.toolName, toolCallId: call.toolCallId }),
      notes: encodeNotes({ stepId: step.id, isPause: true }),
    };
    const first = this.#guard.beginCall(pause, convertPolicy(PAUSE_TOOL.policy), []);
    await runActions(first, PAUSE_TOOL, buildCaller(undefined));
  }

  async #closePause({ seq }: CallRecord): Promise<void> {
    const first = this.#guard.closeCall(seq, undefined, []);
    const { kind, error } = await runActions(first, undefined, buildCaller(undefined));
    if (kind === "unresolved") throw error;
  }

  /** Returns the waiting steps, each with the results of the calls that have run since. */
  async listWaitingSteps(records: CallRecord[]): Promise<Step[]> {
    const steps = records.flatMap((record) => record.notes.waitingStep ?? []);
    for (const step of steps) {
      const own = records.filter((it) => it.notes.stepId === step.id && it.result !== undefined);
      const parts: ToolPart[] = [];
      for (const { call, request } of listUnansweredCalls(step.messages)) {
        const record = own.findLast((it) => !it.parent && it.notes.toolCallId === call.toolCallId);
        if (record === undefined || request === undefined) continue;
        parts.push(
          { type: "tool-approval-response", approvalId: request.approvalId, approved: true },
          await buildRecordedResult(call, record, this.#tools),
        );
        step.recordedCallIds.push(call.toolCallId);
      }
      step.messages = appendToolParts(step.messages, parts);
    }
    return steps;
  }

  /** Stores a waiting step that will get no answer. */
  closeWaitingStep(step: Step): Promise<void> {
    const parts = listUnansweredCalls(step.messages).flatMap(buildClosingParts);
    const messages = appendToolParts(step.messages, parts);
    return this.deliverStep({ ...step, messages }, { hasWaited: true });
  }
}

export function buildEmptyStep(id: string): Step {
  return { id, messages: [], recordedCallIds: [] };
}

function removeDeliveredCalls(step: Step, undelivered: CallRecord[]): Step {
  const callIds = new Set(undelivered.filter((it) => !it.parent).map((it) => it.notes.toolCallId));
  const deliveredIds = new Set(step.recordedCallIds).difference(callIds);
  if (deliveredIds.size === 0) return step;
  const messages = removeCalls(step.messages, deliveredIds);
  return { ...step, messages: listParts(messages, "tool-call").length > 0 ? messages : [] };
}

/** A nested call is shown only if the call around it has no result that accounts for it. */
function listMissingRecords(step: Step, records: CallRecord[]): CallRecord[] {
  const succeededIds = new Set(records.filter((it) => !it.isError).map((it) => it.operationId));
  // A call that had no effect may have run again, and then its last record counts.
  const latest = new Map(records.map((record) => [record.identity ?? record.seq, record]));
  return [...latest.values()].filter(({ parent, notes }) =>
    parent === undefined
      ? !notes.waitingStep && !notes.isPause && !step.recordedCallIds.includes(notes.toolCallId!)
      : !succeededIds.has(parent),
  );
}

function buildClosingParts({ call, request }: UnansweredCall): ToolPart[] {
  // The application runs a tool that has no `execute`, so the log cannot know whether it ran.
  const reason = binding.getStandardText(request === undefined);
  if (request === undefined) return [buildResultPart(call, { type: "error-text", value: reason })];
  const { approvalId } = request;
  const { providerExecuted } = call;
  return [
    { type: "tool-approval-response", approvalId, approved: false, reason, providerExecuted },
    buildResultPart(call, { type: "execution-denied", reason }),
  ];
}
