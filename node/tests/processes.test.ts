import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { Worker } from "node:worker_threads";

import {
  buildPrelude,
  catchUnknown,
  createDirectory,
  openLog,
  PACKAGE_DIRECTORY,
  readEffects,
  startChild,
  startProcess,
} from "./helpers.ts";

const PYTHON = join(PACKAGE_DIRECTORY, "../python/.venv/bin/python");
const REFUND_ALL = `
  const refund = log.tool(({ order }) => recordEffect(order), { name: "refund", key: ({ order }) => order });
  await Promise.all(Array.from({ length: 30 }, (_, order) => refund({ order })));`;

function startWorker(path: string, source: string): Worker {
  return new Worker(
    new URL(`data:text/javascript,${encodeURIComponent(buildPrelude(path) + source)}`),
  );
}

test("a process exits by itself with an open log, and only after its writes", async (t) => {
  const path = join(createDirectory(), "log");
  const source = `
    const run = await log.startRun("s");
    await log.follow("s").next();
    await log.watchInterrupted({ signal: AbortSignal.timeout(1) }).next().catch(() => {});
    await log.startRun("s", { timeout: 1e9, signal: AbortSignal.timeout(1) }).catch(() => {});
    run.userMessage("not awaited").then(() => console.log("durable"));`;
  for (const isClient of [false, true]) {
    if (isClient) await (await openLog(t, path)).log.delete("s");
    const child = startChild(t, path, source);
    assert.deepEqual([await child.readLine(), await child.exited], ["durable", 0]);
  }
});

test("processes and worker threads share the keys of one log", async (t) => {
  const path = join(createDirectory(), "log");
  const exits = [0, 1].flatMap(() => [
    startChild(t, path, REFUND_ALL).exited,
    once(startWorker(path, REFUND_ALL), "exit").then(([code]) => code),
  ]);
  assert.deepEqual(await Promise.all(exits), [0, 0, 0, 0]);
  assert.deepEqual([readEffects(path).length, new Set(readEffects(path)).size], [30, 30]);
});

test("a worker thread that is terminated in a tool releases its key as unknown", async (t) => {
  const path = join(createDirectory(), "log");
  const worker = startWorker(
    path,
    `
    import { parentPort } from "node:worker_threads";
    log.followAll({ from: 1n << 60n }).next();
    await log.tool(() => (parentPort.postMessage(0), once(parentPort, "message")), { name: "t", key: () => "k" })();
    import { once } from "node:events";`,
  );
  await once(worker, "message");
  const { log } = await openLog(t, path);
  await worker.terminate();
  await catchUnknown(log.tool(() => assert.fail(), { name: "t", key: () => "k" })({}));
});

test("the event loop runs while the process that writes the files is stopped", async (t) => {
  const path = join(createDirectory(), "log");
  const leader = startChild(t, path, `console.log("open"); process.stdin.resume();`);
  await leader.readLine();
  const { log } = await openLog(t, path);
  const [run, left] = [await log.startRun("s"), await log.startRun("left")];
  const keyed = log.tool(() => 1, { name: "keyed", key: () => "k" });
  const inRun = log.tool(() => 1, { name: "inRun", key: () => "k" });
  leader.child.kill("SIGSTOP");
  await setTimeout(100);
  const waits = [
    run.userMessage("a"),
    run.execute(inRun, {}),
    run.userMessage("x".repeat(2 << 20)),
    keyed({}),
    log.startRun("other"),
    log.history("left"),
    log.sessions(),
    log.status(),
    log.events("s").next(),
    log.follow("s").next(),
    log.followAll().next(),
  ];
  left.leave();
  assert.equal(await Promise.race([waits[0], setTimeout(100, "timer")]), "timer");
  leader.child.kill("SIGCONT");
  await Promise.all(waits);
});

test(
  "Python shares keys and sessions with Node",
  { skip: !existsSync(PYTHON) && !process.env.CI && "run python/check first" },
  async (t) => {
    const { log, path } = await openLog(t);
    type Args = { order: number; account: bigint };
    const refund = log.tool(({ account }: Args) => ({ by: "node", account }), {
      name: "refund",
      key: ({ order }) => order,
    });
    const account = 2n ** 70n;
    await refund({ order: 1, account });
    const python = startProcess(t, PYTHON, [
      "-c",
      `
import keelog, sys
with keelog.Log(sys.argv[1]) as log:
    @log.tool(key=lambda order: order)
    def refund(account, order):
        return {"by": "python", "account": account}
    assert refund(2**70, 1) == {"by": "node", "account": 2**70}
    with log.run("chat"):
        refund(2**70, 2)`,
      path,
    ]);
    assert.equal(await python.exited, 0);
    assert.deepEqual(await refund({ order: 2, account }), { by: "python", account });
    assert.deepEqual((await log.history("chat"))[0]?.args, { account, order: 2 });
  },
);
