// Mock models, and one way to run a turn through each of the SDK's entry points.

import { isStepCount, type ModelMessage, simulateReadableStream, tool, ToolLoopAgent } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import type { Session } from "keelog/ai";
import { z } from "zod";

type Prompt = MockLanguageModelV4["doGenerateCalls"][number]["prompt"];
type Reply = Awaited<ReturnType<MockLanguageModelV4["doGenerate"]>>["content"];
export type Options = Record<string, any>;

const USAGE = {
  inputTokens: { total: 0, noCache: 0, cacheRead: 0, cacheWrite: 0 },
  outputTokens: { total: 0, text: 0, reasoning: 0 },
};

export function buildCall(
  toolName: string,
  toolCallId = `call_${toolName}`,
  input: object = { order: 17 },
) {
  return { type: "tool-call", toolCallId, toolName, input: JSON.stringify(input) } as const;
}

export function createModel(
  respond: (prompt: Prompt) => Reply | Promise<Reply>,
  finish: "stop" | "length" = "stop",
) {
  const ending = { finishReason: { unified: finish, raw: undefined }, usage: USAGE };
  return new MockLanguageModelV4({
    supportedUrls: { "*/*": [/.*/] },
    doGenerate: async ({ prompt }) => ({ content: await respond(prompt), warnings: [], ...ending }),
    doStream: async ({ prompt }) => {
      const chunks = (await respond(prompt)).flatMap((part): any[] =>
        part.type === "text" || part.type === "reasoning"
          ? [
              { type: `${part.type}-start`, id: "0", providerMetadata: part.providerMetadata },
              { type: `${part.type}-delta`, id: "0", delta: part.text },
              { type: `${part.type}-end`, id: "0" },
            ]
          : [part],
      );
      return {
        stream: simulateReadableStream({ chunks: [...chunks, { type: "finish", ...ending }] }),
      };
    },
  });
}

/** The value of each result that the model is shown. */
export function listResults(prompt: Prompt | ModelMessage[]): unknown[] {
  const parts = prompt.flatMap((message): any[] =>
    message.role === "tool" ? message.content : [],
  );
  return parts
    .filter((it) => it.type === "tool-result")
    .map(({ output }) => output.value ?? output.type);
}

/** Like a real model, it sends `reply` until it sees a result. Then it answers with the results. */
export function createRequester(...reply: Reply) {
  return createModel((prompt) => {
    const results = listResults(prompt);
    return results.length === 0 ? reply : [{ type: "text", text: JSON.stringify(results) }];
  });
}

export function createTool(execute: (input: any, options: any) => unknown) {
  return tool({ inputSchema: z.object({ order: z.number() }), execute });
}

function splitAgentOptions({ prompt, messages, abortSignal, timeout, ...settings }: Options) {
  const agent = new ToolLoopAgent({ model: settings.model, ...settings });
  return [agent, { prompt, messages, abortSignal, timeout } as any] as const;
}

/** Throws the stream's error part, as `generateText` would. */
async function consumeStream(result: { stream: AsyncIterable<any> }) {
  const parts = await Array.fromAsync(result.stream);
  const failure = parts.find((part) => part.type === "error" || part.type === "abort");
  if (failure !== undefined) throw failure.error ?? new DOMException(failure.reason, "AbortError");
  return result;
}

const ENTRY_POINTS: Record<string, (session: Session, options: any) => Promise<any>> = {
  generateText: (session, options) => session.generateText(options),
  streamText: async (session, options) => consumeStream(await session.streamText(options)),
  "agent.generate": (session, options) => {
    const [agent, call] = splitAgentOptions(options);
    return session.guard(agent).generate(call);
  },
  "agent.stream": async (session, options) => {
    const [agent, call] = splitAgentOptions(options);
    return consumeStream(await session.guard(agent).stream(call));
  },
};

export const ENTRY_POINT_NAMES = Object.keys(ENTRY_POINTS);

/** With no `prompt` or `messages`, the turn continues the session. */
export async function runTurn(session: Session, options: Options, entryPoint = "generateText") {
  const input = "prompt" in options ? {} : { messages: [] };
  const defaults = {
    stopWhen: isStepCount(5),
    onError() {},
    telemetry: { isEnabled: false },
    ...input,
  };
  const result = await ENTRY_POINTS[entryPoint]!(session, { ...defaults, ...options });
  const content: any[] = await result.content;
  const approvalIds = content
    .filter((it) => it.type === "tool-approval-request")
    .map((it) => it.approvalId);
  return { text: (await result.text) as string, approvalIds: approvalIds as string[] };
}

export function buildApproval(approvalId: string | undefined, approved = true): ModelMessage[] {
  return [
    {
      role: "tool",
      content: [{ type: "tool-approval-response", approvalId: approvalId!, approved }],
    },
  ];
}

/** For the source of a child process, after the prelude of helpers.ts. */
export const CHILD_IMPORTS = `
  import { getOperation, Session } from "keelog/ai";
  import { buildApproval, buildCall, createRequester, createTool, runTurn } from "./tests/models.ts";`;
