"""Signing out ends a session on the server, and not only in the browser."""

import httpx

from blockport.service.access.sessions import COOKIE


def test_a_copy_of_the_cookie_is_refused_but_the_tokens_other_sessions_go_on(guarded):
    token, secret = guarded.token("read")

    def send(method, path, cookie="", **options):
        headers = {"Origin": guarded.url, "Cookie": f"{COOKIE}={cookie}"}
        return httpx.request(method, guarded.url + path, headers=headers, trust_env=False, **options)

    ended, other = (send("POST", "/sign-in", data={"token": secret}).cookies[COOKIE] for _ in range(2))
    padded = f"{ended}="  # Base 64 reads this as the same signature.
    assert [send("GET", "/v1/models", cookie).status_code for cookie in (ended, padded, other)] == [200] * 3

    assert [send("POST", "/sign-out", cookie).status_code for cookie in (ended, ended, "nonsense")] == [303] * 3

    assert [send("GET", "/v1/models", cookie).status_code for cookie in (ended, padded, other)] == [401, 401, 200]
    changes = guarded.http.get("/v1/audit", params={"action": "session.ended"}).json()["items"]
    assert [change["actor"] for change in changes if change["token_id"] == token.id] == ["tester"]
