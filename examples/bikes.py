"""A made-up bike rental as an MCP server, to try tooltune on. It keeps its state in memory and touches nothing else."""

from typing import Literal

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

Station = Literal["harbour", "market", "campus"]
Kind = Literal["city", "cargo", "electric"]
Result = dict[str, str | int]

_FIRST_RENTAL = 700
_FREE_BIKES = {"harbour": 12, "market": 3, "campus": 7}
_RIDERS = {f"rider{number}@example.org": f"R-{200 + 13 * number}" for number in range(1, 10)}
_rentals = {_FIRST_RENTAL + number: "market" if number % 2 else "campus" for number in range(100)}

server = MCPServer("bikes")
# `generate` runs only the tools that are marked so.
read_only = server.tool(annotations=ToolAnnotations(read_only_hint=True))


@read_only
def count_bikes(station: Station) -> Result:
    """Count the free bikes at a station."""
    return {"free": _FREE_BIKES[station]}


@read_only
def find_rider(email: str) -> Result:
    """Find a rider's id by email."""
    return {"rider_id": _RIDERS[email]} if email in _RIDERS else {"error": "no such rider"}


@read_only
def get_rental(rental_id: int) -> Result:
    """Show where a rental began."""
    return {"began_at": _rentals[rental_id]} if rental_id in _rentals else {"error": "no such rental"}


@server.tool()
def rent_bike(rider_id: str, station: Station, kind: Kind = "city") -> Result:
    """Rent a bike to a rider."""
    if rider_id not in _RIDERS.values():
        return {"error": "no such rider"}
    rental_id = max(_rentals) + 1
    _rentals[rental_id] = station
    return {"rental_id": rental_id}


@server.tool()
def end_rental(rental_id: int) -> Result:
    """End a rental."""
    return {"ok": True} if _rentals.pop(rental_id, None) else {"error": "no such rental"}


@server.tool()
def report_damage(rental_id: int, problem: str) -> Result:
    """Report damage to a rented bike."""
    return {"ok": True} if rental_id in _rentals else {"error": "no such rental"}


if __name__ == "__main__":
    server.run()
