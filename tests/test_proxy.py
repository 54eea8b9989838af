"""The real `kvpool proxy` process, in front of stand-in servers that fail on demand."""

import asyncio
import gzip
import json
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import aiohttp
import httpx
import openai
import psutil
import pytest

from tests.support.pools import KVPOOL, wait_until
from tests.support.upstream import WORDS, Proxy, Upstream, free_port, http
from vllm_kvpool.errors import SetupError
from vllm_kvpool.proxy.settings import ProxySettings

# The `openai` client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ANSWER = "".join(WORDS)
LONG = "x" * 100
CHAT = [{"role": "user", "content": LONG}]
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


@pytest.fixture(scope="module")
def upstreams():
    with ExitStack() as stack:
        yield [stack.enter_context(Upstream()) for _ in range(4)]


@pytest.fixture(autouse=True)
def _reset(upstreams):
    yield
    for upstream in upstreams:
        upstream.reset()


@pytest.fixture(scope="module")
def prefills(upstreams):
    return upstreams[:2]


@pytest.fixture(scope="module")
def decodes(upstreams):
    return upstreams[2:]


@pytest.fixture(scope="module")
def shared_proxy(prefills, decodes):
    """Two servers of each role, with both spellings of the flags and URLs as people type them."""
    flags = ["--prefill", f"{prefills[0].url}/", f"{prefills[1].url}/v1"]
    flags += ["--decode", f"localhost:{decodes[0].port}", "--decode", f"{decodes[1].url}/v1/"]
    flags += ["--min-prompt-chars=100", "--max-body-size=1MiB"]
    with socket.create_server(("127.0.0.1", 0)) as never_answers:
        ignored = f"http://127.0.0.1:{never_answers.getsockname()[1]}"
        with Proxy(*flags, environment={"http_proxy": ignored, "no_proxy": ""}) as proxy:
            yield proxy


@pytest.fixture
def proxy(shared_proxy):
    wait_until(lambda: shared_proxy.up() == (2, 2))
    return shared_proxy


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack):
    def start(prefill, decode, *flags):
        urls = [f"--prefill={prefill.url}", f"--decode={decode.url}", "--min-prompt-chars=0"]
        proxy = stack.enter_context(Proxy(*urls, *flags))
        wait_until(lambda: proxy.up() == (1, 1))
        return proxy

    return start


@pytest.fixture
def later():
    with ThreadPoolExecutor(8) as threads:
        yield threads.submit


def client(proxy):
    return openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="key", max_retries=0, http_client=http)


def post(proxy, headers=None, **body):
    if "messages" in body:
        return http.post(f"{proxy.url}/v1/chat/completions", json=body, headers=headers)
    return http.post(f"{proxy.url}/v1/completions", json={"prompt": LONG} | body, headers=headers)


def ask(proxy, **body):
    return post(proxy, **body).raise_for_status().json()["choices"][0]["text"]


def words(proxy):
    with client(proxy).completions.create(model="model", prompt=LONG, stream=True) as chunks:
        yield from (chunk.choices[0].text for chunk in chunks)


def bodies(servers):
    return [body for server in servers for body in server.bodies()]


def requests(servers):
    return [request for server in servers for request in server.state()["requests"]]


def open_requests(servers):
    return sum(server.state()["open"] for server in servers)


def behave(servers, **how):
    for server in servers:
        server.behave(**how)


def send_raw(proxy, stack, body=b"", length=None):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", proxy.port), 20))
    head = b"POST /v1/completions HTTP/1.1\r\nHost: proxy\r\nContent-Length: %d\r\n\r\n"
    connection.sendall(head % (length or len(body)) + body)
    return connection


def assert_refused(reply, status, cause):
    assert reply.status_code == status
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in reply.json()["error"]["message"]


