import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { test } from "node:test";

import { Busy, InvalidValue, type Operation, Refused, ToolFailed } from "keelog";

import { buildSystemError, catchUnknown, createGate, openLog } from "./helpers.ts";

type Order = { order: number; amount?: number };
const key = ({ order }: Order) => order;
class Declined extends Error {}

test("simultaneous and later calls with one key have one effect", async (t) => {
  const { log } = await openLog(t);
  const orders: number[] = [];
  const refund = log.tool(async ({ order }: Order) => ({ receipt: orders.push(order) }), {
    name: "refund",
    key,
  });
  const results = await Promise.all(Array.from({ length: 20 }, () => refund({ order: 17 })));
  assert.deepEqual(new Set(results.map((it) => it.receipt)), new Set([1]));
  assert.deepEqual(await refund({ order: 17, amount: undefined }), { receipt: 1 });
  await assert.rejects(refund({ order: 17, amount: 5 }), { name: "Refused", code: "key_conflict" });
  await refund({ order: 18 });
  await log.deleteKey("refund", "17");
  await refund({ order: 17 });
  assert.deepEqual(orders, [17, 18, 17]);
  assert.deepEqual(await log.sessions(), []);
});

test("an unknown outcome is thrown until it is settled", async (t) => {
  const { log } = await openLog(t);
  const cause = new Error("the bank did not answer");
  const effect = t.mock.fn((_args: Order): string => {
    throw cause;
  });
  const refund = log.tool(effect, { name: "refund", key });
  const unknown = await catchUnknown(refund({ order: 1 }));
  assert.deepEqual(
    [unknown.code, unknown.tool, unknown.args, unknown.cause],
    ["outcome_unknown", "refund", { order: 1 }, cause],
  );
  assert.match((await catchUnknown(refund({ order: 1 }))).message, /the bank did not answer/);
  const [plan] = (await log.status()).interrupted;
  assert.deepEqual([plan?.session, plan?.unanswered[0]?.callId], [unknown.session, unknown.callId]);
  await log.settle(unknown.session, unknown.callId, { result: "refunded" });
  assert.equal(await refund({ order: 1 }), "refunded");
  assert.equal(effect.mock.callCount(), 1);

  const second = await catchUnknown(refund({ order: 2 }));
  await log.settle(second.session, second.callId, { error: "not at the bank" });
  const third = await catchUnknown(refund({ order: 2 }));
  await log.settle(third.session, third.callId, { unknown: true });
  assert.equal((await catchUnknown(refund({ order: 2 }))).isSettled, true);
  assert.equal(effect.mock.callCount(), 3);
});

test("an idempotent tool is retried under one id, and a definite failure changes the id", async (t) => {
  const { log } = await openLog(t);
  const operations: Operation[] = [];
  const errors = [new ToolFailed({ reason: "declined" }), buildSystemError("ECONNRESET")];
  const refund = log.tool(
    (args: Order, operation) => {
      operations.push(operation);
      assert.equal(args.amount, undefined);
      args.amount = 1;
      if (errors.length > 0) throw errors.shift();
      return "refunded";
    },
    { name: "refund", key, mode: "idempotent", retryDelay: 1 },
  );
  await assert.rejects(refund({ order: 1 }), {
    code: "tool_failed",
    result: { reason: "declined" },
  });
  assert.equal(await refund({ order: 1 }), "refunded");
  assert.deepEqual(
    operations.map((it) => it.attempt),
    [1, 1, 2],
  );
  assert.notEqual(operations[0]!.id, operations[1]!.id);
  assert.equal(operations[1]!.id, operations[2]!.id);
});

test("an observer completes or parks a call", async (t) => {
  const { log } = await openLog(t);
  const refund = log.tool((_args: Order): Promise<string> => Promise.reject(new Error("lost")), {
    name: "refund",
    key,
    mode: "reconcile",
    observer: ({ args }) => {
      if (args.order === 3) throw new Error("the bank is down");
      return args.order === 1
        ? { status: "happened", result: "found" }
        : { status: "failed", error: "declined" };
    },
  });
  assert.equal(await refund({ order: 1 }), "found");
  await assert.rejects(refund({ order: 2 }), { code: "tool_failed", result: "declined" });
  await catchUnknown(refund({ order: 3 }));
  assert.equal((await log.status()).interrupted[0]?.unanswered[0]?.status, "parked");
});

test("failsOn never covers a request that may have been sent", async (t) => {
  const { log } = await openLog(t);
  const server = createServer((request) => request.url === "/reset" && request.socket.destroy());
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  const wrap = (cause: unknown) => Promise.reject(new Declined("wrapped", { cause }));
  const cases: [isUnknown: boolean, () => Promise<unknown>][] = [
    [false, () => wrap(undefined)],
    [false, () => wrap(buildSystemError("ECONNREFUSED"))],
    [false, () => wrap({ status: 402 })],
    [true, () => wrap({ response: { status: 503 } })],
    [true, () => wrap(new AggregateError([buildSystemError("EPIPE")]))],
    [true, () => fetch(`${url}/reset`).catch(wrap)],
    [true, () => fetch(`${url}/hang`, { signal: AbortSignal.timeout(20) }).catch(wrap)],
    [true, () => wrap(AbortSignal.abort().reason)],
    [true, () => Promise.reject(new RangeError("not declared"))],
    [true, () => Promise.reject(undefined)],
  ];
  const declarations = [[Declined], (error: unknown) => error instanceof Declined];
  for (const [index, failsOn] of declarations.entries()) {
    const tool = log.tool(({ order }: Order) => cases[order]![1](), {
      name: `t${index}`,
      key,
      failsOn,
    });
    for (const [order, [isUnknown]] of cases.entries()) {
      await assert.rejects(
        tool({ order }),
        isUnknown ? { code: "outcome_unknown" } : Declined,
        `case ${order}`,
      );
    }
  }
});

