// A guard and a durable history for the Vercel AI SDK. See docs/node.md.

export { Session, type SessionOptions } from "./session.ts";
export { getOperation } from "./tools.ts";
