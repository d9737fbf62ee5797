// Times a tool step: a durable dispatch of 200 bytes, and a durable result of 1,000 bytes.
// After `npm run build`: `npm run bench`. The files go to the disk that holds the checkout.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempDisposableSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { DatabaseSync } from "node:sqlite";

import { Log } from "keelog";

/** Takes `count` steps, and returns how many seconds that took. */
type Contender = (count: number) => Promise<number>;

const ROUND_COUNT = 21;
const TASK_COUNT = 64;
const ARGS = { text: "a".repeat(200) };
const RESULT = "r".repeat(1000);

const root = join(import.meta.dirname, "../..");
const build = ["build", "--quiet", "--release", "-p", "keelog-node", "--example", "node_rust_step"];
execFileSync("cargo", build, { cwd: root, stdio: "inherit" });
const targetDirectory = process.env.CARGO_TARGET_DIR ?? join(root, "target");
mkdirSync(targetDirectory, { recursive: true });
using directory = mkdtempDisposableSync(join(targetDirectory, "node-bench-"));

/** Returns a contender that shares its steps among concurrent tasks, one for each of `steps`. */
function shareSteps(steps: (() => Promise<unknown>)[]): Contender {
  return async (count) => {
    const start = performance.now();
    const runTask = async (step: () => Promise<unknown>) => {
      for (let index = 0; index < count / steps.length; index++) await step();
    };
    await Promise.all(steps.map(runTask));
    return (performance.now() - start) / 1000;
  };
}

async function createKeelog(log: Log, taskCount: number): Promise<Contender> {
  const tool = log.tool(async (_args: typeof ARGS) => RESULT, { name: "step" });
  const names = Array.from({ length: taskCount }, (_, index) => `${taskCount}-${index}`);
  const runs = await Promise.all(names.map((name) => log.startRun(name)));
  return shareSteps(runs.map((run) => () => run.execute(tool, ARGS)));
}

/** One row for the dispatch and one for the result, each in its own transaction. */
function createSqlite(database: DatabaseSync): Contender {
  database.exec(`
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE events (session TEXT, seq INTEGER, event TEXT, PRIMARY KEY (session, seq));
  `);
  const insert = database.prepare("INSERT INTO events VALUES (?, ?, ?)");
  const tool = async (_args: typeof ARGS) => RESULT;
  const createStep = (_: unknown, index: number) => {
    let seq = 0;
    return async () => {
      insert.run(`s-${index}`, ++seq, JSON.stringify({ tool: "step", args: ARGS }));
      const result = await tool(ARGS);
      insert.run(`s-${index}`, ++seq, JSON.stringify({ tool: "step", result }));
    };
  };
  return shareSteps(Array.from({ length: TASK_COUNT }, createStep));
}

function getMedian(values: number[]): number {
  return values.toSorted((a, b) => a - b)[values.length >> 1]!;
}

/** The contenders alternate, so that a drift in the disk's speed affects both. */
async function compare(title: string, count: number, own: Contender, peer: Contender) {
  const rounds: [own: number, peer: number][] = [];
  for (let round = 0; round <= ROUND_COUNT; round++)
    rounds.push([await own(count), await peer(count)]);
  const measured = rounds.slice(1);
  const [ownTime, peerTime] = [0, 1].map((side) =>
    ((getMedian(measured.map((round) => round[side]!)) / count) * 1e6).toFixed(0),
  );
  const ratio = getMedian(measured.map(([ownSeconds, peerSeconds]) => peerSeconds / ownSeconds));
  console.log(
    `${title}: ${ownTime} µs against ${peerTime} µs a step, speed ratio ${ratio.toFixed(2)}`,
  );
}

const rust = spawn(join(targetDirectory, "release/examples/node_rust_step"), [
  join(directory.path, "rust"),
]);
const lines = createInterface(rust.stdout)[Symbol.asyncIterator]();
const runRust: Contender = async (count) => {
  rust.stdin.write(`${count}\n`);
  return Number((await lines.next()).value);
};
await using log = await Log.open(join(directory.path, "node"));
using database = new DatabaseSync(join(directory.path, "sqlite.db"));

await compare("one task, against Rust (target 0.80)", 500, await createKeelog(log, 1), runRust);
rust.stdin.end();
await once(rust, "exit");
await compare(
  `${TASK_COUNT} tasks, against node:sqlite (target 3)`,
  TASK_COUNT * 8,
  await createKeelog(log, TASK_COUNT),
  createSqlite(database),
);
