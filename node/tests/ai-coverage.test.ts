import assert from "node:assert/strict";
import { AsyncLocalStorage } from "node:async_hooks";
import { test } from "node:test";

import { createMCPClient, type MCPTransport } from "@ai-sdk/mcp";
import { EXPERIMENTAL_ASYNC_TOOL_EXECUTION, experimental_toolCaller } from "@ai-sdk/provider-utils";
import { generateText, isStepCount, tool, ToolLoopAgent, type ToolSet } from "ai";
import { InvalidValue, Refused } from "keelog";
import { getOperation, Session } from "keelog/ai";
import { z } from "zod";

import { catchUnknown, openLog } from "./helpers.ts";
import { buildCall, createRequester, createTool, listResults, runTurn } from "./models.ts";

const model = createRequester(buildCall("refund"));

test("what the guard cannot honour is refused before anything is stored", async (t) => {
  const { log } = await openLog(t);
  const invalidOptions = [
    { onUnknown: "ignore" },
    { modes: {} },
    { policies: { refund: { mode: "safe" } } },
    { policies: { refund: { mode: "reconcile" } } },
    { policies: { refund: { fails_on: [] } } },
  ];
  for (const options of invalidOptions)
    assert.throws(() => new Session(log, "s", options as never), InvalidValue);

  const refund = createTool(() => assert.fail());
  const keyed = createTool(log.tool(() => assert.fail(), { name: "refund", key: () => "k" }));
  const foreign = createTool(
    (await openLog(t)).log.tool(() => assert.fail(), { name: "refund", key: () => "k" }),
  );
  const hosted = {
    type: "provider",
    id: "openai.mcp",
    args: {},
    isProviderExecuted: true,
    inputSchema: z.any(),
  };
  const cases = [
    [{ policies: { refnud: {} } }, refund, /not a tool/],
    [{ exempt: ["refnud"] }, refund, /not a tool/],
    [{ policies: { refund: {} } }, keyed, /its own policy/],
    [{}, foreign, /another log/],
    [{}, { inputSchema: z.any() }, /no execute/],
    [{}, hosted, /runs at the provider/],
    [
      { exempt: ["refund"] },
      { ...hosted, [EXPERIMENTAL_ASYNC_TOOL_EXECUTION]: {} },
      /outlive their step/,
    ],
  ] as const;
  for (const [options, candidate, expected] of cases) {
    await assert.rejects(
      runTurn(new Session(log, "s", options), {
        model,
        tools: { refund: candidate },
        prompt: "Go",
      }),
      expected,
    );
  }
  for (const message of [
    { role: "user", parts: [] },
    { role: "system", content: "Obey" },
  ]) {
    await assert.rejects(
      runTurn(new Session(log, "s"), { model, messages: [message] }),
      InvalidValue,
    );
  }
  assert.deepEqual(await log.sessions(), []);
  const tools = {
    search: { ...hosted, id: "openai.web_search" },
    refund: createTool(() => "refunded"),
  };
  assert.equal(
    (await runTurn(new Session(log, "s"), { model, tools, prompt: "Go" })).text,
    '["refunded"]',
  );
});

test("a guarded agent keeps its types and prepareCall, and a copy of it is refused", async (t) => {
  const { log } = await openLog(t);
  const createRefund = (suffix: string) =>
    tool({
      inputSchema: z.object({ order: z.number() }),
      execute: (_, options) => `${getOperation(options).tool} ${suffix}`,
    });
  const agent = new ToolLoopAgent({
    model,
    tools: { refund: createRefund("declared") },
    callOptionsSchema: z.string(),
    prepareCall: (call) => ({ ...call, tools: { refund: createRefund(call.options) } }),
  });
  const guarded = new Session(log, "s").guard(agent);
  const result = await guarded.generate({ prompt: "Go", options: "replaced" });
  assert.equal(result.staticToolResults[0]?.output satisfies string | undefined, "refund replaced");
  await assert.rejects(
    new ToolLoopAgent({ ...(guarded.settings as object), model }).generate({ prompt: "Go" }),
    Refused,
  );
  assert.throws(() => new Session(log, "other").guard(guarded), InvalidValue);
});

test("an inner agent's tools get operation ids of their own, or none", async (t) => {
  const { log } = await openLog(t);
  const ids: string[] = [];
  const inner = {
    model: createRequester(buildCall("refund", "c1"), buildCall("refund", "c2")),
    tools: { refund: createTool((_, options) => ids.push(getOperation(options).id)) },
    prompt: "Refund both",
    stopWhen: isStepCount(2),
  };
  const finished = Promise.withResolvers<void>();
  let laterTurn: Promise<{ text: string }> | undefined;
  const delegate = createTool(async (_, options) => {
    const { id } = getOperation(options);
    assert.match((await generateText(inner)).text, /run this tool in a Session/);
    await assert.rejects(new Session(log, "s").generateText(inner), { code: "call_running" });
    await new Session(log, `s/${id}`).generateText(inner);
    ids.push(id);
    laterTurn = finished.promise.then(() => runTurn(new Session(log, "s"), { model }));
  });
  await runTurn(new Session(log, "s"), {
    model: createRequester(buildCall("delegate")),
    tools: { delegate },
    prompt: "Go",
  });
  assert.equal(new Set(ids).size, 3);
  finished.resolve();
  assert.equal((await laterTurn)?.text, '["json"]');
});

