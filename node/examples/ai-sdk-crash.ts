// A Vercel AI SDK call is killed just after a charge, and its session continues. It charges once.
// It needs no API key: node examples/ai-sdk-crash.ts

import { isStepCount, type ModelMessage, tool } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { Log, OutcomeUnknown } from "keelog";
import { getOperation, Session } from "keelog/ai";
import { z } from "zod";

import { bank, runWithCrash } from "./crash.ts";

/** Like a real model, it asks for the charge until it sees a result. */
const model = new MockLanguageModelV4({
  doGenerate: async ({ prompt }) => ({
    content: prompt.some((message) => message.role === "tool")
      ? [{ type: "text", text: "Your card has been charged." }]
      : [{ type: "tool-call", toolCallId: "call_1", toolName: "charge", input: '{"amount":40}' }],
    finishReason: { unified: "stop", raw: undefined },
    usage: {
      inputTokens: { total: 0, noCache: 0, cacheRead: 0, cacheWrite: 0 },
      outputTokens: { total: 0, text: 0, reasoning: 0 },
    },
    warnings: [],
  }),
});

const tools = {
  charge: tool({
    inputSchema: z.object({ amount: z.number() }),
    execute: ({ amount }, options) => bank.charge(amount, getOperation(options).id),
  }),
};

async function runTurn(log: Log, messages: ModelMessage[]): Promise<string> {
  const session = new Session(log, "order-17");
  return (await session.generateText({ model, tools, messages, stopWhen: isStepCount(5) })).text;
}

await runWithCrash(
  async () => runTurn(await Log.open("agent.keelog"), [{ role: "user", content: "Charge $40" }]),
  async () => {
    await using log = await Log.open("agent.keelog");
    try {
      return await runTurn(log, []);
    } catch (error) {
      if (!(error instanceof OutcomeUnknown)) throw error;
      console.log(`The outcome of ${error.tool}(${JSON.stringify(error.args)}) is unknown`);
      // The bank's records say that it ran.
      await log.settle(error.session, error.callId, { result: "charged" });
      return await runTurn(log, []);
    }
  },
);
