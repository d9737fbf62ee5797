"""An MCP server is killed just after a charge. The client asks again, and is charged once.

It needs no API key: pip install ./python mcp, and run this file.
"""

import asyncio
import os
import signal
import sys
import tempfile
from pathlib import Path

from mcp import Client, MCPError, StdioServerParameters
from mcp.server.mcpserver import MCPServer

import keelog

BANK = Path("bank.txt")


def read_charges():
    """Returns the amount of each charge, by its reference."""
    return dict(line.split() for line in BANK.read_text().splitlines())


def find_charge(operation):
    """Asks the bank about a call whose outcome is unknown."""
    amount = read_charges().get(operation.id)
    return (
        keelog.Observed("happened", f"charged {amount}") if amount else keelog.Observed("unchanged")
    )


def run_server(should_crash):
    log = keelog.Log("server.keelog")
    server = MCPServer("shop")

    @server.tool()
    @log.tool(key=lambda order: f"order-{order}", mode="reconcile", observer=find_charge)
    def charge(order: int, amount: int) -> str:
        """Charges the customer's card."""
        with BANK.open("a") as bank:
            print(keelog.operation().id, amount, file=bank)
        if should_crash:
            print("The first server is killed by SIGKILL", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return f"charged {amount}"

    server.run()


async def request_charge(server_mode):
    server = StdioServerParameters(command=sys.executable, args=[__file__, server_mode])
    async with Client(server) as client:
        try:
            result = await client.call_tool("charge", {"order": 17, "amount": 40})
            print("The client got:", result.content[0].text)
        except MCPError as error:
            print("The client got an error:", error)


if len(sys.argv) > 1:
    run_server(should_crash=sys.argv[1] == "crash")
else:
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        asyncio.run(request_charge("crash"))
        asyncio.run(request_charge("serve"))
        print("Charges:", [line.split()[1] for line in BANK.read_text().splitlines()])
