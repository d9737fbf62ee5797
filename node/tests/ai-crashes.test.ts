import assert from "node:assert/strict";
import { test } from "node:test";

import { getOperation, Session } from "keelog/ai";

import { catchUnknown, crashChild, openLog, readEffects, startChild } from "./helpers.ts";
import {
  buildApproval,
  buildCall,
  CHILD_IMPORTS,
  createRequester,
  createTool,
  listResults,
  runTurn,
} from "./models.ts";

for (const entryPoint of ["generateText", "agent.stream"]) {
  test(`${entryPoint}: a crash after the effect stops each turn until the call is settled`, async (t) => {
    const { log, path } = await openLog(t);
    await crashChild(
      t,
      path,
      `${CHILD_IMPORTS}
      const model = createRequester(
        { type: "reasoning", text: "It is due.", providerMetadata: { mock: { signature: "abc" } } },
        buildCall("lookup"),
        { ...buildCall("refund"), providerMetadata: { mock: { itemId: "fc_1" } } },
        buildCall("email"),
      );
      const tools = { lookup: createTool(() => "found"), refund: createTool(crash), email: createTool(() => recordEffect("email")) };
      await runTurn(new Session(log, "s"), { model, tools, prompt: "Refund it", toolCallConcurrency: 1 }, "${entryPoint}");`,
    );
    const model = createRequester(buildCall("refund"));
    const options = { model, tools: { refund: createTool(() => assert.fail()) } };
    const session = new Session(log, "s");
    await catchUnknown(runTurn(session, { ...options, prompt: "Hello?" }, entryPoint));
    const unknown = await catchUnknown(runTurn(session, options, entryPoint));
    assert.deepEqual([unknown.tool, unknown.args], ["refund", { order: 17 }]);
    await log.settle(unknown.session, unknown.callId, { result: { id: 9 } });

    assert.equal((await runTurn(session, options, entryPoint)).text, '["found",{"id":9}]');
    const [prompt, reply, , answer, ...rest] = await session.getMessages();
    assert.deepEqual([prompt?.content, answer?.role, rest], ["Refund it", "assistant", []]);
    assert.deepEqual(reply?.content, [
      { type: "reasoning", text: "It is due.", providerOptions: { mock: { signature: "abc" } } },
      { type: "tool-call", toolCallId: "call_lookup", toolName: "lookup", input: { order: 17 } },
      {
        type: "tool-call",
        toolCallId: "call_refund",
        toolName: "refund",
        input: { order: 17 },
        providerOptions: { mock: { itemId: "fc_1" } },
      },
    ]);
    assert.deepEqual([readEffects(path), (await log.status()).interrupted], [[], []]);
    assert.deepEqual(await log.deleteEndedBefore(new Date(Date.now() + 60_000)), ["s"]);
  });
}

test("after a crash, an idempotent tool is retried with its operation id, input and context", async (t) => {
  const { log, path } = await openLog(t);
  await crashChild(
    t,
    path,
    `${CHILD_IMPORTS}
    import { z } from "zod";
    const inputSchema = z.object({ at: z.number().transform((time) => new Date(time)) });
    const refund = { inputSchema, execute: (_, options) => (recordEffect(getOperation(options).id), crash()) };
    const session = new Session(log, "s", { policies: { refund: { mode: "idempotent" } } });
    await runTurn(session, { model: createRequester(buildCall("refund", "c1", { at: 5 })), tools: { refund }, prompt: "Go" });`,
  );
  const refund = {
    ...createTool(({ at }, options) => [at.getTime(), options.context, getOperation(options).id]),
    toModelOutput: ({ output }: { output: unknown[] }) => ({ type: "text", value: output.join() }),
  };
  const session = new Session(log, "s", { policies: { refund: { mode: "idempotent" } } });
  await assert.rejects(log.delete("s"), { code: "delete_needs_force" });
  const { text } = await runTurn(session, {
    model: createRequester(),
    tools: { refund },
    toolsContext: { refund: "tenant" },
  });
  assert.deepEqual(JSON.parse(text), [`5,tenant,${readEffects(path)[0]}`]);
});

for (const crashPoint of ["in the tool", "after the tool"]) {
  test(`a saved approval does not run its tool again after a crash ${crashPoint}`, async (t) => {
    const { log, path } = await openLog(t);
    const session = new Session(log, "s");
    const tools = { refund: createTool(() => assert.fail()) };
    const options = {
      model: createRequester(buildCall("refund")),
      tools,
      toolApproval: { refund: "user-approval" },
    };
    const messages = buildApproval(
      (await runTurn(session, { ...options, prompt: "Go" })).approvalIds[0],
    );
    await crashChild(
      t,
      path,
      `${CHILD_IMPORTS}
      const refund = createTool(() => (recordEffect("refund"), ${crashPoint === "in the tool"} && crash(), "refunded"));
      const messages = ${JSON.stringify(messages)};
      await runTurn(new Session(log, "s"), { model: createRequester(), tools: { refund }, messages, onToolExecutionEnd: crash });`,
    );
    if (crashPoint === "in the tool") {
      const unknown = await catchUnknown(runTurn(session, { ...options, messages }));
      await log.settle("s", unknown.callId, { result: "refunded" });
    }
    assert.equal((await runTurn(session, { ...options, messages })).text, '["refunded"]');
    assert.deepEqual(
      [listResults(await session.getMessages()), readEffects(path)],
      [["refunded"], ["refund"]],
    );
  });
}

test("an approval that several processes send at once runs its tool once", async (t) => {
  const { log, path } = await openLog(t);
  const session = new Session(log, "s");
  const { approvalIds } = await runTurn(session, {
    model: createRequester(buildCall("refund")),
    tools: { refund: createTool(() => assert.fail()) },
    toolApproval: { refund: "user-approval" },
    prompt: "Go",
  });
  const source = `${CHILD_IMPORTS}
    import { once } from "node:events";
    const refund = createTool(() => (recordEffect("refund"), "refunded"));
    const messages = ${JSON.stringify(buildApproval(approvalIds[0]))};
    console.log("ready");
    await once(process.stdin.resume(), "end");
    const options = { model: createRequester(), tools: { refund }, messages };
    console.log((await runTurn(new Session(log, "s"), options)).text);`;
  const children = Array.from({ length: 3 }, () => startChild(t, path, source));
  for (const { readLine } of children) assert.equal(await readLine(), "ready");
  for (const { child } of children) child.stdin.end();
  for (const { readLine } of children) assert.equal(await readLine(), '["refunded"]');
  assert.deepEqual(listResults(await session.getMessages()), ["refunded"]);
  assert.deepEqual([readEffects(path), (await log.status()).interrupted], [["refund"], []]);
});
