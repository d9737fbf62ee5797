// What the examples share: a bank, and a first process that is killed just after its charge.

import { spawnSync } from "node:child_process";
import { appendFileSync, mkdtempDisposableSync, readFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

const isChild = process.argv[2] === "child";

export const bank = {
  charge(amount: number, reference: string): string {
    appendFileSync("bank.txt", `${reference} ${amount}\n`);
    if (isChild) process.kill(process.pid, "SIGKILL");
    return "charged";
  },

  listCharges(): string[] {
    return readFileSync("bank.txt", "utf8").trim().split("\n");
  },

  hasCharge(reference: string): boolean {
    return bank.listCharges().some((line) => line.startsWith(`${reference} `));
  },
};

/** Runs `start` in a process that dies after its charge, and then `restart` in this one. */
export async function runWithCrash(
  start: () => Promise<unknown>,
  restart: () => Promise<unknown> = start,
): Promise<void> {
  if (isChild) return void (await start());
  using directory = mkdtempDisposableSync(join(tmpdir(), "keelog-example-"));
  process.chdir(directory.path);
  const child = spawnSync(process.execPath, [process.argv[1]!, "child"], { stdio: "inherit" });
  console.log("The first process was killed by", child.signal);
  console.log(await restart());
  console.log("Charges:", bank.listCharges().length);
}
