// Builds the crate in this directory and copies it into an empty dist/. Arguments go to cargo.
// The profile is KEELOG_PROFILE, or else release.

import { execFileSync } from "node:child_process";
import { cpSync, rmSync } from "node:fs";

interface CargoMessage {
  target?: { name: string };
  filenames?: string[];
}

process.chdir(`${import.meta.dirname}/..`);
const profile = process.env.KEELOG_PROFILE ?? "release";
const options = ["--profile", profile, "--message-format=json-render-diagnostics"];
const output = execFileSync("cargo", ["build", "--lib", ...options, ...process.argv.slice(2)], {
  encoding: "utf8",
  maxBuffer: Infinity,
  stdio: ["ignore", "pipe", "inherit"],
});
const library = output
  .trim()
  .split("\n")
  .map((line): CargoMessage => JSON.parse(line))
  .findLast((message) => message.target?.name === "keelog_node")?.filenames?.[0];
if (library === undefined) throw new Error("cargo reported no library for keelog_node");

rmSync("dist", { recursive: true, force: true });
cpSync(library, "dist/keelog.node");
