"""The `openai` package, pointed at a test's server."""

import openai


def openai_client(client):
    return openai.OpenAI(
        base_url=f"{client.server.url}/v1",
        api_key=client.headers.get("authorization", "none").removeprefix("Bearer "),
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
