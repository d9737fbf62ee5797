import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { globSync } from "node:fs";
import { test } from "node:test";
import { promisify } from "node:util";

import { Command, entrypoint, interrupt, MemorySaver } from "@langchain/langgraph";

import { openLog, PACKAGE_DIRECTORY } from "./helpers.ts";

process.env.LANGSMITH_TRACING = "false";

for (const example of globSync("examples/*-crash.ts", { cwd: PACKAGE_DIRECTORY })) {
  test(`${example} is killed after its effect, and charges once`, async () => {
    const options = { cwd: PACKAGE_DIRECTORY, env: {} };
    const { stdout } = await promisify(execFile)(process.execPath, [example], options);
    assert.match(stdout, /killed by SIGKILL\n.*Your card has been charged\.\nCharges: 1\n$/s);
  });
}

test("LangGraph's interrupt pauses a keyed tool, which resumes under its operation id", async (t) => {
  const { log } = await openLog(t);
  const ids: string[] = [];
  const refund = log.tool(
    (_args: { order: number }, { id }) => (ids.push(id), `approved by ${interrupt("Refund?")}`),
    { name: "refund", key: ({ order }) => order },
  );
  const graph = entrypoint({ name: "graph", checkpointer: new MemorySaver() }, (order: number) =>
    refund({ order }),
  );
  const config = { configurable: { thread_id: "1" } };
  await graph.invoke(17, config);
  assert.equal((await log.status()).interrupted[0]?.unanswered[0]?.status, "paused");
  assert.equal(
    await graph.invoke(new Command({ resume: "the operator" }), config),
    "approved by the operator",
  );
  assert.equal(await refund({ order: 17 }), "approved by the operator");
  assert.deepEqual(ids, [ids[0], ids[0]]);
});
