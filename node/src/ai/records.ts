// What the guard records beside each call, and the messages that it rebuilds from that.

import type { ModelMessage, ToolCallPart, ToolResultPart, ToolSet } from "ai";

import type * as native from "../native.ts";
import { decodeValue, encodeValue } from "../values.ts";
import { type AssistantPart, buildResultPart } from "./messages.ts";

/** One reply of the model, and the results of its calls. */
export interface Step {
  id: string;
  messages: ModelMessage[];
  /** The calls in `messages` whose results the guard has recorded. */
  recordedCallIds: string[];
}

export interface Notes {
  stepId: string;
  toolCallId?: string;
  providerOptions?: ToolCallPart["providerOptions"];
  /** The reply's text and reasoning. Only the first call of a step has them. */
  preamble?: AssistantPart[] | undefined;
  /** The call's id may be in the history already: it is nested, or waited for an approval. */
  needsNewId?: boolean;
  /** Only on the record that stands for a step that waits for an approval or a result. */
  waitingStep?: Step;
  /** The record is no call of the model's. It is paused for as long as its step waits. */
  isPause?: boolean;
}

export type CallRecord = Omit<native.CallRecord, "notes"> & { notes: Notes };

export function encodeNotes(notes: Notes): string {
  return encodeValue("step", { aiSdk: notes });
}

/** A call that another guard recorded is a step of its own. */
export function decodeRecord(record: native.CallRecord): CallRecord {
  const notes = decodeValue<{ aiSdk?: Notes } | null>(record.notes ?? "null")?.aiSdk;
  return { ...record, notes: notes ?? { stepId: String(record.seq) } };
}

export function isPauseOfWaitingStep(
  { notes, isPaused }: CallRecord,
  records: CallRecord[],
): boolean {
  return isPaused && records.some((it) => it.notes.waitingStep?.id === notes.stepId);
}

export function buildCallPart({ seq, tool, args, notes }: CallRecord): ToolCallPart {
  const part = { type: "tool-call", toolName: tool, input: decodeValue(args) } as const;
  return notes.toolCallId === undefined || notes.needsNewId
    ? { ...part, toolCallId: `recovered_${seq}` }
    : { ...part, toolCallId: notes.toolCallId, providerOptions: notes.providerOptions };
}

/** The result of `call`, as the SDK would have given it to the model. */
export async function buildRecordedResult(
  call: ToolCallPart,
  record: CallRecord,
  tools: ToolSet,
): Promise<ToolResultPart> {
  const output = decodeValue(record.result!);
  const { toolCallId, input } = call;
  if (!record.isError && Object.hasOwn(tools, record.tool)) {
    try {
      const converted = await tools[record.tool]!.toModelOutput?.({ toolCallId, input, output });
      if (converted !== undefined) return buildResultPart(call, converted);
    } catch {
      // A settled result need not have the tool's type, and the model still has to see it.
    }
  }
  if (typeof output === "string") {
    return buildResultPart(call, { type: record.isError ? "error-text" : "text", value: output });
  }
  const replaceBigInt = (_key: string, it: unknown) => (typeof it === "bigint" ? String(it) : it);
  const value = JSON.parse(JSON.stringify(output ?? null, replaceBigInt));
  return buildResultPart(call, { type: record.isError ? "error-json" : "json", value });
}

/** Returns a step with the calls of `records`, which no stored message has. */
export async function buildRecoveredMessages(
  records: CallRecord[],
  tools: ToolSet,
): Promise<ModelMessage[]> {
  if (records.length === 0) return [];
  const calls = records.map(buildCallPart);
  const results = records.map((record, index) => buildRecordedResult(calls[index]!, record, tools));
  const preamble = records.find((record) => record.notes.preamble)?.notes.preamble ?? [];
  return [
    { role: "assistant", content: [...preamble, ...calls] },
    { role: "tool", content: await Promise.all(results) },
  ];
}
