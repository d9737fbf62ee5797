import assert from "node:assert/strict";
import { test } from "node:test";
import { runInNewContext } from "node:vm";

import { UnstorableResult } from "keelog";

import { catchUnknown, openLog } from "./helpers.ts";

const cycle: Record<string, unknown> = {};
cycle.self = cycle;
const shared = { id: 1 };
const PLAIN = [
  [null, true, "\ud83d", 0.1, -0, 2 ** 60, -1e300, 2n ** 53n + 1n, -(10n ** 40n), [shared, shared]],
  JSON.parse('{"__proto__": {"z": 1}, "a": "1234567890123456789"}'),
  { $js: "Date", value: "2020-01-01" },
];
const TYPED = [
  NaN,
  -Infinity,
  5n,
  undefined,
  [undefined],
  new Date(1e12),
  new URL("https://example.com/a"),
  new Map([[{ $js: 1 }, new Set([NaN, 1n])]]),
  Uint8Array.of(0, 255),
  Buffer.of(1, 2),
];
const UNSTORABLE = [
  cycle,
  () => 1,
  Symbol("s"),
  /a/,
  new Error("e"),
  new Float32Array(1),
  new (class Money {})(),
  new (class Rows extends Array {})(),
  new (class Cache extends Map {})(),
  /(?<order>\d+)/.exec("17"),
  Object.assign([1], { length: 2 }),
  Object.assign([1], { length: 2, total: 1 }),
  { [Symbol("currency")]: "EUR" },
  (JSON as any).rawJSON("1.00"),
  JSON.parse("[".repeat(600) + "]".repeat(600)),
];

test("a tool's argument and recorded result come back exactly", async (t) => {
  const { log } = await openLog(t);
  const effect = t.mock.fn(({ value }: { id: number; value: unknown }) => value);
  const echo = log.tool(effect, { name: "echo", key: ({ id }) => id });
  for (const [id, value] of [...PLAIN, ...TYPED].entries()) {
    assert.deepEqual(await echo({ id, value }), value);
    assert.deepEqual(await echo({ id, value }), value);
    assert.equal(effect.mock.callCount(), id + 1);
  }
  const value = runInNewContext("({ a: [1] })");
  assert.deepEqual(await echo({ id: -1, value }), { a: [1] });
});

test("arguments that differ only past 2^53 conflict", async (t) => {
  const { log } = await openLog(t);
  const pay = log.tool((_args: { account: bigint }) => "paid", { name: "pay", key: () => "k" });
  await pay({ account: 2n ** 60n });
  await assert.rejects(pay({ account: 2n ** 60n + 1n }), { code: "key_conflict" });
});

test("an argument with no exact encoding is refused before the effect", async (t) => {
  const { log } = await openLog(t);
  const tool = log.tool((_args: object) => assert.fail(), { name: "t", key: () => "k" });
  for (const value of UNSTORABLE) {
    await assert.rejects(tool({ items: [value] }), {
      name: "InvalidValue",
      message: /^args(\["items"\]\[0\]| is nested)/,
    });
  }
  assert.deepEqual(await Array.fromAsync(log.allEvents()), []);
});

test("a result with no exact encoding leaves its call to be settled", async (t) => {
  const { log } = await openLog(t);
  const effect = t.mock.fn((_args: object) => cycle);
  const keyed = log.tool(effect, { name: "keyed", key: () => "k", mode: "idempotent" });
  const unkeyed = log.tool(effect, { name: "unkeyed" });
  for (const call of [() => keyed({}), () => log.run("s", () => unkeyed({}))]) {
    const error = await catchUnknown(call());
    assert.ok(error instanceof UnstorableResult);
    assert.equal(error.code, "unstorable_result");
    assert.match(error.message, /circular/);
  }
  assert.deepEqual([effect.mock.callCount(), (await log.status()).interrupted.length], [2, 2]);
});

test("a message is plain JSON, kept exactly or refused", async (t) => {
  const { log } = await openLog(t);
  await log.run("s", async (run) => {
    for (const value of PLAIN) await run.userMessage(value);
    for (const value of [...TYPED, ...UNSTORABLE]) {
      await assert.rejects(run.userMessage(value), { name: "InvalidValue" });
    }
  });
  assert.deepEqual(
    (await log.history("s")).map((event) => event.content),
    PLAIN,
  );
});
