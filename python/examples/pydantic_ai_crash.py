"""A Pydantic AI agent is killed just after a charge, and the charge is not repeated.

It needs no API key: pip install ./python pydantic-ai-slim, and run this file.
"""

import os
import signal
import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

import keelog

IS_CHILD = len(sys.argv) > 1
BANK = Path("bank.txt")


class Receipt(BaseModel):
    order: int
    amount: Decimal


def respond(messages, info):
    """Like a real model, it asks for the charge until it sees a result."""
    part = messages[-1].parts[-1]
    if isinstance(part, ToolReturnPart):
        return ModelResponse(parts=[TextPart(f"Charged: {part.content!r}")])
    return ModelResponse(parts=[ToolCallPart("charge", {"order": 17, "amount": "40"})])


def build_agent(log):
    agent = Agent(FunctionModel(respond))

    @agent.tool_plain
    @log.tool(key=lambda order: f"order-{order}")
    def charge(order: int, amount: Decimal) -> Receipt:
        """Charges the customer's card."""
        with BANK.open("a") as bank:
            print(amount, file=bank)
        if IS_CHILD:
            os.kill(os.getpid(), signal.SIGKILL)
        return Receipt(order=order, amount=amount)

    return agent


def main():
    child = subprocess.run([sys.executable, __file__, "child"])
    print("The first process was killed by", signal.Signals(-child.returncode).name)
    with keelog.Log("agent.keelog") as log:
        agent = build_agent(log)
        try:
            agent.run_sync("Charge me for order 17")
        except keelog.OutcomeUnknown as unknown:
            print(f"keelog will not guess whether {unknown.tool}({unknown.arguments}) ran")
            # The bank's records say that it did.
            log.settle(unknown.session, unknown.call_id, result=Receipt(order=17, amount=40))
        print(agent.run_sync("Charge me for order 17").output)
    print("Charges:", BANK.read_text().split())


if IS_CHILD:
    build_agent(keelog.Log("agent.keelog")).run_sync("Charge me for order 17")
else:
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        main()
