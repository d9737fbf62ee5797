// Pure functions of the SDK's messages.

import type {
  AssistantContent,
  Instructions,
  ModelMessage,
  ToolApprovalRequest,
  ToolCallPart,
  ToolContent,
  ToolResultPart,
} from "ai";

export type AssistantPart = Exclude<AssistantContent, string>[number];
export type ToolPart = ToolContent[number];
type Part = Exclude<ModelMessage["content"], string>[number];

interface StoredRequest {
  instructions?: Instructions;
  messages: ModelMessage[];
}

/** A call with no result, and the request for its approval if it has one. */
export interface UnansweredCall {
  call: ToolCallPart;
  request: ToolApprovalRequest | undefined;
}

export function listParts<Type extends Part["type"]>(
  messages: ModelMessage[],
  type: Type,
): Extract<Part, { type: Type }>[] {
  const parts = messages.flatMap<Part>((it) => (typeof it.content === "string" ? [] : it.content));
  return parts.filter((part): part is Extract<Part, { type: Type }> => part.type === type);
}

export function listUnansweredCalls(messages: ModelMessage[]): UnansweredCall[] {
  const resultIds = new Set(listParts(messages, "tool-result").map((it) => it.toolCallId));
  const responses = listParts(messages, "tool-approval-response");
  const decidedIds = new Set(responses.map((it) => it.approvalId));
  const requests = listParts(messages, "tool-approval-request");
  const undecided = requests.filter((it) => !decidedIds.has(it.approvalId));
  return listParts(messages, "tool-call")
    .filter((call) => !resultIds.has(call.toolCallId))
    .map((call) => ({ call, request: undecided.find((it) => it.toolCallId === call.toolCallId) }))
    // A provider sends the result of its own call in a later step.
    .filter(({ call, request }) => !call.providerExecuted || request !== undefined);
}

export function isAnswerTo(part: ToolPart, { call, request }: UnansweredCall): boolean {
  return part.type === "tool-result"
    ? part.toolCallId === call.toolCallId
    : part.approvalId === request?.approvalId;
}

/** Removes the calls with `callIds`, with their approvals and results. */
export function removeCalls(messages: ModelMessage[], callIds: Set<string>): ModelMessage[] {
  const requests = listParts(messages, "tool-approval-request");
  const removedRequests = requests.filter((it) => callIds.has(it.toolCallId));
  const approvalIds = new Set(removedRequests.map((it) => it.approvalId));
  const isKept = (part: Part) =>
    !("toolCallId" in part && callIds.has(part.toolCallId)) &&
    !("approvalId" in part && approvalIds.has(part.approvalId));
  return messages.flatMap((message) => {
    if (typeof message.content === "string") return [message];
    const content = (message.content as Part[]).filter(isKept);
    return content.length > 0 ? [{ ...message, content } as ModelMessage] : [];
  });
}

export function buildResultPart(
  call: ToolCallPart,
  output: ToolResultPart["output"],
): ToolResultPart {
  return { type: "tool-result", toolCallId: call.toolCallId, toolName: call.toolName, output };
}

export function appendToolParts(messages: ModelMessage[], content: ToolPart[]): ModelMessage[] {
  return content.length > 0 ? [...messages, { role: "tool", content }] : messages;
}

export function getText(message: ModelMessage): string {
  if (typeof message.content === "string") return message.content;
  return listParts([message], "text")
    .map((part) => part.text)
    .join("");
}

/** The JSON that a provider would be sent, with bytes in base64, which the SDK accepts too. */
export function encodeMessages(messages: ModelMessage[]): string {
  return JSON.stringify(messages, function (this: Record<string, unknown>, key, value) {
    // An input schema can produce one, and a provider could not serialize it.
    if (typeof value === "bigint") return String(value);
    // `value` has been through `toJSON` already, and a Buffer has one.
    const original = this[key];
    if (original instanceof ArrayBuffer) return new Uint8Array(original).toBase64();
    return original instanceof Uint8Array ? original.toBase64() : value;
  });
}

/** Restores each file's URL, which the SDK requires to be an instance. */
export function decodeMessages(json: string): ModelMessage[] {
  const { instructions = [], messages }: StoredRequest = JSON.parse(json).request;
  const outputs = listParts(messages, "tool-result").map((part) => part.output);
  const files = [
    ...listParts(messages, "file"),
    ...listParts(messages, "reasoning-file"),
    ...outputs.flatMap((output) => (output.type === "content" ? output.value : [])),
  ];
  for (const file of files) {
    const data = Object("data" in file && file.data);
    if (data.type === "url") data.url = new URL(data.url);
  }
  if (typeof instructions === "string")
    return [{ role: "system", content: instructions }, ...messages];
  return [instructions, messages].flat();
}
