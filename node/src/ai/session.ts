// The entry points: the SDK's own, each run as one turn of a session.

import {
  generateText,
  type ModelMessage,
  type OutputInterface,
  streamText,
  ToolLoopAgent,
  type ToolLoopAgentSettings,
  type ToolSet,
} from "ai";

import { checkPolicy, POLICY_OPTIONS } from "../actions.ts";
import { buildArgumentError, checkName, checkOptionNames, Refused } from "../errors.ts";
import { Log } from "../log.ts";
import { binding } from "../native.ts";
import { getResult, waitFor } from "../tasks.ts";
import type { AbortOptions, TimingOptions, ToolPolicy } from "../types.ts";
import { History } from "./history.ts";
import { type CallOptions, Turn, type TurnSettings } from "./turn.ts";

export interface SessionOptions extends TimingOptions {
  /** By tool name. A tool with no policy is never run twice. */
  policies?: Record<string, ToolPolicy>;
  /** The names of the tools that run unguarded. */
  exempt?: readonly string[];
  /** What happens to a call that may have run, and cannot be retried. Default: `throw`. */
  onUnknown?: "throw" | "tell_model";
}

type Context = Record<string, unknown>;

/** A conversation in a log. Any number of these objects, in any process, can have the same name. */
export class Session {
  readonly name: string;
  readonly #settings: TurnSettings;

  constructor(log: Log, name: string, options: SessionOptions = {}) {
    const optionNames = ["policies", "exempt", "onUnknown", "busyTimeout", "retryDelay"];
    checkOptionNames("Session", options, optionNames);
    const { policies = {}, exempt = [], ...guardOptions } = options;
    getResult(binding.checkGuardOptions(guardOptions));
    for (const [tool, policy] of Object.entries(policies)) {
      checkOptionNames(`the policy of ${tool}`, policy, POLICY_OPTIONS);
      checkPolicy(tool, policy);
    }
    this.name = checkName("a session's name", name);
    this.#settings = {
      log: Log.getHandle(log),
      session: name,
      guardOptions,
      policies: new Map(Object.entries(policies)),
      exempt: new Set(exempt),
    };
  }

  /** The SDK's `generateText`, guarded. Its `prompt` or `messages` follow the stored history. */
  readonly generateText: typeof generateText = async (options) => {
    const turn = new Turn(this.#settings);
    const guarded = await turn.begin(turn.addCallbacks(options as CallOptions));
    return finishTurn(turn, generateText(guarded as typeof options));
  };

  /** The same for `streamText`. It resolves once the history is loaded and the input is stored. */
  async streamText<
    Tools extends ToolSet,
    RuntimeContext extends Context = Context,
    Output extends OutputInterface = OutputInterface<string, string, never>,
  >(
    options: Parameters<typeof streamText<Tools, RuntimeContext, Output>>[0],
  ): Promise<ReturnType<typeof streamText<Tools, RuntimeContext, Output>>> {
    const turn = new Turn(this.#settings);
    const hooked = turn.addStreamTransform(turn.addCallbacks(options as CallOptions));
    return turn.guardStreamResult(streamText((await turn.begin(hooked)) as typeof options));
  }

  /** Returns a copy of a `ToolLoopAgent` whose `generate` and `stream` run in this session. */
  guard<Agent extends { readonly settings: object; readonly version: "agent-v1" }>(
    agent: Agent,
  ): Agent {
    const { generate, stream } = ToolLoopAgent.prototype;
    if (
      !(agent instanceof ToolLoopAgent) ||
      agent.generate !== generate ||
      agent.stream !== stream
    ) {
      throw buildArgumentError("guard takes an unguarded ToolLoopAgent that overrides no method");
    }
    const settings = agent.settings as ToolLoopAgentSettings<
      never,
      ToolSet,
      Context,
      OutputInterface
    >;
    const createAgent = (turn: Turn, { abortSignal, experimental_sandbox }: CallOptions) =>
      new ToolLoopAgent({
        ...settings,
        prepareCall: async (call) => {
          const prepared = (await settings.prepareCall?.(call)) ?? call;
          const options = { ...prepared, abortSignal, experimental_sandbox } as CallOptions;
          return (await turn.begin(options)) as typeof prepared;
        },
      });
    const guarded = new ToolLoopAgent({ ...settings, prepareCall: refuseCopy });
    guarded.generate = async (options) => {
      const turn = new Turn(this.#settings);
      const hooked = turn.addCallbacks(options as CallOptions);
      return finishTurn(turn, createAgent(turn, hooked).generate(hooked as typeof options));
    };
    guarded.stream = async (options) => {
      const turn = new Turn(this.#settings);
      const hooked = turn.addStreamTransform(turn.addCallbacks(options as CallOptions));
      const result = await createAgent(turn, hooked).stream(hooked as typeof options);
      return turn.guardStreamResult(result);
    };
    return guarded as object as Agent;
  }

  /** The stored messages, and then those of a step that waits for an approval or a result. */
  async getMessages({ signal }: AbortOptions = {}): Promise<ModelMessage[]> {
    const { log, session, guardOptions } = this.#settings;
    const guard = getResult(log.native.guardSession(session, guardOptions));
    const history = new History(log.native, session, guard, {});
    await waitFor(guard.beginTurn(), signal);
    const messages = await history.readMessages();
    const waitingSteps = await history.listWaitingSteps((await history.listUndelivered()).records);
    return [...messages, ...waitingSteps.flatMap((step) => step.messages)];
  }
}

/** The turn's own failure takes precedence over whatever the SDK made of it. */
function finishTurn<Result>(turn: Turn, result: Promise<Result>): Promise<Result> {
  return result.finally(() => turn.throwIfFailed());
}

function refuseCopy(): never {
  const problem = "this agent has the settings of a guarded agent, but no guard";
  throw new Refused("refused", `${problem}; copy the original, and pass the copy to session.guard`);
}
