"""schemathesis, with valid and invalid requests from the server's own schema, finds no server error."""

import asyncio
from collections import Counter

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from tests.server.kit import BODIES, adding, serve


def fuzz(url, examples, modes):
    schema, statuses = schemathesis.openapi.from_url(f"{url}/openapi.json"), Counter()
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    with httpx.Client(base_url=url, trust_env=False) as http:

        def live_session():
            session = http.post("/sessions").json()
            http.post(f"{session['base_url']}/messages", json=BODIES["messages"]).raise_for_status()
            return session["id"]

        def check(case):
            if "session" in (case.path_parameters or {}):  # A made-up id would end at the 404.
                case.path_parameters["session"] = live_session()
            response = case.call(base_url=url)
            case.validate_response(response, checks=[not_a_server_error])
            statuses[response.status_code] += 1

        for operation in (result.ok() for result in schema.get_all_operations()):
            # The routes under /v1 and /v1/v1 have the same code as those of a session.
            if operation.method.lower() == "post" and (operation.path.startswith("/v1") or "v1/v1" in operation.path):
                continue
            for mode in modes if operation.method.lower() == "post" else [GenerationMode.POSITIVE]:
                test = given(operation.as_strategy(generation_mode=mode))(check)
                settings(max_examples=examples, derandomize=True, phases=[Phase.generate], **quiet)(test)()
    return statuses


@pytest.mark.parametrize(
    ("examples", "modes"),
    [(8, [GenerationMode.POSITIVE]), pytest.param(60, list(GenerationMode), marks=pytest.mark.slow)],
)
async def test_no_request_gives_a_server_error(examples, modes):
    async with serve(adding()) as server:
        statuses = await asyncio.to_thread(fuzz, server.url, examples, modes)
    assert statuses[200] > examples and statuses[400], statuses