def test_the_openai_client_works(proxy, prefills, decodes):
    api = client(proxy)
    assert [model.id for model in api.models.list()] == ["model"]
    assert api.completions.create(model="model", prompt=LONG).choices[0].text == ANSWER
    assert list(words(proxy)) == WORDS
    chat = api.chat.completions.create
    assert chat(model="model", messages=CHAT).choices[0].message.content == ANSWER
    chunks = chat(model="model", messages=CHAT, stream=True)
    assert [chunk.choices[0].delta.content for chunk in chunks] == WORDS
    for servers in (prefills, decodes):
        assert [len(server.bodies()) for server in servers] == [2, 2]
        assert {each["headers"]["authorization"] for each in requests(servers)} == {"Bearer key"}


def test_prefill_gets_the_prompt_for_one_token_and_decode_the_original(proxy, prefills, decodes):
    prompt = {"messages": CHAT, "tools": [{"type": "function"}], "tool_choice": "required"}
    prompt |= {"cache_salt": "sält", "truncate_prompt_tokens": 9, "unknown": 1 << 70}
    prompt |= {"response_format": {"type": "json_object"}}
    output = {"max_tokens": 50, "max_completion_tokens": 60, "min_tokens": 5, "n": 3}
    output |= {"stream": True, "stream_options": {"include_usage": True}, "stop": ["."]}
    output |= {"logprobs": True, "top_logprobs": 2}
    assert post(proxy, **prompt, **output, kv_transfer_params={"mine": 1}).is_success
    one_token = {"max_tokens": 1, "stream": False, "kv_transfer_params": TO_PREFILL}
    assert bodies(prefills) == [prompt | one_token]
    hand_off = {"do_remote_prefill": True, "from": requests(prefills)[0]["headers"]["host"]}
    assert bodies(decodes) == [prompt | output | {"kv_transfer_params": hand_off}]


@pytest.mark.parametrize("prompt", ["short", LONG])
def test_a_clients_own_hand_off_is_dropped(proxy, prefills, decodes, prompt):
    behave(prefills, status=200, text='{"kv_transfer_params": null}')
    extra = {"kv_transfer_params": "mine", "other": 1}
    assert ask(proxy, prompt=prompt, kv_transfer_params={"mine": 1}, vllm_xargs=extra) == ANSWER
    assert bodies(decodes) == [{"prompt": prompt, "vllm_xargs": {"other": 1}}]
    assert "mine" not in str(bodies(prefills))


@pytest.mark.parametrize(
    ("controls", "prefilled"),
    [({"skip_save": True}, False), ({"skip_load": True}, False), ({"max_offload_tokens": 9}, True)],
)
def test_a_clients_controls_reach_every_engine(proxy, prefills, decodes, controls, prefilled):
    assert ask(proxy, kv_transfer_params=controls | {"do_remote_prefill": "mine"}) == ANSWER
    sent = [body["kv_transfer_params"] for body in bodies(prefills) + bodies(decodes)]
    assert len(sent) == 1 + prefilled and "mine" not in str(sent)
    assert all(params.items() >= controls.items() for params in sent)


@pytest.mark.parametrize(
    ("body", "prefilled"),
    [
        ({"prompt": "é" * 99}, False),
        ({"prompt": "é" * 100}, True),
        ({"prompt": [7] * 24}, False),
        ({"prompt": [7] * 25}, True),
        ({"prompt": [[7] * 20, [7] * 20]}, True),
        ({"prompt": None}, False),
        ({"messages": [{"role": "user", "content": "hello"}]}, False),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": LONG}]}]}, True),
        ({"messages": [], "tools": [{"function": {"description": LONG}}]}, True),
        ({"prompt_logprobs": 0}, False),
        ({"prompt_logprobs": None}, True),
        ({"echo": True, "logprobs": 0}, False),
        ({"echo": True}, True),
        ({"logprobs": 1}, True),
        ({"messages": CHAT, "echo": True}, False),
        ({"use_beam_search": True}, False),
    ],
)
def test_prefill_is_used_where_it_gains(proxy, prefills, decodes, body, prefilled):
    assert ask(proxy, **body) == ANSWER
    assert len(bodies(prefills)) == prefilled
    assert ["kv_transfer_params" in each for each in bodies(decodes)] == [prefilled]


