"""A real gateway process, with an HTTP client for it."""

import re

import httpx

from tests.support import SLOTBUS, wait_for

TOKEN = "a-token-for-the-tests-only"
BEARER = {"authorization": f"Bearer {TOKEN}"}


class Gateway:
    def __init__(self, pool, *args, token=TOKEN, port=0, program=SLOTBUS, **env):
        env |= {"SLOTBUS_TOKEN": token}
        command = [*program, "gateway", "--port", port, *args]
        self.process = pool.spawn(command, name="gateway", env=env)
        self.http = httpx.Client(trust_env=False, timeout=90)

    def wait_ready(self):
        self.url = self.process.wait_log(re.compile(r"event=ready url=(\S+)/"))[1]
        self.http.base_url = self.url
        return self

    def get(self, path, **params):
        response = self.http.get(f"/api/v1/{path}", params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def post(self, path, params=None, **body):
        return self.http.post(f"/api/v1/{path}", json=body, params=params, headers=BEARER)

    def wait_cards(self, **counts):
        def are_shown():
            return counts.items() <= self.get("pool")["cards"].items()

        wait_for(are_shown, f"the gateway to show {counts}", interval=0.2)
