// What a call's `prompt` or `messages` adds to a session.

import { type ModelMessage, modelMessageSchema } from "ai";

import { buildArgumentError, Refused } from "../errors.ts";
import { getText, listParts, listUnansweredCalls, type ToolPart } from "./messages.ts";

export interface PromptOptions {
  prompt?: string | ModelMessage[] | undefined;
  messages?: ModelMessage[] | undefined;
  allowSystemInMessages?: boolean | undefined;
}

export interface Input {
  /** Approvals and results, for the calls that the last turn left waiting. */
  answers: ToolPart[];
  messages: ModelMessage[];
}

/** The SDK would refuse these only after they were stored, and then in every later turn. */
export function parsePrompt(options: PromptOptions): ModelMessage[] {
  const given = options.prompt ?? options.messages;
  if (given === undefined || (options.prompt !== undefined && options.messages !== undefined)) {
    throw buildArgumentError("give either prompt or messages; `messages: []` continues a session");
  }
  const messages: ModelMessage[] =
    typeof given === "string" ? [{ role: "user", content: given }] : given;
  const index = messages.findIndex((message) => !modelMessageSchema.safeParse(message).success);
  if (index >= 0) {
    const remedy = "convert a UIMessage with convertToModelMessages";
    throw buildArgumentError(`messages[${index}] is not a ModelMessage; ${remedy}`);
  }
  if (!options.allowSystemInMessages && messages.some((message) => message.role === "system")) {
    throw buildArgumentError("a system message needs allowSystemInMessages; use instructions");
  }
  return messages;
}

/** A chat client sends its copy of the conversation with each request. That copy is left out. */
export function selectNewInput(given: ModelMessage[], stored: ModelMessage[]): Input {
  const copy = given.slice(0, given.findLastIndex((it) => it.role === "assistant") + 1);
  const input = isCopyOf(copy, stored) ? given.slice(copy.length) : given;
  const index = input.findIndex((message) => message.role !== "tool");
  const messages = index < 0 ? [] : input.slice(index);
  const answers = input.slice(0, input.length - messages.length);

  const callIds = new Set(listParts(messages, "tool-call").map((call) => call.toolCallId));
  const unpaired =
    listUnansweredCalls(messages)[0]?.call ??
    listParts(messages, "tool-result").find((result) => !callIds.has(result.toolCallId));
  if (unpaired !== undefined) throw buildUnknownAnswerError(unpaired.toolCallId);
  return { answers: answers.flatMap((it) => it.content as ToolPart[]), messages };
}

function isCopyOf(copy: ModelMessage[], stored: ModelMessage[]): boolean {
  const listFingerprints = (messages: ModelMessage[]) =>
    new Set([
      ...listParts(messages, "tool-call").map((call) => `call:${call.toolCallId}`),
      ...messages
        .filter(
          (message, index) => (index === 0 || message.role === "assistant") && getText(message),
        )
        .map((message) => `${message.role}:${getText(message)}`),
    ]);
  return copy.length > 0 && !listFingerprints(copy).isDisjointFrom(listFingerprints(stored));
}

/**
 * Accepts `answers` that the session already has, since a client may repeat a request. With
 * `isWholeInput`, an approval must also match the stored decision, or it would be lost silently.
 */
export function checkRepeatedAnswers(
  answers: ToolPart[],
  stored: ModelMessage[],
  isWholeInput: boolean,
): void {
  const resultIds = new Set(listParts(stored, "tool-result").map((it) => it.toolCallId));
  const responses = listParts(stored, "tool-approval-response");
  const decisions = new Map(responses.map((it) => [it.approvalId, it.approved]));
  for (const answer of answers) {
    if (answer.type === "tool-result") {
      if (!resultIds.has(answer.toolCallId)) throw buildUnknownAnswerError(answer.toolCallId);
    } else if (!decisions.has(answer.approvalId)) {
      throw buildUnknownAnswerError(answer.approvalId);
    } else if (isWholeInput && decisions.get(answer.approvalId) !== answer.approved) {
      const state = answer.approved ? "denied, or dropped by a later turn" : "approved";
      const message = `approval ${JSON.stringify(answer.approvalId)} was already ${state}`;
      throw new Refused("wrong_status", `${message}; continue with a new message`);
    }
  }
}

function buildUnknownAnswerError(id: string): Refused {
  const problem = `the session has no waiting call or approval ${JSON.stringify(id)}`;
  const remedy = "answer it in the session that requested it, or continue with a new message";
  return new Refused("unknown_call", `${problem}, so it may have run already; ${remedy}`);
}
