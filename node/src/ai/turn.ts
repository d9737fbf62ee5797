// One call of generateText or streamText, as one turn of a session.
//
// The SDK discards an error from a callback, and hands an error from `execute` to the model. So the
// turn keeps its first failure, starts no tool after it, and throws it from `prepareStep`, from the
// stream or from the call itself.

import { AsyncLocalStorage } from "node:async_hooks";
import { hash, randomUUID } from "node:crypto";

import {
  asSchema,
  type LanguageModelCallEndEvent,
  type ModelMessage,
  type PrepareStepFunction,
  type PrepareStepResult,
  type StepResult,
  type TextStreamPart,
  type ToolSet,
} from "ai";

import { type GuardedTool, listEnclosingOperations, runActions } from "../actions.ts";
import { Blocked, buildArgumentError, Refused } from "../errors.ts";
import type * as native from "../native.ts";
import { deliverOutcome } from "../outcome.ts";
import { getResult, waitFor } from "../tasks.ts";
import { buildCaller, type LogHandle } from "../tool.ts";
import { encodeValue } from "../values.ts";
import { buildEmptyStep, History } from "./history.ts";
import { checkRepeatedAnswers, parsePrompt, type PromptOptions, selectNewInput } from "./input.ts";
import {
  appendToolParts,
  type AssistantPart,
  isAnswerTo,
  listParts,
  listUnansweredCalls,
  removeCalls,
  type ToolPart,
} from "./messages.ts";
import {
  type CallRecord,
  encodeNotes,
  isPauseOfWaitingStep,
  type Notes,
  type Step,
} from "./records.ts";
import {
  buildGuardedTool,
  checkCoverage,
  type Declarations,
  type Execution,
  type ExecutionOptions,
  getBindFunction,
  wrapTool,
} from "./tools.ts";

export interface TurnSettings extends Declarations {
  log: LogHandle;
  session: string;
  guardOptions: native.GuardOptions;
}

type Callback<Event> = ((event: Event) => unknown) | undefined;

/** The options of the SDK that a turn reads or replaces. */
export interface CallOptions extends PromptOptions {
  tools?: ToolSet | undefined;
  toolsContext?: Record<string, unknown> | undefined;
  abortSignal?: AbortSignal | undefined;
  experimental_sandbox?: ExecutionOptions["experimental_sandbox"];
  experimental_transform?: unknown;
  prepareStep?: PrepareStepFunction<ToolSet> | undefined;
  onLanguageModelCallEnd?: Callback<LanguageModelCallEndEvent<ToolSet>>;
  experimental_onLanguageModelCallEnd?: Callback<LanguageModelCallEndEvent<ToolSet>>;
  onStepEnd?: Callback<StepResult<ToolSet>>;
  onStepFinish?: Callback<StepResult<ToolSet>>;
}

interface StreamResult {
  readonly steps: PromiseLike<unknown>;
  readonly textStream: ReadableStream<string>;
}

/** The step whose calls the SDK is running. */
interface ActiveStep extends Step {
  reply: LanguageModelCallEndEvent<ToolSet>["content"];
  /** Only for a step that this turn resumes: the input that follows its answers. */
  laterInput?: ModelMessage[];
}

/** The history is blocked while another turn runs a call, which can start at any time. */
const MAX_READ_ATTEMPTS = 8;

interface EnclosingCall {
  turn: Turn;
  operationId: string;
  /** A timer that a tool sets can outlive its call. */
  isRunning: boolean;
}

/** The guarded calls that the current code runs inside, outermost first. */
const enclosingCalls = new AsyncLocalStorage<EnclosingCall[]>();

function listEnclosingCalls(): EnclosingCall[] {
  return enclosingCalls.getStore()?.filter((call) => call.isRunning) ?? [];
}

export class Turn {
  readonly #settings: TurnSettings;
  readonly #guard: native.Guard;
  readonly #storedSteeringMessages = new WeakSet<ModelMessage>();
  #history!: History;
  #tools: ToolSet = {};
  #step: ActiveStep = { ...buildEmptyStep(randomUUID()), reply: [] };
  #failure: { error: unknown } | undefined;

