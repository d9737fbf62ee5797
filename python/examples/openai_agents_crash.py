"""An OpenAI Agents run is killed just after a charge, and the charge is not repeated.

It needs no API key: pip install "./python[openai-agents]", and run this file.
"""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from agents import Agent, Runner, function_tool, set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

import keelog
from keelog.openai_agents import Session

set_tracing_disabled(True)
IS_CHILD = len(sys.argv) > 1
BANK = Path("bank.txt")


@function_tool
def charge(amount: int) -> str:
    """Charges the customer's card."""
    with BANK.open("a") as bank:
        print(amount, file=bank)
    if IS_CHILD:
        os.kill(os.getpid(), signal.SIGKILL)
    return "charged"


def respond(call):
    """Like a real model, it asks for the charge until it sees a result."""
    if any(item.get("type") == "function_call_output" for item in call.input):
        return [assistant_message("Your card has been charged.")]
    return [function_call("charge", {"amount": 40}, call_id="call_1")]


async def run_turn(log, text):
    agent = Agent(
        name="shop", model=ScriptedModel([ModelStep.respond(respond)] * 2), tools=[charge]
    )
    session = Session(log, "order-17")
    result = await Runner.run(session.guard(agent), text, session=session)
    return result.final_output


def main():
    child = subprocess.run([sys.executable, __file__, "child"])
    print("The first process was killed by", signal.Signals(-child.returncode).name)
    with keelog.Log("agent.keelog") as log:
        try:
            asyncio.run(run_turn(log, []))
        except keelog.OutcomeUnknown as unknown:
            print(f"keelog will not guess whether {unknown.tool}({unknown.arguments}) ran")
            # The bank's records say that it did.
            log.settle(unknown.session, unknown.call_id, result="charged")
        print(asyncio.run(run_turn(log, [])))
    print("Charges:", BANK.read_text().split())


if IS_CHILD:
    asyncio.run(run_turn(keelog.Log("agent.keelog"), "Charge me $40"))
else:
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        main()
