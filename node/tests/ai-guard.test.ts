import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { setTimeout } from "node:timers/promises";

import { ToolLoopAgent } from "ai";
import { type Operation, ToolFailed } from "keelog";
import { getOperation, Session } from "keelog/ai";
import { z } from "zod";

import { buildSystemError, catchUnknown, createGate, openLog } from "./helpers.ts";
import {
  buildApproval,
  buildCall,
  createModel,
  createRequester,
  createTool,
  ENTRY_POINT_NAMES,
  listResults,
  runTurn,
} from "./models.ts";

class Declined extends Error {}
const disconnect = () => Promise.reject(buildSystemError("ECONNRESET"));

for (const entryPoint of ENTRY_POINT_NAMES) {
  describe(entryPoint, () => {
    test("stores each step, and still calls the application's hooks", async (t) => {
      const { log } = await openLog(t);
      const [session, hooks] = [new Session(log, "s"), new Set<string>()];
      const refund = t.mock.fn(async () => (await Array.fromAsync(log.events("s"))).at(-1)?.type);
      const hookNames = ["prepareStep", "onStepEnd", "onLanguageModelCallEnd", "onEnd"];
      const options = {
        model: createRequester(buildCall("refund")),
        tools: { refund: createTool(refund) },
        ...Object.fromEntries(hookNames.map((name) => [name, () => void hooks.add(name)])),
      };
      for (const prompt of ["Refund it", "Again"]) {
        assert.equal(
          (await runTurn(session, { ...options, prompt }, entryPoint)).text,
          '["tool_dispatch"]',
        );
      }
      const roles = (await session.getMessages()).map((message) => message.role);
      assert.deepEqual(roles, ["user", "assistant", "tool", "assistant", "user", "assistant"]);
      assert.deepEqual([refund.mock.callCount(), hooks], [1, new Set(hookNames)]);
    });

    for (const [position, stopWhen] of [
      ["an early", () => false],
      ["the last", () => true],
    ] as const) {
      test(`an unknown outcome in ${position} step stops the loop`, async (t) => {
        const { log } = await openLog(t);
        const [session, email] = [new Session(log, "s"), t.mock.fn()];
        const respond = t.mock.fn(() => [buildCall("refund"), buildCall("email")]);
        const tools = { refund: createTool(disconnect), email: createTool(email) };
        const options = { model: createModel(respond), tools, stopWhen, toolCallConcurrency: 1 };
        const unknown = await catchUnknown(
          runTurn(session, { ...options, prompt: "Go" }, entryPoint),
        );
        assert.match(String(unknown.cause), /ECONNRESET/);
        assert.match((await log.status()).interrupted[0]!.unanswered[0]!.cause!, /ECONNRESET/);
        await catchUnknown(runTurn(session, options, entryPoint));
        assert.deepEqual([respond.mock.callCount(), email.mock.callCount()], [1, 0]);
      });
    }

    test("a step that cannot be stored fails the call", async (t) => {
      const { log } = await openLog(t);
      const model = createModel(async () => (await log.close(), [{ type: "text", text: "Hi" }]));
      await assert.rejects(runTurn(new Session(log, "s"), { model, prompt: "Hi" }, entryPoint), {
        code: "closed",
      });
    });

    test("an approval runs its tool once, however often it is sent", async (t) => {
      const { log } = await openLog(t);
      const [refund, lookup] = [
        t.mock.fn(() => setTimeout(20, "refunded")),
        t.mock.fn(() => "found"),
      ];
      const session = new Session(log, "s");
      const options = {
        model: createRequester(buildCall("lookup"), buildCall("refund")),
        tools: { lookup: createTool(lookup), refund: createTool(refund) },
        toolApproval: { refund: "user-approval" },
      };
      const { approvalIds } = await runTurn(session, { ...options, prompt: "Go" }, entryPoint);
      assert.match(JSON.stringify(await session.getMessages()), new RegExp(approvalIds[0]!));
      const resume = () =>
        runTurn(session, { ...options, messages: buildApproval(approvalIds[0]) }, entryPoint);
      for (const { text } of [
        ...(await Promise.all([resume(), resume(), resume()])),
        await resume(),
      ]) {
        assert.equal(text, '["found","refunded"]');
      }
      assert.deepEqual(listResults(await session.getMessages()), ["found", "refunded"]);
      assert.deepEqual([refund.mock.callCount(), lookup.mock.callCount()], [1, 1]);
      assert.deepEqual((await log.historyAs("s", "ai-sdk")).changes, []);
    });

    test("an abort in a tool neither discards its result nor frees its call", async (t) => {
      const { log } = await openLog(t);
      const [session, gate, controller] = [
        new Session(log, "s"),
        createGate(),
        new AbortController(),
      ];
      const refund = t.mock.fn(gate.enter);
      const options = {
        model: createRequester(buildCall("refund")),
        tools: { refund: createTool(refund) },
      };
      const first = runTurn(
        session,
        { ...options, prompt: "Go", abortSignal: controller.signal },
        entryPoint,
      );
      const rejection = assert.rejects(first, { name: "AbortError" });
      await gate.started;
      controller.abort();
      await assert.rejects(log.settle("s", "call_refund", { error: "no" }), { name: "Busy" });
      const second = runTurn(session, options, entryPoint);
      gate.release("refunded");
      await rejection;
      assert.equal((await second).text, '["refunded"]');
      assert.deepEqual(
        [listResults(await session.getMessages()), refund.mock.callCount()],
        [["refunded"], 1],
      );
    });
  });
}

