import assert from "node:assert/strict";
import { test } from "node:test";

import { Session } from "keelog/ai";

import { catchUnknown, crashChild, openLog } from "./helpers.ts";
import { buildApproval, buildCall, createRequester, createTool, runTurn } from "./models.ts";

const serverUrl = process.env.KEELOG_TEST_POSTGRES;
const skip = serverUrl === undefined && !process.env.CI && "KEELOG_TEST_POSTGRES names no server";

test("keys, recovery and a guarded session work on PostgreSQL", { skip }, async (t) => {
  const url = new URL(serverUrl!);
  url.searchParams.set("schema", `node_${crypto.randomUUID().slice(0, 8)}`);
  url.searchParams.set("lease_timeout", "3");
  const { log } = await openLog(t, url.href);
  const interrupted = log.watchInterrupted().next();
  await crashChild(
    t,
    url.href,
    `
    await log.run("crashed", () => log.tool(crash, { name: "refund", key: ({ order }) => order })({ order: 17 }));`,
  );
  await interrupted;

  const effect = t.mock.fn((_args: { order: number }) => "refunded again");
  const refund = log.tool(effect, { name: "refund", key: ({ order }) => order });
  const { session, callId } = await catchUnknown(refund({ order: 17 }));
  await assert.rejects(log.settle(session, callId, { error: "lost" }), {
    code: "settle_needs_force",
  });
  await log.settle(session, callId, { error: "lost", force: true });

  const chat = new Session(log, "chat");
  const options = {
    model: createRequester(buildCall("refund")),
    tools: { refund: createTool(refund) },
    toolApproval: { refund: "user-approval" },
  };
  const messages = buildApproval(
    (await runTurn(chat, { ...options, prompt: "Go" })).approvalIds[0],
  );
  const turns = [0, 1].map(() => runTurn(chat, { ...options, messages }));
  for (const { text } of await Promise.all(turns)) assert.equal(text, '["refunded again"]');
  const { resumed } = await log.recoverAll([refund]);
  assert.deepEqual(
    resumed.map(({ history }) => history.at(-1)?.result),
    ["refunded again"],
  );
  assert.equal(effect.mock.callCount(), 1);
});
