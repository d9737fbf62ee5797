import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import type { TestContext } from "node:test";

import { Log, OutcomeUnknown } from "keelog";

export const PACKAGE_DIRECTORY = join(import.meta.dirname, "..");

const testDirectory = mkdtempSync(join(tmpdir(), "keelog-test-"));
process.on("exit", () => rmSync(testDirectory, { recursive: true, force: true }));

export function createDirectory(): string {
  return mkdtempSync(join(testDirectory, "case-"));
}

export async function openLog(t: TestContext, path = join(createDirectory(), "log")) {
  const log = await Log.open(path);
  t.after(() => log.close());
  return { log, path };
}

/** The start of each child's source. `recordEffect` appends a line that `readEffects` returns. */
export function buildPrelude(path: string): string {
  return `
    import { appendFileSync } from "node:fs";
    const { Log } = await import(${JSON.stringify(import.meta.resolve("keelog"))});
    const log = await Log.open(${JSON.stringify(path)});
    const recordEffect = (line) => appendFileSync(${JSON.stringify(`${path}.effects`)}, line + "\\n");
    const crash = () => process.kill(process.pid, "SIGKILL");
  `;
}

export function readEffects(path: string): string[] {
  const file = `${path}.effects`;
  return existsSync(file) ? readFileSync(file, "utf8").trim().split("\n") : [];
}

export function startProcess(t: TestContext, command: string, args: string[]) {
  const child = spawn(command, args, {
    cwd: PACKAGE_DIRECTORY,
    stdio: ["pipe", "pipe", "inherit"],
  });
  t.after(() => child.kill("SIGKILL"));
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  return {
    child,
    readLine: async () => (await lines.next()).value,
    /** Resolves with the exit code, or the name of the signal. */
    exited: once(child, "exit").then(([code, signal]) => signal ?? code),
  };
}

export function startChild(t: TestContext, path: string, source: string) {
  const args = ["--input-type=module", "--eval", buildPrelude(path) + source];
  return startProcess(t, process.execPath, args);
}

export async function crashChild(t: TestContext, path: string, source: string): Promise<void> {
  assert.equal(await startChild(t, path, source).exited, "SIGKILL");
}

export async function catchUnknown(promise: PromiseLike<unknown>): Promise<OutcomeUnknown> {
  const error = await promise.then(
    () => assert.fail("expected an OutcomeUnknown"),
    (reason) => reason,
  );
  if (!(error instanceof OutcomeUnknown)) throw error;
  return error;
}

/** Lets a test wait until a tool has started, and decide when it ends. */
export function createGate<T = string>() {
  const [started, released] = [Promise.withResolvers<void>(), Promise.withResolvers<T>()];
  const enter = () => (started.resolve(), released.promise);
  return { enter, started: started.promise, release: released.resolve };
}

export function buildSystemError(code: string): Error {
  return Object.assign(new Error(code), { code });
}
