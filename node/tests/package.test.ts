import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { promisify } from "node:util";

import { createDirectory, PACKAGE_DIRECTORY } from "./helpers.ts";

const MANUAL = readFileSync(join(PACKAGE_DIRECTORY, "../docs/node.md"), "utf8");
const MOCK_MODEL = `
  import { buildCall, createRequester } from "./models.ts";
  const model = createRequester(buildCall("refund"));`;

test("the tarball installs outside the checkout, and the manual's examples compile and run", async () => {
  const cwd = createDirectory();
  const run = async (command: string, ...args: string[]) =>
    (await promisify(execFile)(command, args, { cwd })).stdout;
  writeFileSync(join(cwd, "package.json"), '{ "type": "module" }');
  const tarball = (await run("npm", "pack", "--silent", PACKAGE_DIRECTORY)).trim();
  await run("npm", "install", "--offline", "--no-audit", "--no-update-notifier", tarball);

  const examples = Array.from(MANUAL.matchAll(/^```ts\n(.*?)^```$/gms), (match) => match[1]!);
  assert.ok(examples.length > 5);
  // The first needs no other package.
  writeFileSync(join(cwd, "first.ts"), examples[0]!.replace("agent.keelog", "first.keelog"));
  await run(process.execPath, "first.ts");

  for (const name of ["ai", "zod", "@types"]) {
    symlinkSync(join(PACKAGE_DIRECTORY, "node_modules", name), join(cwd, "node_modules", name));
  }
  writeFileSync(join(cwd, "models.ts"), readFileSync(join(import.meta.dirname, "models.ts")));
  writeFileSync(join(cwd, "manual.ts"), [MOCK_MODEL, ...examples].join("\n"));
  const config = { extends: join(PACKAGE_DIRECTORY, "tsconfig.json"), include: ["manual.ts"] };
  writeFileSync(join(cwd, "tsconfig.json"), JSON.stringify(config));
  await run(join(PACKAGE_DIRECTORY, "node_modules/.bin/tsc"));
  await run(process.execPath, "manual.ts");
});

test("the lock file names no registry", () => {
  assert.doesNotMatch(
    readFileSync(join(PACKAGE_DIRECTORY, "package-lock.json"), "utf8"),
    /"resolved"/,
  );
});
