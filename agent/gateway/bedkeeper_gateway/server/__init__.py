"""What callers reach: MCP over HTTP, its keys and its tools."""