test("a definite failure goes to the model", async (t) => {
  const { log } = await openLog(t);
  const tools = {
    declared: createTool(() => Promise.reject(new Declined("no funds"))),
    explicit: createTool(() => Promise.reject(new ToolFailed("no order"))),
    search: createTool(disconnect),
    slow: createTool((_, { abortSignal }) => setTimeout(60_000, 0, { signal: abortSignal })),
    unknown: createTool(disconnect),
  };
  const session = new Session(log, "s", {
    policies: {
      declared: { failsOn: [Declined] },
      search: { mode: "replay_safe" },
      slow: { mode: "replay_safe" },
    },
    onUnknown: "tell_model",
  });
  const model = createRequester(
    ...Object.keys(tools).map((name) => buildCall(name)),
    buildCall("declared", "bad", {}),
  );
  const { text } = await runTurn(session, {
    model,
    tools,
    prompt: "Go",
    timeout: { tools: { slowMs: 300 } },
  });
  assert.match(text, /no funds.*no order.*ECONNRESET.*abort.*outcome unknown.*Invalid input/i);
  assert.deepEqual((await log.status()).interrupted, []);
});

test("a tool's timeout is an unknown outcome, whatever failsOn says", async (t) => {
  const { log } = await openLog(t);
  const refund = createTool((_, { abortSignal }) => setTimeout(60_000, 0, { signal: abortSignal }));
  const session = new Session(log, "s", { policies: { refund: { failsOn: [Error] } } });
  const options = {
    model: createRequester(buildCall("refund")),
    tools: { refund },
    timeout: { toolMs: 1500 },
  };
  await catchUnknown(runTurn(session, { ...options, prompt: "Go" }));
});

test("retries back off under one id, and a failed retry does not hide the first attempt", async (t) => {
  const { log } = await openLog(t);
  const ids: string[] = [];
  const refund = createTool((_, options) => {
    if (ids.push(getOperation(options).id) > 4) return "refunded";
    throw ids.length === 1 ? buildSystemError("ETIMEDOUT") : new Declined("refused");
  });
  const policies = { refund: { mode: "idempotent", failsOn: [Declined] } } as const;
  const session = new Session(log, "s", { policies, retryDelay: 40 });
  const [options, start] = [
    { model: createRequester(buildCall("refund")), tools: { refund } },
    performance.now(),
  ];
  await catchUnknown(runTurn(session, { ...options, prompt: "Go" }));
  assert.ok(performance.now() - start > 130);
  assert.equal((await runTurn(session, options)).text, '["refunded"]');
  assert.deepEqual(ids, Array(5).fill(ids[0]));
});

test("an observer completes a call", async (t) => {
  const { log } = await openLog(t);
  const observer = () => ({ status: "happened", result: "found" }) as const;
  const session = new Session(log, "s", { policies: { refund: { mode: "reconcile", observer } } });
  const options = {
    model: createRequester(buildCall("refund")),
    tools: { refund: createTool(disconnect) },
  };
  assert.equal((await runTurn(session, { ...options, prompt: "Go" })).text, '["found"]');
});

test("a retry layer around execute does not repeat the effect", async (t) => {
  const { log } = await openLog(t);
  const executeTool = ({ execute }: { execute: () => Promise<unknown> }) =>
    execute().then(execute, execute);
  for (const effect of [t.mock.fn(disconnect), t.mock.fn(async () => "refunded")]) {
    const options = {
      model: createRequester(buildCall("refund")),
      tools: { refund: createTool(effect) },
      prompt: "Go",
    };
    const turn = runTurn(new Session(log, crypto.randomUUID()), {
      ...options,
      telemetry: { integrations: [{ executeTool }] },
    });
    assert.match(
      await turn.then(
        ({ text }) => text,
        (error) => error.code,
      ),
      /refunded|outcome_unknown/,
    );
    assert.equal(effect.mock.callCount(), 1);
  }
});