def test_end_to_end_headers_pass_and_others_do_not(proxy, prefills, decodes):
    headers = {"X-Request-Id": "7", "Connection": "X-Hop", "X-Hop": "1", "Content-Encoding": "gzip"}
    body = gzip.compress(json.dumps({"prompt": LONG, "stream": True}).encode())
    reply = http.post(f"{proxy.url}/v1/completions?a=%20b", content=body, headers=headers)
    assert reply.headers["X-Made"] == "here"
    assert reply.text.endswith("data: [DONE]\n\n")
    (to_prefill,), (to_decode,) = requests(prefills), requests(decodes)
    for request in (to_prefill, to_decode):
        assert request["path"] == "/v1/completions?a=%20b"
        assert request["headers"]["x-request-id"] == "7"
        assert not request["headers"].keys() & {"x-hop", "content-encoding", "content-type"}
    assert "accept-encoding" not in to_prefill["headers"]
    assert to_decode["headers"]["accept-encoding"] == http.headers["Accept-Encoding"]


@pytest.mark.parametrize(("status", "tries"), [(307, 1), (401, 1), (429, 1), (500, 2)])
def test_decodes_errors_pass_unchanged(proxy, prefills, decodes, status, tries):
    behave(prefills, status=400, text="caused by the rewriting")
    headers = {"Retry-After": "3", "Location": "/v1/models", "X-Why": "because"}
    behave(decodes, status=status, text="as it\nwas", headers=headers)
    reply = post(proxy, stream=True)
    assert (reply.status_code, reply.text) == (status, "as it\nwas")
    assert {name: reply.headers[name] for name in headers} == headers
    assert (len(bodies(prefills)), len(bodies(decodes))) == (1, tries)


def test_one_clients_cookie_does_not_go_with_anothers_request(proxy, decodes):
    behave(decodes, status=200, text="{}", headers={"Set-Cookie": "user=first"})
    for _ in range(4):
        assert post(proxy).headers["Set-Cookie"] == "user=first"
        http.cookies.clear()
    assert not any("cookie" in request["headers"] for request in requests(decodes))


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"", 400, "truncated"),
        (b'{"prompt": "a",}', 400, "trailing comma"),
        (b"[]", 400, "got `array`"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        (b'{"prompt": ' + b"[" * 1_000_000, 400, "nested too deeply"),
        ([b" " * 65536] * 17, 413, "--max-body-size"),
    ],
    ids=["empty", "malformed", "array", "not-utf-8", "deep", "chunked-too-large"],
)
def test_a_bad_body_is_refused(proxy, upstreams, content, status, cause):
    assert_refused(http.post(f"{proxy.url}/v1/completions", content=content), status, cause)
    assert not requests(upstreams)


def test_a_large_body_is_refused_before_it_is_sent(proxy, stack):
    assert send_raw(proxy, stack, length=2 << 20).recv(12) == b"HTTP/1.1 413"


def test_other_routes_are_refused(proxy):
    assert_refused(http.post(f"{proxy.url}/control"), 404, "POST /control")
    assert_refused(http.get(f"{proxy.url}/v1/completions"), 405, "GET /v1/completions")


@pytest.mark.parametrize(
    "fault",
    [{"hang_up": "start"}, {"status": 500}, {"status": 200, "text": "<html>"}],
    ids=["hangs-up", "500", "not-json"],
)
def test_a_failed_prefill_goes_to_another_and_then_to_decode(proxy, prefills, decodes, fault):
    prefills[0].behave(**fault)
    assert [ask(proxy), ask(proxy)] == [ANSWER] * 2
    assert prefills[0].bodies()
    prefills[1].behave(**fault)
    assert ask(proxy) == ANSWER
    assert sorted("kv_transfer_params" in body for body in bodies(decodes)) == [False, True, True]


@pytest.mark.parametrize("fault", [{"hang_up": "start"}, {"hang_up": "headers"}, {"status": 503}])
def test_a_decode_that_fails_before_its_first_token_is_replaced(proxy, decodes, fault):
    decodes[0].behave(**fault)
    assert [list(words(proxy)), list(words(proxy))] == [WORDS] * 2
    assert decodes[0].bodies()


