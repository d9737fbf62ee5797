// Every path from the SDK to a tool's code: each is wrapped, or refused.

import { AsyncLocalStorage } from "node:async_hooks";
import { isGeneratorFunction } from "node:util/types";

import type { Tool, ToolExecutionOptions, ToolSet } from "ai";

import { convertPolicy, type GuardedTool } from "../actions.ts";
import { buildArgumentError, Refused } from "../errors.ts";
import type * as native from "../native.ts";
import { buildReturnOutcome, type Outcome } from "../outcome.ts";
import { type LogHandle, ToolDefinition } from "../tool.ts";
import type { Operation, ToolPolicy } from "../types.ts";

export type ExecutionOptions = ToolExecutionOptions<unknown>;

/** One call that the SDK makes to a tool. */
export interface Execution {
  name: string;
  tool: Tool;
  input: unknown;
  options: ExecutionOptions;
  /** Takes each value that a generator yields. */
  onOutput?: (output: unknown) => void;
}

export interface Declarations {
  policies: Map<string, ToolPolicy>;
  exempt: Set<string>;
}

/** A tool that binds other tools, and whose bound copy the SDK runs in its place. */
type CallerTool = Tool & { experimental_toolCaller?: { bind?: (tools: ToolSet) => Tool } };

/** Marks the tool that makes the SDK run calls in the background. */
const ASYNC_EXECUTION = Symbol.for("vercel.ai.tool.asyncToolExecution");
/** The ids of providers' own tools that have no effect outside the provider. */
const CONTAINED_TOOL_ID =
  /search|web_fetch|url_context|code_(interpreter|execution)|image_generation/;

const operations = new WeakMap<object, Operation>();

/** Returns the operation of a guarded call, given the second argument of its `execute`. */
export function getOperation(options: object): Operation {
  const operation = operations.get(options);
  if (operation !== undefined) return operation;
  const message = "getOperation takes the second argument of a guarded tool's execute";
  throw new Refused("no_current_operation", `${message}; run this tool in a Session`);
}

export function checkCoverage(tools: ToolSet, declared: Declarations, log: LogHandle): void {
  for (const name of [...declared.policies.keys(), ...declared.exempt]) {
    if (!Object.hasOwn(tools, name)) {
      throw buildArgumentError(`the session's options name "${name}", which is not a tool`);
    }
  }
  for (const [name, tool] of Object.entries(tools)) {
    const refuse = (reason: string) => new Refused("refused", `tool "${name}" ${reason}`);
    const definition = ToolDefinition.find(tool.execute);
    if (ASYNC_EXECUTION in tool) {
      throw refuse("lets calls outlive their step, which the guard cannot record; remove it");
    }
    if (declared.policies.has(name) && (definition || declared.exempt.has(name))) {
      throw buildArgumentError(`tool "${name}" is exempt or has its own policy; remove its policy`);
    }
    if (declared.exempt.has(name)) continue;
    definition?.checkLog(log);
    if (tool.isProviderExecuted) {
      if (CONTAINED_TOOL_ID.test(tool.id)) continue;
      throw refuse("runs at the provider, where it cannot be guarded; name it in `exempt`");
    }
    if (tool.execute == null && !getBindFunction(tool)) {
      throw refuse("has no execute, so it cannot be guarded; give it one, or name it in `exempt`");
    }
  }
}

export function getBindFunction(tool: CallerTool): ((tools: ToolSet) => Tool) | undefined {
  return tool.experimental_toolCaller?.bind?.bind(tool.experimental_toolCaller);
}

/** Returns a copy of `tool` whose every execution goes through `run`. */
export function wrapTool(
  name: string,
  tool: CallerTool,
  run: (execution: Execution) => Promise<unknown>,
): Tool {
  const overrides: Record<string, unknown> = {};
  const bind = getBindFunction(tool);
  if (bind !== undefined) {
    const bindGuarded = (tools: ToolSet) => wrapTool(name, bindPerCall(bind, tools), run);
    overrides.experimental_toolCaller = { ...tool.experimental_toolCaller, bind: bindGuarded };
  }
  if (tool.execute != null) {
    overrides.execute = (input: unknown, options: ExecutionOptions) =>
      isGeneratorFunction(tool.execute)
        ? streamOutputs((onOutput) => run({ name, tool, input, options, onOutput }))
        : run({ name, tool, input, options });
  }
  return copyTool(tool, overrides);
}

/** A spread would drop a class's methods, and experimental_toolCaller, which is not enumerable. */
function copyTool(tool: Tool, overrides: object): Tool {
  return Object.create(Object.getPrototypeOf(tool), {
    ...Object.getOwnPropertyDescriptors(tool),
    ...Object.getOwnPropertyDescriptors(overrides),
  });
}

/** The async context identifies the call around a nested one, and a sandbox may not preserve it. */
function bindPerCall(bind: (tools: ToolSet) => Tool, tools: ToolSet): Tool {
  const execute = (input: unknown, options: ExecutionOptions) => {
    const entries = Object.entries(tools).map(([name, tool]) => [
      name,
      copyTool(tool, { execute: tool.execute && AsyncLocalStorage.bind(tool.execute.bind(tool)) }),
    ]);
    return bind(Object.fromEntries(entries)).execute!(input, options);
  };
  return copyTool(bind(tools), { execute });
}

/** The tool runs to its end even if nobody reads, and the stream ends once its result is durable. */
function streamOutputs(
  run: (onOutput: (output: unknown) => void) => Promise<unknown>,
): AsyncIterable<unknown> {
  const stream = new ReadableStream({
    start(controller) {
      let last: unknown;
      run((output) => controller.enqueue((last = output))).then(
        (result) => {
          if (result !== last) controller.enqueue(result);
          controller.close();
        },
        (error) => controller.error(error),
      );
    },
  });
  return stream.values({ preventCancel: true });
}

/** Returns what the guard runs for `execution`, and the policy that it is dispatched under. */
export function buildGuardedTool(
  execution: Execution,
  declared: Declarations,
): [GuardedTool, native.Policy] {
  const { name, tool, options, onOutput } = execution;
  const definition = ToolDefinition.find(tool.execute);
  if (definition?.isKeyed) return [definition.buildOuterTool(), convertPolicy({}, true)];
  if (definition) return [definition, convertPolicy(definition.policy)];
  const policy = declared.policies.get(name) ?? {};
  const attempt = async (operation: Operation): Promise<Outcome> => {
    const attemptOptions = { ...options };
    operations.set(attemptOptions, operation);
    let output: unknown = await tool.execute!(operation.args, attemptOptions);
    if (Symbol.asyncIterator in Object(output)) {
      const outputs = output as AsyncIterable<unknown>;
      output = undefined;
      for await (output of outputs) onOutput?.(output);
    }
    return buildOutputOutcome(output);
  };
  return [{ policy, attempt }, convertPolicy(policy)];
}

/** An output with no exact encoding is recorded as its JSON, which is what the model gets. */
function buildOutputOutcome(output: unknown): Outcome {
  const outcome = buildReturnOutcome(output);
  if (!outcome.isUnstorable) return outcome;
  try {
    return { kind: "returned", json: JSON.stringify(output) ?? "null", value: output };
  } catch {
    return outcome;
  }
}
