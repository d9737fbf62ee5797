// An OpenAI Agents run is killed just after a charge, and is run again. It charges once.
// It needs no API key: node examples/openai-agents-crash.ts

import { Agent, run, setTracingDisabled, tool } from "@openai/agents";
import { assistantMessage, functionCall, ScriptedModel } from "@openai/agents/testing";
import { Log } from "keelog";
import { z } from "zod";

import { bank, runWithCrash } from "./crash.ts";

setTracingDisabled(true);
const parameters = z.object({ order: z.number(), amount: z.number() });

await runWithCrash(async () => {
  await using log = await Log.open("agent.keelog");
  const charge = log.tool(
    ({ amount }: z.infer<typeof parameters>, operation) => bank.charge(amount, operation.id),
    {
      name: "charge",
      key: ({ order }) => order,
      mode: "reconcile",
      observer: ({ id }) =>
        bank.hasCharge(id) ? { status: "happened", result: "charged" } : { status: "unchanged" },
    },
  );
  const agent = new Agent({
    name: "shop",
    model: new ScriptedModel([
      [functionCall("charge", { order: 17, amount: 40 }, { callId: crypto.randomUUID() })],
      [assistantMessage("Your card has been charged.")],
    ]),
    tools: [
      tool({
        name: "charge",
        description: "Charges the customer's card.",
        parameters,
        execute: charge,
        // An OutcomeUnknown then stops the run, and does not go to the model.
        errorFunction: null,
      }),
    ],
  });
  return (await run(agent, "Charge $40 for order 17")).finalOutput;
});