def test_a_decode_that_dies_in_mid_stream_is_a_failure(proxy, decodes):
    behave(decodes, hang_up="token")
    with pytest.raises(openai.APIError, match="mid-stream"):
        list(words(proxy))
    with pytest.raises(httpx.RemoteProtocolError):
        post(proxy, stream=True)
    assert len(bodies(decodes)) == 2


@pytest.mark.parametrize(
    ("role", "point"), [("prefills", "start"), ("decodes", "start"), ("decodes", "token")]
)
def test_a_client_that_leaves_cancels_its_request(proxy, stack, request, role, point):
    servers = request.getfixturevalue(role)
    behave(servers, hold=point)
    connection = send_raw(proxy, stack, json.dumps({"prompt": LONG, "stream": True}).encode())
    wait_until(lambda: open_requests(servers) == 1)
    connection.close()
    wait_until(lambda: open_requests(servers) == 0)
    assert len(bodies(servers)) == 1


def test_prefill_is_balanced_by_prompt_length(proxy, prefills, later):
    behave(prefills, hold="start")
    answers = []
    for length in (1000, 100, 100, 100):
        answers.append(later(ask, proxy, prompt="x" * length))
        wait_until(lambda: open_requests(prefills) == len(answers))
    behave(prefills)
    assert [answer.result() for answer in answers] == [ANSWER] * 4
    assert sorted(len(server.bodies()) for server in prefills) == [1, 3]


def test_decode_is_balanced_by_open_requests(proxy, decodes):
    behave(decodes, hold="token")
    stream = words(proxy)
    assert next(stream) == WORDS[0]
    assert [ask(proxy) for _ in range(3)] == [ANSWER] * 3
    assert sorted(len(server.bodies()) for server in decodes) == [1, 3]
    stream.close()


def test_a_client_that_does_not_read_holds_the_server_back(proxy, decodes, stack):
    behave(decodes, endless=65536)
    send_raw(proxy, stack, b'{"stream": true}')
    sent = [0]

    def stalled():
        sent.append(sum(server.state()["sent"] for server in decodes))
        assert sent[-1] < 64 << 20  # The kernel's buffers take some MiB.
        return sent[-1] == sent[-2] > 0

    wait_until(stalled, pause=0.2)


def test_500_streams_are_open_at_once(proxy, decodes):
    behave(decodes, hold="token")

    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            url, body = f"{proxy.url}/v1/completions", {"prompt": LONG, "stream": True}
            replies = await asyncio.gather(*(session.post(url, json=body) for _ in range(500)))
            assert open_requests(decodes) == 500
            behave(decodes)
            return [await reply.read() for reply in replies]

    (text,) = set(asyncio.run(run()))
    assert text.endswith(b"data: [DONE]\n\n")


def test_killed_servers_are_skipped_and_taken_back(start, stack, later):
    prefill, decode = stack.enter_context(Upstream()), stack.enter_context(Upstream())
    proxy = start(prefill, decode)
    prefill.behave(hold="start")
    answer = later(ask, proxy)
    wait_until(prefill.bodies)
    prefill.kill()
    assert answer.result() == ANSWER
    decode.kill()
    assert_refused(post(proxy), 503, "no decode server")
    wait_until(lambda: proxy.up() is None)
    assert_refused(proxy.health(), 503, "no decode server")

    prefill = stack.enter_context(Upstream(prefill.port))
    decode = stack.enter_context(Upstream(decode.port))
    assert ask(proxy) == ANSWER
    wait_until(lambda: proxy.up() == (1, 1))
    assert ask(proxy, prompt="") == ANSWER
    assert "kv_transfer_params" in decode.bodies()[-1]


