// A LangGraph graph is killed just after a charge, and is invoked again. It charges once.
// It needs no API key: node examples/langgraph-crash.ts

import { AIMessage, ToolMessage } from "@langchain/core/messages";
import { tool } from "@langchain/core/tools";
import { MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import { ToolNode, toolsCondition } from "@langchain/langgraph/prebuilt";
import { Log } from "keelog";
import { z } from "zod";

import { bank, runWithCrash } from "./crash.ts";

process.env.LANGSMITH_TRACING = "false";
const schema = z.object({ order: z.number(), amount: z.number() });

/** Like a real model, it asks for the charge until it sees a result. */
function callModel({ messages }: typeof MessagesAnnotation.State) {
  const last = messages.at(-1);
  const call = { id: crypto.randomUUID(), name: "charge", args: { order: 17, amount: 40 } };
  const reply = ToolMessage.isInstance(last)
    ? new AIMessage(`Your card has been ${last.text}.`)
    : new AIMessage({ content: "", tool_calls: [call] });
  return { messages: [reply] };
}

await runWithCrash(async () => {
  await using log = await Log.open("agent.keelog");
  const charge = log.tool(
    ({ amount }: z.infer<typeof schema>, operation) => bank.charge(amount, operation.id),
    {
      name: "charge",
      key: ({ order }) => order,
      mode: "reconcile",
      observer: ({ id }) =>
        bank.hasCharge(id) ? { status: "happened", result: "charged" } : { status: "unchanged" },
    },
  );
  const tools = [tool(charge, { name: "charge", description: "Charges the card.", schema })];
  const graph = new StateGraph(MessagesAnnotation)
    .addNode("model", callModel)
    // An OutcomeUnknown then stops the graph, and does not go to the model.
    .addNode("tools", new ToolNode(tools, { handleToolErrors: false }))
    .addEdge(START, "model")
    .addConditionalEdges("model", toolsCondition)
    .addEdge("tools", "model")
    .compile();
  const { messages } = await graph.invoke({ messages: ["Charge $40 for order 17"] });
  return messages.at(-1)?.text;
});