test("a wait for a running key times out, aborts, or fails at once from inside it", async (t) => {
  const { log } = await openLog(t);
  const gate = createGate();
  const waiting = log.tool((_args: Order) => gate.enter(), { name: "refund", key });
  const limited = log.tool((_args: Order) => "second effect", {
    name: "refund",
    key,
    busyTimeout: 20,
  });
  const first = waiting({ order: 1 });
  await gate.started;
  await assert.rejects(
    limited({ order: 1 }),
    (error) => error instanceof Busy && error.code === "call_running",
  );
  await assert.rejects(waiting({ order: 1 }, { signal: AbortSignal.timeout(20) }), {
    name: "TimeoutError",
  });
  gate.release("refunded");
  assert.deepEqual([await first, await limited({ order: 1 })], ["refunded", "refunded"]);

  const recursive = log.tool(
    (args: Order): Promise<string> => recursive(args).catch((error) => error.code),
    { name: "recursive", key, busyTimeout: 1e9 },
  );
  assert.equal(await recursive({ order: 1 }), "call_running");
});

test("an abort keeps the claim until the tool ends, and its result is recorded", async (t) => {
  const { log } = await openLog(t);
  const [gate, controller] = [createGate(), new AbortController()];
  const effect = t.mock.fn((_args: Order, _operation: Operation) => gate.enter());
  const refund = log.tool(effect, { name: "refund", key, mode: "idempotent" });
  const first = refund({ order: 1 }, { abortSignal: controller.signal });
  await gate.started;
  controller.abort();
  assert.equal(effect.mock.calls[0]!.arguments[1].signal?.aborted, true);
  await assert.rejects(log.settle("keelog.key:refund:1", "call", { error: "no" }), Busy);
  const second = refund({ order: 1 });
  gate.release("refunded");
  assert.deepEqual([await first, await second], ["refunded", "refunded"]);

  const late = new AbortController();
  const aborted = refund({ order: 2 }, late);
  late.abort();
  await assert.rejects(aborted, { name: "AbortError" });
  assert.equal(effect.mock.callCount(), 1);
  assert.deepEqual((await log.status()).interrupted, []);
});

test("in a run, a keyed call is one call, and one settle closes it", async (t) => {
  const { log } = await openLog(t);
  const effect = t.mock.fn((_args: Order): Promise<string> => Promise.reject(new Error("lost")));
  const refund = log.tool(effect, { name: "refund", key });
  const unknown = await catchUnknown(log.run("chat", () => refund({ order: 1 })));
  assert.deepEqual([unknown.session, String(unknown.cause)], ["chat", "Error: lost"]);
  assert.deepEqual(
    (await log.status()).interrupted.map((plan) => plan.session),
    ["chat"],
  );
  await log.settle("chat", unknown.callId, { result: "refunded" });
  assert.equal(await log.run("chat", () => refund({ order: 1 })), "refunded");
  await assert.rejects(
    log.run("chat", () => refund({ order: 1, amount: 2 })),
    Refused,
  );
  assert.deepEqual([effect.mock.callCount(), (await log.status()).interrupted], [1, []]);

  const other = await openLog(t);
  await assert.rejects(
    other.log.run("chat", () => refund({ order: 2 })),
    /another log/,
  );
});

test("a definition or a key that cannot be honoured is refused", async (t) => {
  const { log } = await openLog(t);
  const invalidOptions = [
    {},
    { name: "t", mode: "idempotant" },
    { name: "t", mode: "reconcile" },
    { name: "t", fails_on: [Declined] },
    { name: "t", failsOn: Declined },
    { name: "t", key: "order" },
    { name: "t", busyTimeout: -1 },
  ];
  for (const options of invalidOptions)
    assert.throws(() => log.tool(() => 1, options as never), InvalidValue);
  const tool = log.tool((_args: { id: unknown }) => assert.fail(), {
    name: "t",
    key: ({ id }) => id as string,
  });
  for (const id of [undefined, "", NaN, 2 ** 53, {}, "\ud800"]) {
    await assert.rejects(tool({ id }), InvalidValue);
  }
});

test("a generator is refused as a tool", async (t) => {
  const { log } = await openLog(t);
  for (const generator of [function* () {}, async function* () {}]) {
    assert.throws(
      () => log.tool<object, unknown>(generator, { name: "g", key: () => "k" }),
      /is a generator/,
    );
  }
});

test("deleteKey takes an integer key", async (t) => {
  const { log } = await openLog(t);
  let callCount = 0;
  const pay = log.tool(() => ++callCount, { name: "pay", key: () => 7 });
  await pay({});
  await log.deleteKey("pay", 7);
  assert.equal(await pay({}), 2);
});