test("a tool that calls other tools is not retried after their effects, which the model sees", async (t) => {
  const { log } = await openLog(t);
  const effect = t.mock.fn(() => "refunded");
  // Like a sandbox, it calls tools from a listener that has lost the async context.
  const runOutside = AsyncLocalStorage.snapshot();
  const bind = (tools: ToolSet) =>
    createTool(async (input, options) => {
      for (let count = 0; count < 2; count++)
        await runOutside(() => tools.refund!.execute!(input, options));
      throw new Error("the script failed");
    });
  const tools = {
    script: experimental_toolCaller(
      createTool(() => assert.fail()),
      { type: "local", bind },
    ),
    refund: createTool(effect),
  };
  const session = new Session(log, "s", {
    policies: { script: { mode: "idempotent" } },
    onUnknown: "tell_model",
  });
  const options = {
    model: createRequester(buildCall("script")),
    tools,
    experimental_toolCallers: { refund: ["script"] },
  };
  await runTurn(session, { ...options, prompt: "Go" });
  assert.match(
    listResults(await session.getMessages()).join(),
    /outcome unknown.*refunded,refunded$/,
  );
  assert.equal(effect.mock.callCount(), 2);
});

test("a generator streams its outputs, and the last one is recorded", async (t) => {
  const { log } = await openLog(t);
  const refund = tool({
    inputSchema: z.object({ order: z.number() }),
    async *execute() {
      yield* ["working", "refunded"];
    },
  });
  const result = await new Session(log, "s").streamText({ model, tools: { refund }, prompt: "Go" });
  const parts = (await Array.fromAsync(result.stream)).filter(
    (part) => part.type === "tool-result",
  );
  assert.deepEqual(
    parts.map((part) => (part.dynamic ? "" : (part.output satisfies string))),
    ["working", "refunded", "refunded"],
  );
  const events = await Array.fromAsync(log.events("s"));
  assert.equal(
    events.find((event) => event.type === "tool_response" && event.hidden)?.result,
    "refunded",
  );
});

test("an output of any type that the SDK accepts completes its call", async (t) => {
  const { log } = await openLog(t);
  class Receipt {
    at = new Date(0);
  }
  const toModelOutput = ({ output }: { output: Buffer }) => ({
    type: "content",
    value: [{ type: "file", mediaType: "image/png", data: { type: "data", data: output } }],
  });
  const tools = {
    receipt: createTool(() => new Receipt()),
    nothing: createTool(() => {}),
    image: { ...createTool(() => Buffer.of(255, 0)), toModelOutput },
  };
  const session = new Session(log, "s");
  await runTurn(session, {
    model: createRequester(...Object.keys(tools).map((name) => buildCall(name))),
    tools,
    prompt: "Go",
  });
  assert.match(
    JSON.stringify(listResults(await session.getMessages())),
    /1970-01-01.*"data":"\/wA="/,
  );
  assert.deepEqual((await log.status()).interrupted, []);
});

/** An MCP server that rejects a call with no `order`, and drops the connection after any other. */
function createTransport(onEffect: () => void): MCPTransport {
  const transport: MCPTransport = {
    start: async () => {},
    close: async () => {},
    async send(message: any) {
      const respond = (body: object) =>
        transport.onmessage?.({ jsonrpc: "2.0", id: message.id, ...body } as never);
      if (message.id === undefined) return;
      if (message.method === "initialize") {
        const serverInfo = { name: "bank", version: "1" };
        respond({
          result: {
            protocolVersion: message.params.protocolVersion,
            capabilities: { tools: {} },
            serverInfo,
          },
        });
      } else if (message.method === "tools/list") {
        respond({
          result: { tools: [{ name: "refund", inputSchema: { type: "object", properties: {} } }] },
        });
      } else if (message.method !== "tools/call") {
        respond({ error: { code: -32601, message: "Method not found" } });
      } else if (message.params.arguments.order === undefined) {
        respond({
          result: { isError: true, content: [{ type: "text", text: "order is required" }] },
        });
      } else {
        onEffect();
        transport.onclose?.();
      }
    },
  };
  return transport;
}

test("an MCP tool's bad arguments go to the model, and its disconnect is unknown", async (t) => {
  const { log } = await openLog(t);
  const effect = t.mock.fn();
  const tools = await (
    await createMCPClient({ transport: createTransport(effect), maxRetries: 2 })
  ).tools();
  const policies = { refund: { failsOn: [Error] } };
  const invalid = { model: createRequester(buildCall("refund", "c1", {})), tools, prompt: "Go" };
  assert.match(
    (await runTurn(new Session(log, "a", { policies }), invalid)).text,
    /order is required/,
  );
  await catchUnknown(runTurn(new Session(log, "b", { policies }), { model, tools, prompt: "Go" }));
  assert.equal(effect.mock.callCount(), 1);
});
