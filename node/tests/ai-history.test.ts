import assert from "node:assert/strict";
import { test, type TestContext } from "node:test";

import {
  createAgentUIStream,
  experimental_createSteering,
  readUIMessageStream,
  ToolLoopAgent,
  type UIMessage,
} from "ai";
import { Session } from "keelog/ai";
import { z } from "zod";

import { openLog } from "./helpers.ts";
import {
  buildApproval,
  buildCall,
  createModel,
  createRequester,
  createTool,
  listResults,
  runTurn,
} from "./models.ts";

/** Returns a session that waits for the approval of each of `callIds`. */
async function requestApprovals(t: TestContext, callIds = ["c1"]) {
  const { log } = await openLog(t);
  const [session, refund] = [new Session(log, "s"), t.mock.fn(() => "refunded")];
  const options = {
    model: createRequester(...callIds.map((id) => buildCall("refund", id))),
    tools: { refund: createTool(refund) },
    toolApproval: { refund: "user-approval" },
  };
  const { approvalIds } = await runTurn(session, { ...options, prompt: "Go" });
  const send = async (messages: unknown[], to = session) =>
    (await runTurn(to, { ...options, messages })).text;
  return { log, session, refund, approvalIds, send };
}

test("every call of a step is answered at once, and a denied one never runs", async (t) => {
  const { session, refund, approvalIds, send } = await requestApprovals(t, ["c1", "c2"]);
  await assert.rejects(send(buildApproval(approvalIds[0])), /"c2" also waits/);
  const answers = [...buildApproval(approvalIds[0]), ...buildApproval(approvalIds[1], false)];
  assert.equal(
    await send([...answers, { role: "user", content: "Only one" }]),
    '["refunded","execution-denied"]',
  );
  assert.equal((await session.getMessages()).at(-2)?.content, "Only one");
  await assert.rejects(send(buildApproval(approvalIds[1])), { code: "wrong_status" });
  assert.equal(refund.mock.callCount(), 1);
});

test("an approval for a tool that the turn lacks leaves its call waiting", async (t) => {
  const { session, approvalIds, send } = await requestApprovals(t);
  const messages = buildApproval(approvalIds[0]);
  await assert.rejects(runTurn(session, { model: createRequester(), messages }), /no execute/);
  assert.equal(await send(messages), '["refunded"]');
});

test("a new message drops a waiting call, and its late approval is refused", async (t) => {
  const { refund, approvalIds, send } = await requestApprovals(t);
  assert.equal(await send([{ role: "user", content: "Never mind" }]), '["execution-denied"]');
  await assert.rejects(send(buildApproval(approvalIds[0])), { code: "wrong_status" });
  assert.equal(refund.mock.callCount(), 0);
});