  constructor(settings: TurnSettings) {
    const { log, session, guardOptions } = settings;
    for (const { turn } of listEnclosingCalls()) {
      if (turn.#settings.session !== session || turn.#settings.log.location !== log.location)
        continue;
      const problem = `session ${JSON.stringify(session)} cannot start a turn inside its own tool`;
      throw new Refused("call_running", `${problem}; give the inner agent another session`);
    }
    this.#settings = settings;
    this.#guard = getResult(log.native.guardSession(session, guardOptions));
  }

  throwIfFailed(): void {
    if (this.#failure !== undefined) throw this.#failure.error;
  }

  /** Returns `options` with the hooks that an agent takes at each call, and not from its settings. */
  addCallbacks(options: CallOptions): CallOptions {
    const onStepEnd = async (step: StepResult<ToolSet>) => {
      await this.#storeStep(step).catch((error) => (this.#failure ??= { error }));
      await (options.onStepEnd ?? options.onStepFinish)?.(step);
    };
    return { ...options, onStepEnd };
  }

  /** Returns `options` with a transform that reports a failure in the last step. */
  addStreamTransform(options: CallOptions): CallOptions {
    const reportFailure = () =>
      new TransformStream<TextStreamPart<ToolSet>, TextStreamPart<ToolSet>>({
        transform: (part, controller) => {
          if (part.type !== "finish" || this.#failure === undefined)
            return controller.enqueue(part);
          controller.enqueue({ type: "error", error: this.#failure.error });
          controller.enqueue({ ...part, finishReason: "error" });
        },
      });
    const transforms = [reportFailure, options.experimental_transform ?? []].flat();
    return { ...options, experimental_transform: transforms };
  }

  /** The SDK hides an error part from `textStream` and from the promises that `steps` backs. */
  guardStreamResult<Result extends StreamResult>(result: Result): Result {
    const getOriginal = <Name extends keyof StreamResult>(name: Name): StreamResult[Name] =>
      Reflect.get(Object.getPrototypeOf(result), name, result);
    const check = () => this.throwIfFailed();
    return Object.defineProperties(result, {
      steps: { get: () => Promise.resolve(getOriginal("steps")).finally(check) },
      textStream: {
        get: () => getOriginal("textStream").pipeThrough(new TransformStream({ flush: check })),
      },
    });
  }

  /** Recovers the session and stores the input. Returns `options` with its history and guard. */
  async begin(options: CallOptions): Promise<CallOptions> {
    const { log, session, exempt } = this.#settings;
    const given = parsePrompt(options);
    this.#tools = options.tools ?? {};
    checkCoverage(this.#tools, this.#settings, log);
    this.#history = new History(log.native, session, this.#guard, this.#tools);

    let messages: ModelMessage[] | undefined;
    for (let attempt = 1; messages === undefined; attempt++) {
      try {
        messages = await this.#loadMessages(given, options);
      } catch (error) {
        if (!(error instanceof Blocked) || attempt >= MAX_READ_ATTEMPTS) throw error;
      }
    }
    const tools = Object.entries(this.#tools).map(([name, tool]) => [
      name,
      exempt.has(name) ? tool : wrapTool(name, tool, (execution) => this.#runCall(execution)),
    ]);
    return {
      ...options,
      prompt: undefined,
      messages,
      // The input has been checked, so any other system message is a stored one.
      allowSystemInMessages: true,
      tools: options.tools && Object.fromEntries(tools),
      prepareStep: (step) => this.#prepareStep(step, options.prepareStep),
      onLanguageModelCallEnd: (event) => {
        this.#step.reply = event.content;
        return (options.onLanguageModelCallEnd ?? options.experimental_onLanguageModelCallEnd)?.(
          event,
        );
      },
    };
  }

  /** Returns `undefined` if another turn has stored the step that `given` answers meanwhile. */
  async #loadMessages(
    given: ModelMessage[],
    options: CallOptions,
  ): Promise<ModelMessage[] | undefined> {
    const history = this.#history;
    const waitingSteps = await this.#recoverSteps(options);
    const mayRepeat = given.some(({ role }) => role === "assistant" || role === "tool");
    const stored = mayRepeat ? await history.readMessages() : [];
    stored.push(...waitingSteps.flatMap((step) => step.messages));
    const input = selectNewInput(given, stored);

    const selectAnswers = (step: Step) => {
      const calls = listUnansweredCalls(step.messages);
      return input.answers.filter((answer) => calls.some((call) => isAnswerTo(answer, call)));
    };
    const resumed = waitingSteps.findLast((step) => selectAnswers(step).length > 0);
    const answers = resumed ? selectAnswers(resumed) : [];
    const repeated = input.answers.filter((answer) => !answers.includes(answer));
    checkRepeatedAnswers(repeated, stored, input.messages.length === 0);
    if (resumed) checkAllAnswered(resumed, answers);

    for (const step of waitingSteps) if (step !== resumed) await history.closeWaitingStep(step);
    const messages = await history.readMessages();
    if (resumed === undefined) {
      await history.appendMessages(input.messages);
      return [...messages, ...input.messages];
    }
    const { records } = await history.listUndelivered();
    if (!records.some((record) => record.notes.waitingStep?.id === resumed.id)) return undefined;
    const stepMessages = appendToolParts(resumed.messages, answers);
    this.#step = { ...resumed, messages: stepMessages, reply: [], laterInput: input.messages };
    return [...messages, ...stepMessages];
  }

  /** Closes the open calls, stores the steps that were cut short, and returns those that wait. */
  async #recoverSteps(options: CallOptions): Promise<Step[]> {
    const history = this.#history;
    await waitFor(this.#guard.beginTurn(), options.abortSignal);
    let { records } = await history.listUndelivered();
    const isOpen = (record: CallRecord) =>
      record.result === undefined && !isPauseOfWaitingStep(record, records);
    while (records.some(isOpen)) {
      // Newest first, so that a nested call is closed before the call around it.
      await this.#closeCall(records.findLast(isOpen)!, options);
      ({ records } = await history.listUndelivered());
    }
    const waitingSteps = await history.listWaitingSteps(records);
    for (const id of new Set(records.map((record) => record.notes.stepId))) {
      if (!waitingSteps.some((step) => step.id === id))
        await history.deliverStep(buildEmptyStep(id));
    }
    return waitingSteps;
  }

  async #closeCall(record: CallRecord, call: CallOptions): Promise<void> {
    const name = record.tool;
    const tool = Object.hasOwn(this.#tools, name) ? this.#tools[name] : undefined;
    const options: ExecutionOptions = {
      toolCallId: record.notes.toolCallId ?? "",
      messages: [],
      abortSignal: call.abortSignal,
      context: call.toolsContext?.[name],
      experimental_sandbox: call.experimental_sandbox,
    };
    if (tool?.contextSchema != null) {
      const validated = await asSchema(tool.contextSchema).validate?.(options.context);
      if (validated?.success === false) throw validated.error;
      options.context = validated ? validated.value : options.context;
    }
    // Only the SDK can bind a tool that calls other tools.
    const canRun = tool?.execute != null && !getBindFunction(tool);
    const [guarded, policy] = canRun
      ? buildGuardedTool({ name, tool, input: undefined, options }, this.#settings)
      : [];
    const first = this.#guard.closeCall(record.seq, policy, listEnclosingOperations());
    const { kind, error } = await runActions(first, guarded, buildCaller(options));
    if (kind === "unresolved") throw error;
  }

  async #prepareStep(
    step: Parameters<PrepareStepFunction<ToolSet>>[0],
    prepareStep: CallOptions["prepareStep"],
  ): Promise<PrepareStepResult<ToolSet>> {
    this.throwIfFailed();
    const { laterInput } = this.#step;
    let { messages } = step;
    if (laterInput !== undefined) {
      const resumed = [...this.#step.messages, ...step.responseMessages];
      // A stored call with no result would block the session, so the step has to keep waiting.
      for (const { call } of listUnansweredCalls(resumed)) {
        const problem = `tool ${JSON.stringify(call.toolName)} is approved, but has no execute`;
        throw buildArgumentError(`${problem}; pass the tool, or send its result`);
      }
      await this.#history.deliverStep({ ...this.#step, messages: resumed }, { hasWaited: true });
      await this.#history.appendMessages(laterInput);
      messages = [...messages, ...laterInput];
    }
    this.#step = { ...buildEmptyStep(randomUUID()), reply: [] };
    // The SDK prepares a step again after a steering interrupt.
    for (const message of step.experimental_steeringMessages ?? []) {
      if (!this.#storedSteeringMessages.has(message)) await this.#history.appendMessages([message]);
      this.#storedSteeringMessages.add(message);
    }
    const prepared = await prepareStep?.({ ...step, messages });
    return { ...prepared, messages: prepared?.messages ?? messages };
  }

  async #runCall(execution: Execution): Promise<unknown> {
    this.throwIfFailed();
    const enclosing = listEnclosingCalls();
    const parent = enclosing.findLast((call) => call.turn === this)?.operationId;
    const [tool, policy] = buildGuardedTool(execution, this.#settings);
    const attempt: GuardedTool["attempt"] = (operation, call) => {
      const own = { turn: this, operationId: operation.id, isRunning: true };
      return enclosingCalls
        .run([...enclosing, own], () => tool.attempt(operation, call))
        .finally(() => (own.isRunning = false));
    };
    let outcome;
    try {
      const request = this.#buildRequest(execution, parent);
      const first = this.#guard.beginCall(request, policy, listEnclosingOperations());
      outcome = await runActions(
        first,
        { policy: tool.policy, attempt },
        buildCaller(execution.options),
      );
      if (outcome.kind === "unresolved" || outcome.kind === "paused") throw outcome.error;
    } catch (error) {
      this.#failure ??= { error };
      throw error;
    }
    return deliverOutcome(outcome);
  }

  #buildRequest({ name, input, options }: Execution, parent: string | undefined): native.Request {
    const [step, { toolCallId }] = [this.#step, options];
    const args = encodeValue(`input of ${name}`, input);
    const part = step.reply.find((it) => it.type === "tool-call" && it.toolCallId === toolCallId);
    const notes: Notes = {
      stepId: step.id,
      toolCallId,
      providerOptions: part?.type === "tool-call" ? part.providerMetadata : undefined,
      preamble: step.recordedCallIds.length === 0 ? extractPreamble(step.reply) : undefined,
      needsNewId: parent !== undefined || step.laterInput !== undefined,
    };
    const request = { callId: toolCallId, tool: name, args, notes: encodeNotes(notes), parent };
    // Code that calls a tool twice means two calls, whatever ids it passes.
    if (parent !== undefined) return request;
    step.recordedCallIds.push(toolCallId);
    return {
      ...request,
      identity: hash("sha256", JSON.stringify([step.id, toolCallId, name, args])),
    };
  }

  async #storeStep(result: StepResult<ToolSet>): Promise<void> {
    // The step then has the failure in place of a result. The next turn rebuilds it.
    if (this.#failure !== undefined) return;
    // The SDK runs no call of a reply that was cut short.
    const skipped = listUnansweredCalls(result.response.messages).filter(
      ({ call, request }) => !request && this.#tools[call.toolName]?.execute != null,
    );
    const skippedIds = new Set(skipped.map(({ call }) => call.toolCallId));
    const messages = removeCalls(result.response.messages, skippedIds);
    const resultIds = new Set(listParts(messages, "tool-result").map((part) => part.toolCallId));
    const recordedCallIds = this.#step.recordedCallIds.filter((id) => resultIds.has(id));
    const step = { id: this.#step.id, messages, recordedCallIds };
    if (listUnansweredCalls(messages).length > 0) await this.#history.recordWaitingStep(step);
    else await this.#history.deliverStep(step);
  }
}

function checkAllAnswered(step: Step, answers: ToolPart[]): void {
  for (const call of listUnansweredCalls(step.messages)) {
    if (answers.some((answer) => isAnswerTo(answer, call))) continue;
    const id = JSON.stringify(call.call.toolCallId);
    throw buildArgumentError(`call ${id} also waits; answer every call of a step in one message`);
  }
}

/** Some providers refuse a call without the reasoning that came before it. */
function extractPreamble(reply: ActiveStep["reply"]): AssistantPart[] {
  return reply.flatMap((part) =>
    part.type === "reasoning" || (part.type === "text" && part.text !== "")
      ? [{ type: part.type, text: part.text, providerOptions: part.providerMetadata }]
      : [],
  );
}
