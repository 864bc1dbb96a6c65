"""FastAPI and httpx as their documentation has them, with raw bytes and no access log."""

import httpx
import numpy as np


def serve(port):
    import uvicorn
    from fastapi import FastAPI, Request, Response

    app = FastAPI()

    @app.post("/")
    async def add_one(request: Request):
        return Response((np.frombuffer(await request.body(), np.float32) + 1).tobytes())

    uvicorn.run(app, port=port, log_level="warning", timeout_keep_alive=600)


def client(port):
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
    return lambda x: np.frombuffer(http.post("/", content=x.tobytes()).content, np.float32)
