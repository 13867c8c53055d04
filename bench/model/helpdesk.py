"""An MCP server over a made-up help desk, with output schemas and numbered pages."""

from typing import Annotated, Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, Field

Status = Literal["new", "waiting", "solved"]
Priority = Literal["low", "normal", "urgent"]


class Address(BaseModel):
    city: str
    country: str


class Account(BaseModel):
    id: int
    name: str
    plan: Literal["free", "team", "enterprise"]
    seats: int
    address: Address


class Ticket(BaseModel):
    id: int
    subject: str
    status: Status
    priority: Priority
    account_id: int
    team: str
    minutes_spent: int


class TicketPage(BaseModel):
    tickets: list[Ticket]
    page: int
    total_pages: int


ACCOUNTS = [
    Account(id=id, name=name, plan=plan, seats=seats, address=Address(city=city, country=country))
    for id, (name, plan, seats, city, country) in enumerate(
        [
            ("Aspen Bakery", "free", 3, "Lyon", "France"),
            ("Basalt Energy", "enterprise", 412, "Bergen", "Norway"),
            ("Cobalt Studio", "team", 27, "Porto", "Portugal"),
            ("Dune Logistics", "enterprise", 655, "Hamburg", "Germany"),
            ("Ember Health", "team", 48, "Nantes", "France"),
            ("Fjord Books", "free", 2, "Tromso", "Norway"),
            ("Granite Legal", "team", 19, "Leeds", "England"),
            ("Harbor Games", "enterprise", 230, "Lille", "France"),
            ("Iris Optics", "team", 36, "Jena", "Germany"),
        ],
        start=11,
    )
]
_FAULTS = ("Login fails", "Invoice is wrong", "Export is slow", "Mail bounces", "Sync stops")
_PLACES = ("on mobile", "after update", "for admins", "at night")
TICKETS = [
    Ticket(
        id=501 + n,
        subject=f"{_FAULTS[n * n % 13 % 5]} {_PLACES[n % 4]}",
        status=("new", "solved", "waiting", "solved", "new", "solved", "solved")[n * 3 % 7],
        priority=("normal", "low", "urgent", "normal", "normal")[(n * n + n // 3) % 5],
        account_id=11 + (n * 5 + n // 7) % 9,
        team=("billing", "platform", "identity", "platform")[(n + n // 5) % 4],
        minutes_spent=5 + n * 97 % 233,
    )
    for n in range(73)
]
_PAGE = 15

server = MCPServer("helpdesk", log_level="CRITICAL")


@server.tool()
def list_tickets(
    status: Annotated[Status | None, Field(description="Only tickets in this status.")] = None,
    priority: Annotated[Priority | None, Field(description="Only this priority.")] = None,
    page: Annotated[int, Field(description="The page to read, from 1.", ge=1)] = 1,
) -> TicketPage:
    """List support tickets, oldest first, 15 to a page."""
    found = [t for t in TICKETS if status in (None, t.status) and priority in (None, t.priority)]
    shown = found[(page - 1) * _PAGE : page * _PAGE]
    return TicketPage(tickets=shown, page=page, total_pages=-(-len(found) // _PAGE))


@server.tool()
def get_ticket(ticket_id: int) -> Ticket:
    """Get one support ticket."""
    return _by_id(TICKETS, ticket_id)


@server.tool()
def list_accounts() -> list[Account]:
    """List every customer account."""
    return ACCOUNTS


@server.tool()
def get_account(account_id: int) -> Account:
    """Get one customer account, with its plan and address."""
    return _by_id(ACCOUNTS, account_id)


def _by_id(rows, id):
    for row in rows:
        if row.id == id:
            return row
    raise ToolError(f"nothing has the id {id}")


if __name__ == "__main__":
    server.run()