def test_frozen_servers_are_given_up_and_taken_back(start, prefills, decodes):
    prefill, decode = prefills[0], decodes[0]
    proxy = start(prefill, decode, "--health-timeout=0.5")
    decode.behave(hold="token")
    prefill.process.send_signal(signal.SIGSTOP)
    stream = words(proxy)
    assert next(stream) == WORDS[0]
    assert proxy.up() == (0, 1)
    decode.process.send_signal(signal.SIGSTOP)
    with pytest.raises(openai.APIError, match="mid-stream"):
        next(stream)
    assert_refused(post(proxy), 503, "no decode server")
    prefill.reset()
    decode.reset()
    wait_until(lambda: proxy.up() == (1, 1))
    assert ask(proxy) == ANSWER


def test_slow_servers_are_not_given_up(start, prefills, decodes, later):
    prefill, decode = prefills[0], decodes[0]
    proxy = start(prefill, decode, "--health-timeout=0.5")
    decode.behave(endless=1, pause=0.02)
    stream = words(proxy)
    assert next(stream) == WORDS[0]
    prefill.behave(hold="start")
    answer = later(ask, proxy, prompt="slow")
    decode.behave(endless=1, pause=0.02, health="silent")  # Too busy to answer, but streaming.
    wait_until(lambda: proxy.up() is None)
    time.sleep(1)
    behave([prefill, decode])
    assert answer.result() == ANSWER
    assert "kv_transfer_params" in decode.bodies()[-1]
    assert list(stream)[-1] == "x"


def test_sigterm_lets_requests_finish_for_a_bounded_time(start, prefills, decodes, later):
    prefill, decode = prefills[0], decodes[0]
    proxy = start(prefill, decode, "--drain-timeout=2")
    assert {each.laddr.ip for each in listening(proxy)} == {"127.0.0.1"}
    decode.behave(hold="token")
    endless = later(post, proxy, stream=True)
    wait_until(decode.bodies)
    prefill.behave(hold="start")
    answer = later(ask, proxy)
    wait_until(lambda: open_requests([prefill]))
    proxy.process.terminate()
    wait_until(lambda: not listening(proxy))
    prefill.behave()
    assert answer.result() == ANSWER
    assert isinstance(endless.exception(), httpx.RemoteProtocolError)
    assert proxy.process.wait(20) == 0


def listening(proxy):
    connections = psutil.Process(proxy.process.pid).net_connections()
    return [each for each in connections if each.status == psutil.CONN_LISTEN]


def test_a_proxy_given_its_own_address_does_not_loop():
    port = free_port()
    with Proxy(f"--decode=127.0.0.1:{port}", port=port) as proxy:
        wait_until(proxy.health)
        assert_refused(post(proxy), 508, "its own servers")


def test_a_taken_port_is_a_clear_error(decodes):
    command = [*KVPOOL, "proxy", f"--decode={decodes[0].url}", f"--port={decodes[1].port}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert result.returncode == 2
    assert f"--port {decodes[1].port}" in result.stderr
    assert "in use" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("[::1]:81/v1", "http://[::1]:81"), ("HTTPS://Gate/llama/v1/", "https://gate/llama")],
)
def test_urls_are_normalised(typed, meant):
    assert ProxySettings.parse({"decode": [typed]}).decode == (meant,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefill": ["8100"]}, "--prefill '8100': expected a host and port"),
        ({"decode": [""]}, "--decode '': expected a host and port"),
        ({"decode": ["a:1,b:2"]}, "an argument of its own"),
        ({"decode": ["grpc://a:1"]}, "http or https"),
        ({"decode": ["a:99999"]}, "(?i)--decode 'a:99999': .*port"),
        ({"decode": ["me:word@a:1"]}, "credentials"),
        ({"decode": ["a:1/v1/completions"]}, "base URL, such as http://a:1$"),
        ({"host": ""}, "--host"),
        ({"port": "70000"}, "--port '70000'"),
        ({"min_prompt_chars": "-1"}, "--min-prompt-chars '-1'"),
        ({"max_body_size": "big"}, "--max-body-size 'big': expected a size"),
        ({"max_body_size": "0"}, "--max-body-size"),
        ({"health_timeout": "nan"}, "--health-timeout 'nan'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(SetupError, match=message):
        ProxySettings.parse({"decode": ["a:1"]} | options)
