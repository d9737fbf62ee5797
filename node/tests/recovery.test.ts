import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";

import type { Operation } from "keelog";

import {
  crashChild,
  createDirectory,
  createGate,
  openLog,
  readEffects,
  startChild,
} from "./helpers.ts";

/** Each session is named after its tool, and all of them are in their tools at the crash. */
function buildCrash(options: string[]): string {
  return `
    let count = 0;
    const effect = (args, { id }) => {
      recordEffect(id);
      if (++count === ${options.length}) crash();
      return new Promise(() => {});
    };
    for (const options of [${options}]) {
      log.run(options.name, () => log.tool(effect, options)({ at: new Date(0) }), { environment: "v1" });
    }`;
}

test("recoverAll retries, observes or leaves each call that a crash interrupted", async (t) => {
  const path = join(createDirectory(), "log");
  await crashChild(
    t,
    path,
    buildCrash([
      `{ name: "retried", mode: "idempotent" }`,
      `{ name: "keyed", mode: "idempotent", key: () => "k" }`,
      `{ name: "observed", mode: "reconcile", observer() {} }`,
      `{ name: "unsafe" }`,
    ]),
  );
  const { log } = await openLog(t, path);
  const effect = t.mock.fn((_args: { at: Date }, _operation: Operation) => "done");
  const tools = [
    log.tool(effect, { name: "retried", mode: "idempotent" }),
    log.tool(effect, { name: "keyed", mode: "idempotent", key: () => "k" }),
    log.tool(effect, {
      name: "observed",
      mode: "reconcile",
      observer: () => ({ status: "happened", result: "done" }),
    }),
    log.tool(effect, { name: "unsafe" }),
  ];
  assert.equal((await log.recoverAll(tools, { environment: "v2" })).left.length, 4);
  await assert.rejects(
    log.recoverAll([...tools, log.tool(effect, { name: "unsafe" })]),
    /two tools/,
  );

  const { resumed, left } = await log.recoverAll(tools, { environment: "v1" });
  assert.deepEqual(
    resumed.map(({ run }) => run.session),
    ["keyed", "observed", "retried"],
  );
  for (const { run, history } of resumed) {
    assert.equal(history.at(-1)?.result, "done");
    await run.use(() => run.reply("Sorry for the wait."));
  }
  assert.deepEqual(
    left.map(({ plan }) => [plan.session, plan.unanswered[0]?.args]),
    [["unsafe", { at: new Date(0) }]],
  );
  assert.match(left[0]!.obstacles[0]!, /may have run/);
  assert.equal(effect.mock.callCount(), 2);
  for (const {
    arguments: [args, { id, attempt }],
  } of effect.mock.calls) {
    assert.deepEqual(
      [args, attempt, readEffects(path).includes(id)],
      [{ at: new Date(0) }, 2, true],
    );
  }
});

test("a call that waits for an approval runs only if recoverAll is told to", async (t) => {
  const { log } = await openLog(t);
  const effect = t.mock.fn((_args: object) => "refunded");
  const refund = log.tool(effect, { name: "refund" });
  await log.run("s", async (run) => {
    await run.userMessage("Refund it");
    await run.appendAs("anthropic", [{ type: "tool_use", id: "t1", name: "refund", input: {} }]);
    run.leave();
  });
  assert.deepEqual([(await log.recoverAll([refund])).left.length, effect.mock.callCount()], [1, 0]);
  const { resumed } = await log.recoverAll([refund], { undispatched: "run" });
  assert.deepEqual([resumed.length, effect.mock.callCount()], [1, 1]);
});

test("an aborted recoverAll still records its running tool, and releases its runs", async (t) => {
  const path = join(createDirectory(), "log");
  await crashChild(t, path, buildCrash([`{ name: "slow", mode: "idempotent" }`]));
  const { log } = await openLog(t, path);
  const [gate, controller] = [createGate(), new AbortController()];
  const tools = [log.tool(gate.enter, { name: "slow", mode: "idempotent" })];
  const recovery = log.recoverAll(tools, { environment: "v1", signal: controller.signal });
  await gate.started;
  controller.abort();
  await assert.rejects(recovery, { name: "AbortError" });
  assert.deepEqual((await log.status()).interrupted, []);
  gate.release("done");
  while ((await log.status()).interrupted.length === 0) await setTimeout(5);
  assert.equal((await log.history("slow")).at(-1)?.result, "done");
});

test("watchInterrupted yields the session of a worker that dies", async (t) => {
  const { log, path } = await openLog(t);
  const worker = startChild(
    t,
    path,
    `
    const hang = log.tool(() => (console.log("started"), new Promise((resolve) => process.stdin.on("data", resolve))), { name: "hang" });
    await log.run("s", () => hang());`,
  );
  const watch = log.watchInterrupted();
  const next = watch.next();
  await worker.readLine();
  assert.deepEqual((await log.status()).interrupted, []);
  worker.child.kill("SIGKILL");
  const { value: plan } = await next;
  assert.deepEqual([plan?.session, plan?.unanswered[0]?.status], ["s", "indeterminate"]);
  await log.close();
  assert.equal((await watch.next()).done, true);
});