test("of two simultaneous turns, one has the effect and the other is stale", async (t) => {
  const { log, path } = await openLog(t);
  const [bothHaveRead, refund] = [Promise.withResolvers<void>(), t.mock.fn(() => "refunded")];
  let readCount = 0;
  const prepareStep = () => (++readCount === 2 && bothHaveRead.resolve(), bothHaveRead.promise);
  const options = {
    model: createRequester(buildCall("refund")),
    tools: { refund: createTool(refund) },
    prepareStep,
  };
  const sessions = [log, (await openLog(t, path)).log].map((it) => new Session(it, "s"));
  const turns = sessions.map((session) => runTurn(session, { ...options, prompt: "Go" }));
  const results = await Promise.all(
    turns.map((turn) =>
      turn.then(
        ({ text }) => text,
        (error) => error.code,
      ),
    ),
  );
  assert.deepEqual(new Set(results), new Set(['["refunded"]', "stale_turn"]));
  assert.equal((await runTurn(sessions[1]!, options)).text, '["refunded"]');
  assert.equal(refund.mock.callCount(), 1);
});

test("a call that another turn has stored is not stored twice", async (t) => {
  const { log } = await openLog(t);
  const [session, gate] = [new Session(log, "s"), createGate()];
  const options = {
    model: createRequester(buildCall("refund")),
    tools: { refund: createTool(() => "refunded") },
  };
  const first = runTurn(session, { ...options, prompt: "Go", onToolExecutionEnd: gate.enter });
  await gate.started;
  assert.equal((await runTurn(session, { ...options, prompt: "Done?" })).text, '["refunded"]');
  gate.release("");
  await first;
  assert.deepEqual(listResults(await session.getMessages()), ["refunded"]);
});

test("a keyed tool has one effect across sessions, and one settle closes it", async (t) => {
  const { log } = await openLog(t);
  const effect = t.mock.fn((_args: { order: number }) => disconnect());
  const refund = createTool(log.tool(effect, { name: "refund", key: ({ order }) => order }));
  const options = { model: createRequester(buildCall("refund")), tools: { refund }, prompt: "Go" };
  const unknown = await catchUnknown(runTurn(new Session(log, "a"), options));
  assert.deepEqual([unknown.session, (await log.status()).interrupted.length], ["a", 1]);
  await log.settle("a", unknown.callId, { result: "refunded" });
  for (const name of ["a", "b"])
    assert.equal((await runTurn(new Session(log, name), options)).text, '["refunded"]');
  const conflicting = createRequester(buildCall("refund", "c", { order: 17, amount: 1 }));
  const tools = { refund: { ...refund, inputSchema: z.any() } };
  assert.match(
    (await runTurn(new Session(log, "c"), { model: conflicting, tools, prompt: "Go" })).text,
    /use another key/,
  );
  assert.equal(effect.mock.callCount(), 1);
});

test("a stream's promises and its textStream reject after an unknown outcome", async (t) => {
  const { log } = await openLog(t);
  const model = createRequester({ type: "text", text: "Refunded" }, buildCall("refund"));
  for (const isLastStep of [true, false]) {
    const settings = { model, tools: { refund: createTool(disconnect) }, onError() {} };
    const stopWhen = () => isLastStep;
    const agent = new ToolLoopAgent({ ...settings, stopWhen });
    for (const result of [
      await new Session(log, `a${isLastStep}`).streamText({ ...settings, stopWhen, prompt: "Go" }),
      await new Session(log, `b${isLastStep}`).guard(agent).stream({ prompt: "Go" }),
    ]) {
      const texts: string[] = [];
      await catchUnknown(Array.fromAsync(result.textStream, (text) => texts.push(text)));
      assert.deepEqual(texts, ["Refunded"]);
      for (const name of ["text", "output", "steps", "toolResults", "responseMessages"] as const) {
        await catchUnknown(result[name]);
      }
    }
  }
});

test("a string input reaches its tool, its observer and its error unparsed", async (t) => {
  const { log } = await openLog(t);
  for (const input of ["123", "", "null", '{"a": 1}']) {
    const received: unknown[] = [];
    const execute = (text: string) => (received.push(text), disconnect());
    const observer = ({ args }: Operation) => (
      received.push(args),
      { status: "diverged" as const }
    );
    const session = new Session(log, `s${input}`, {
      policies: { send: { mode: "reconcile", observer } },
    });
    const model = createRequester({ ...buildCall("send"), input: JSON.stringify(input) });
    const tools = { send: { inputSchema: z.string(), execute } };
    const { args } = await catchUnknown(runTurn(session, { model, tools, prompt: "Go" }));
    assert.deepEqual([...received, args], [input, input, input]);
  }
});

test("an input that its schema turns into a bigint does not block the session", async (t) => {
  const { log } = await openLog(t);
  const session = new Session(log, "s");
  const inputSchema = z.object({ order: z.number().transform((order) => BigInt(order)) });
  const execute = t.mock.fn(({ order }: { order: bigint }) => typeof order);
  const options = {
    model: createRequester(buildCall("refund")),
    tools: { refund: { inputSchema, execute } },
  };
  assert.equal((await runTurn(session, { ...options, prompt: "Go" })).text, '["bigint"]');
  assert.equal((await runTurn(session, options)).text, '["bigint"]');
  assert.equal(execute.mock.callCount(), 1);
});