test("a saved approval is refused in another session, after a summary and after retention", async (t) => {
  const { log, session, refund, approvalIds, send } = await requestApprovals(t);
  const approval = buildApproval(approvalIds[0]);
  const saved = [...(await session.getMessages()), ...approval];
  assert.equal(await send(saved), '["refunded"]');
  const checkRefused = async (target: Session) => {
    for (const messages of [saved, approval])
      await assert.rejects(send(messages, target), { code: "unknown_call" });
  };
  await checkRefused(new Session(log, "other"));
  await log.summarize("s", (await log.history("s")).at(-1)!.seq, "Order 17 was refunded.");
  assert.match(
    JSON.stringify(await session.getMessages()),
    /^\[\{"role":"user".*was refunded[^{]*\]$/,
  );
  await checkRefused(session);
  assert.deepEqual(await log.deleteEndedBefore(new Date(Date.now() + 60_000)), ["s"]);
  await checkRefused(session);
  assert.equal(refund.mock.callCount(), 1);
});

test("an exempt tool with no execute takes its result from the next turn", async (t) => {
  const { log } = await openLog(t);
  const options = {
    model: createRequester(buildCall("ask")),
    tools: { ask: { inputSchema: z.any() } },
  };
  const result = {
    type: "tool-result",
    toolCallId: "call_ask",
    toolName: "ask",
    output: { type: "text", value: "yes" },
  };
  const cases = [
    [{ role: "tool", content: [result] }, /^\["yes"\]$/],
    [{ role: "user", content: "Hello?" }, /outcome unknown/],
  ] as const;
  for (const [message, expected] of cases) {
    const session = new Session(log, message.role, { exempt: ["ask"] });
    await runTurn(session, { ...options, prompt: "Go" });
    assert.match((await runTurn(session, { ...options, messages: [message] })).text, expected);
    assert.equal(listResults(await session.getMessages()).length, 1);
  }
});

test("a chat client can send its whole conversation, approvals included", async (t) => {
  const { log } = await openLog(t);
  const [session, refund] = [new Session(log, "s"), t.mock.fn(() => "refunded")];
  const tools = { refund: createTool(refund), lookup: createTool(() => "found") };
  const model = createRequester(buildCall("lookup"), buildCall("refund"));
  const agent = session.guard(
    new ToolLoopAgent({ model, tools, toolApproval: { refund: "user-approval" } }),
  );
  const buildQuestion = (text: string): UIMessage => ({
    id: text,
    role: "user",
    parts: [{ type: "text", text }],
  });
  const send = async (uiMessages: UIMessage[], message?: UIMessage) => {
    const stream = await createAgentUIStream({ agent, uiMessages });
    const states = readUIMessageStream({
      stream,
      message: structuredClone(message),
      terminateOnError: true,
    });
    return { ...(await Array.fromAsync(states)).at(-1)!, id: "reply" };
  };
  const request = await send([buildQuestion("Refund it")]);
  const part: any = request.parts.find((it) => it.type === "tool-refund");
  Object.assign(part, {
    state: "approval-responded",
    approval: { ...part.approval, approved: true },
  });
  const reply = await send([buildQuestion("Refund it"), request], request);
  await send([buildQuestion("Refund it"), reply, buildQuestion("Thanks")]);
  const messages = await session.getMessages();
  assert.deepEqual(
    messages.filter((it) => it.role !== "tool").map((it) => it.role),
    ["user", "assistant", "assistant", "user", "assistant"],
  );
  assert.deepEqual([listResults(messages), refund.mock.callCount()], [["found", "refunded"], 1]);
});

test("a later turn gives the model the same prompt, with files, system messages and reused ids", async (t) => {
  const { log } = await openLog(t);
  const session = new Session(log, "s");
  const model = createModel((prompt) =>
    listResults(prompt).length < 2 ? [buildCall("count", "same")] : [{ type: "text", text: "Two" }],
  );
  let count = 0;
  const tools = { count: createTool(() => ++count) };
  const content = [
    {
      type: "file",
      mediaType: "image/png",
      data: { type: "url", url: new URL("https://example.com/a.png") },
    },
    { type: "file", mediaType: "image/png", data: "/wA=" },
  ];
  const messages = [
    { role: "system", content: "Be brief." },
    { role: "user", content },
  ];
  await runTurn(session, { model, tools, messages, allowSystemInMessages: true });
  await runTurn(session, { model, tools, prompt: "More" });
  const [before, after] = model.doGenerateCalls
    .slice(-2)
    .map((call) => JSON.parse(JSON.stringify(call.prompt)));
  assert.deepEqual([after.slice(0, -2), count], [before, 2]);
});

test("a call that the SDK skips is not stored, and pruning does not edit the history", async (t) => {
  const { log } = await openLog(t);
  const session = new Session(log, "s");
  const tools = { refund: createTool(() => assert.fail()) };
  await runTurn(session, {
    model: createModel(() => [{ type: "text", text: "I will" }, buildCall("refund")], "length"),
    tools,
    prompt: "Go",
  });
  const model = createModel((prompt) => [{ type: "text", text: `${prompt.length} seen` }]);
  const prepareStep = ({ messages }: { messages: unknown[] }) => ({ messages: messages.slice(-1) });
  assert.equal((await runTurn(session, { model, prompt: "Again", prepareStep })).text, "1 seen");
  assert.deepEqual(
    (await log.history("s")).map((event) => event.type),
    ["user_message", "assistant_message", "user_message", "assistant_message"],
  );
});

test("a steering message is stored", async (t) => {
  const { log } = await openLog(t);
  const [session, steering] = [new Session(log, "s"), experimental_createSteering()];
  const tools = { refund: createTool(() => void steering.steer("And send a receipt")) };
  await runTurn(session, {
    model: createRequester(buildCall("refund")),
    tools,
    prompt: "Go",
    experimental_steering: steering,
  });
  assert.match(JSON.stringify((await session.getMessages())[3]), /"user".*And send a receipt/);
});

for (const answer of ["approval", "denial", "new message"]) {
  test(`a waiting session is kept from deletion until its ${answer}`, async (t) => {
    const { log, session, approvalIds, send } = await requestApprovals(t);
    const deleteEnded = () => log.deleteEndedBefore(new Date(Date.now() + 60_000));
    await assert.rejects(send(buildApproval("another")), { code: "unknown_call" });
    await log.summarize("s", (await log.history("s")).at(-1)!.seq, "A refund was requested.");
    assert.deepEqual((await log.recoverAll([])).resumed, []);
    assert.deepEqual(await deleteEnded(), []);
    await assert.rejects(log.delete("s"), { code: "delete_needs_force" });

    const approval = buildApproval(approvalIds[0], answer === "approval");
    await send(answer === "new message" ? [{ role: "user", content: "No" }] : approval);
    const expected = answer === "approval" ? "refunded" : "execution-denied";
    assert.deepEqual(listResults(await session.getMessages()), [expected]);
    assert.deepEqual((await log.status()).interrupted, []);
    assert.deepEqual(await deleteEnded(), ["s"]);
  });
}

test("of two simultaneous approval requests, one is answered and the other is dropped", async (t) => {
  const { log } = await openLog(t);
  const [session, refund] = [new Session(log, "s"), t.mock.fn(() => "refunded")];
  const [bothStarted, model] = [Promise.withResolvers<void>(), createRequester()];
  let startCount = 0;
  const requester = createModel(async () => {
    if (++startCount === 2) bothStarted.resolve();
    await bothStarted.promise;
    return [buildCall("refund")];
  });
  const options = {
    tools: { refund: createTool(refund) },
    toolApproval: { refund: "user-approval" },
  };
  const request = () => runTurn(session, { ...options, model: requester, prompt: "Go" });
  const turns = await Promise.all([request(), request()]);
  const approve = (index: number) =>
    runTurn(session, { ...options, model, messages: buildApproval(turns[index]!.approvalIds[0]) });
  assert.equal((await approve(0)).text, '["execution-denied","refunded"]');
  await assert.rejects(approve(1), { code: "wrong_status" });
  assert.deepEqual([refund.mock.callCount(), (await log.status()).interrupted], [1, []]);
});
