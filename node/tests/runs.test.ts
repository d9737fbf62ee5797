import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";

import { Blocked, Busy, KeelogError, Log, NoSuchSession, StorageError } from "keelog";

import { catchUnknown, createDirectory, createGate, openLog } from "./helpers.ts";

async function listTypes(events: AsyncIterable<{ type: string }>): Promise<string[]> {
  return Array.fromAsync(events, (event) => event.type);
}

test("a run records its messages and tools, and the dispatch comes before the effect", async (t) => {
  const { log } = await openLog(t);
  const inspect = log.tool((_args: object) => listTypes(log.events("s")), { name: "inspect" });
  await assert.rejects(inspect({}), { code: "no_current_run" });
  await log.run("s", async (run) => {
    assert.deepEqual(await Promise.all([run.systemMessage("a"), run.userMessage("b")]), [2, 3]);
    assert.deepEqual((await inspect({})).slice(-2), ["tool_call", "tool_dispatch"]);
    await run.custom("usage", { tokens: 3 });
    await run.reply("c");
  });
  assert.deepEqual(await listTypes(log.events("s", { fromSeq: 6 })), [
    "tool_response",
    "custom",
    "assistant_message",
    "run_ended",
  ]);
  assert.equal((await log.history("s")).length, 5);
  const [info] = await log.sessions();
  assert.deepEqual([info?.name, info?.events, info?.isInterrupted], ["s", 9, false]);
});

test("an error ends the run, and an open call blocks the next until it is settled", async (t) => {
  const { log } = await openLog(t);
  const email = log.tool((_args: object) => Promise.reject(new Error("lost")), { name: "email" });
  const unknown = await catchUnknown(log.run("s", () => email({})));
  assert.equal((await Array.fromAsync(log.events("s"))).at(-1)?.status, "failed");
  await assert.rejects(log.startRun("s"), Blocked);
  await assert.rejects(log.delete("s"), { code: "delete_needs_force" });
  await assert.rejects(log.settle("s", unknown.callId, {} as never), { code: "invalid_argument" });
  await log.settle("s", unknown.callId, { result: "sent", note: "found in the outbox" });
  await log.run("s", async (run) => assert.equal((await run.history()).at(-1)?.result, "sent"));
});

test("a session has one holder, and a wait for it can be aborted", async (t) => {
  const { log } = await openLog(t);
  const run = await log.startRun("s");
  await assert.rejects(log.startRun("s"), Busy);
  const signal = AbortSignal.timeout(20);
  await assert.rejects(log.startRun("s", { timeout: 60_000, signal }), { name: "TimeoutError" });
  const next = log.run("s", (it) => it.name, { timeout: 60_000 });
  await run.end();
  assert.notEqual(await next, run.name);
  await assert.rejects(run.reply("late"), { code: "handle_closed" });
});

test("a running tool holds its session after its run is left", async (t) => {
  const { log } = await openLog(t);
  const [gate, run] = [createGate(), await log.startRun("s")];
  const result = run.execute(log.tool(gate.enter, { name: "slow" }), {});
  await gate.started;
  run.leave();
  assert.deepEqual((await log.status()).interrupted, []);
  gate.release("done");
  await result;
  assert.equal((await log.status()).interrupted.length, 1);
});

test("appendAs returns the calls to run, and historyAs the next request", async (t) => {
  const { log } = await openLog(t);
  const effect = t.mock.fn(({ order }: { order: bigint }) => `refunded ${order}`);
  const refund = log.tool(effect, { name: "refund" });
  const toolCalls = ['{"order":9007199254740993}', '{"order":', "{}"].map((text, index) => ({
    id: `c${index}`,
    type: "function",
    function: { name: "refund", arguments: text },
  }));
  await log.run("s", async (run) => {
    await run.userMessage("Refund it");
    const calls = await run.appendAs("openai-chat", { role: "assistant", tool_calls: toolCalls });
    await assert.rejects(calls[0]!.execute(log.tool(effect, { name: "other" })), /not other/);
    assert.equal(await calls[0]!.execute(refund), "refunded 9007199254740993");
    await assert.rejects(calls[0]!.execute(refund), { code: "handle_closed" });
    await assert.rejects(calls[1]!.execute(refund), /plain object/);
    await calls[2]!.deny("Not allowed.");
    const { request, changes } = await run.historyAs<{ messages: { content: string }[] }>(
      "openai-chat",
    );
    assert.deepEqual([request.messages.length, changes], [5, []]);
    assert.match(request.messages[4]!.content, /never ran.*Not allowed/);
  });
  assert.equal(effect.mock.callCount(), 1);
  assert.match(
    JSON.stringify((await log.historyAs("s", "anthropic")).request),
    /"order":9007199254740993/,
  );
  await assert.rejects(log.historyAs("s", "nonsense"), {
    code: "unknown_variant",
    message: /anthropic/,
  });
});

test("iterators read in order, resume at a position, and end with the log", async (t) => {
  const { log } = await openLog(t);
  const followed = [Array.fromAsync(log.follow("s")), Array.fromAsync(log.followAll())] as const;
  await log.run("s", (run) =>
    Promise.all(
      Array.from({ length: 600 }, (_, index) => run.userMessage(`${index} ${"x".repeat(500)}`)),
    ),
  );
  const entries = await Array.fromAsync(log.allEvents());
  assert.deepEqual(
    entries.map(({ event }) => event.seq),
    Array.from({ length: 602 }, (_, index) => index + 1),
  );
  assert.deepEqual(
    await Array.fromAsync(log.allEvents({ from: entries[600]!.position })),
    entries.slice(600),
  );
  await log.close();
  assert.deepEqual(
    await followed[0],
    entries.map(({ event }) => event),
  );
  assert.deepEqual(await followed[1], entries);
});

test("an idle iterator rejects with its signal's reason", async (t) => {
  const { log } = await openLog(t);
  const signal = AbortSignal.timeout(20);
  const iterators = [
    log.follow("s", { signal }),
    log.followAll({ signal }),
    log.watchInterrupted({ signal }),
  ];
  await Promise.all(iterators.map((it) => assert.rejects(it.next(), { name: "TimeoutError" })));
});

test("errors have a class and a code", async (t) => {
  const { log, path } = await openLog(t);
  const file = join(createDirectory(), "file");
  writeFileSync(file, "text");
  const cases = [
    [() => log.history("missing"), NoSuchSession, "no_such_session"],
    [() => log.events("missing").next(), NoSuchSession, "no_such_session"],
    [() => log.acceptGap("checked"), KeelogError, "no_gap"],
    [() => log.startRun("s", { timeout: NaN }), KeelogError, "invalid_argument"],
    [() => Log.open(path, { maxRetries: -1 }), KeelogError, "invalid_argument"],
    [() => Log.open(pathToFileURL(file)), StorageError, "not_a_log"],
    [() => log.close().then(() => log.startRun("s")), StorageError, "closed"],
  ] as const;
  for (const [action, errorClass, code] of cases) {
    await assert.rejects(action, errorClass);
    await assert.rejects(action, { code });
  }
});
