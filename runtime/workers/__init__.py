"""The sockets and authentication between an engine and its remote workers, with no native code.

ggml's RPC is plain TCP with no authentication, so it never crosses the network as it is:

    ggml's RPC client -> relay (rpc_client.py) -> authenticated frames (channel.py)
        -> the worker's port (server.py) -> ggml's RPC server (llama/rpc_server.py)
"""

NO_WORKERS_ON_WINDOWS = "workers do not run on Windows, whose prebuilt engine has no RPC"
