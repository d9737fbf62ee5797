"""A LangGraph run is killed in a step with two charges, and neither is repeated.

It needs no API key: pip install "./python[langgraph]" langgraph-checkpoint-sqlite, and run this.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import keelog.langgraph

IS_CHILD = len(sys.argv) > 1
BANK = Path("bank.txt")


@tool
def charge(amount: int) -> str:
    """Charges the customer's card."""
    with BANK.open("a") as bank:
        print(amount, file=bank)
    if IS_CHILD and amount == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return "charged"


def call_model(messages):
    results = [it.content for it in messages if isinstance(it, ToolMessage)]
    if results:
        return {"messages": [AIMessage(f"The model was told: {results}")]}
    calls = [{"name": "charge", "args": {"amount": it}, "id": f"call_{it}"} for it in (40, 2)]
    return {"messages": [AIMessage("", tool_calls=calls)]}


def run_turn(graph_input):
    with keelog.Log("agent.keelog") as log, SqliteSaver.from_conn_string("graph.db") as saver:
        guard = keelog.langgraph.guard(log, on_unknown="tell_model")
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: call_model(guard.prepare_messages(state["messages"])))
        graph.add_node("tools", ToolNode([charge], wrap_tool_call=guard))
        graph.add_edge(START, "model")
        graph.add_conditional_edges("model", tools_condition)
        graph.add_edge("tools", "model")
        # One worker, so that the first charge has finished when the second one dies.
        config = {"configurable": {"thread_id": "order-17"}, "max_concurrency": 1}
        state = graph.compile(checkpointer=saver).invoke(graph_input, config)
        return state["messages"][-1].content


def main():
    child = subprocess.run([sys.executable, __file__, "child"])
    print("The first process was killed by", signal.Signals(-child.returncode).name)
    print(run_turn(None))
    print("Charges:", BANK.read_text().split())


if IS_CHILD:
    run_turn({"messages": [("user", "Charge me $40, and $2 for postage")]})
else:
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        main()
