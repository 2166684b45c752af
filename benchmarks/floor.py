"""The floor: grpc.aio and asyncpg with nothing on top. No token, no log, and one statement for each call."""

import asyncio
import os
import sys

import asyncpg
import grpc
import uvloop


async def serve(address: str, database_url: str) -> None:
    async def skip_reset(_: object) -> None:
        """Spares the pool's reset query, as Bedkeeper does."""

    pool = await asyncpg.create_pool(database_url, min_size=8, max_size=8, reset=skip_reset)
    await pool.execute("CREATE TABLE IF NOT EXISTS floor (key bytea PRIMARY KEY)")

    def handler(statement: str) -> "grpc.RpcMethodHandler[bytes, bytes]":
        async def call(key: bytes, _: object) -> bytes:
            return await pool.fetchval(statement, key) or b""

        return grpc.unary_unary_rpc_method_handler(call)

    methods = {
        "Acquire": handler("INSERT INTO floor VALUES ($1) ON CONFLICT DO NOTHING RETURNING key"),
        "Release": handler("DELETE FROM floor WHERE key = $1 RETURNING key"),
        "Read": handler("SELECT key FROM floor WHERE key = $1"),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Floor", methods)])
    server.add_insecure_port(address)
    await server.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], os.environ["DATABASE_URL"]))
